"""Which split the name of a folder, file or array stands for."""

import re
from collections import defaultdict
from collections.abc import Iterable

from anf_jax.errors import InputError

TRAIN, UNSPLIT = "train", ""
TEST_SPLITS = ("test", "validation", "valid", "val", "dev", "eval", "holdout")
SPELLINGS = {
    spelling + ending: split
    for spelling, split in [
        *((split, split) for split in (TRAIN, *TEST_SPLITS)),
        *[("training", TRAIN), ("testing", "test"), ("evaluation", "eval")],
    ]
    for ending in ("", "set", "data")
}
FILLERS = {"set", "split", "data", "dataset", "image", "images", "img", "imgs"}


def words(name: str) -> list[str]:
    """`trainLabels_2017` has the words train, labels and 2017."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_named_in(name: str) -> str:
    """The last split word decides, so that nothing can be in two splits."""
    return next((SPELLINGS[word] for word in reversed(words(name)) if word in SPELLINGS), UNSPLIT)


def qualifiers(name: str) -> frozenset[str]:
    """The words that may mark other data, as `corrupted` does in `test_corrupted_01`."""
    unhashed = re.sub(r"-of-\d+|[0-9a-f-]{36}|\b[0-9a-f]{16,}\b", "", name)
    return frozenset(
        word
        for word in words(unhashed)
        if not (word in SPELLINGS or word in FILLERS or word.isdecimal())
    )


def plainest(names: Iterable[str]) -> dict[str, list[str]]:
    """Names by split, without those that only add to another, as `x_test_adv` does to `x_test`."""
    marks = {name: qualifiers(name) for name in names}
    kinds = {(split_named_in(name), own) for name, own in marks.items()}
    found = defaultdict(list)
    for name, own in marks.items():
        split = split_named_in(name)
        if not any(other < own for its_split, other in kinds if its_split == split):
            found[split].append(name)
    return dict(found)


def only_one(origin: object, names: list[str]) -> str:
    """The one name for a split. Among several, one that is just the split's name wins."""
    exact = [name for name in names if name.lower() == split_named_in(name)] or names
    if len(exact) > 1:
        raise InputError(
            f"{origin} has both {exact[0]} and {exact[1]} for the same split. Keep one of them "
            "there, or join them into one."
        )
    return exact[0]
