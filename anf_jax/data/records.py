"""What every layout is read into: for each split, pictures that are fetched only when needed."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from anf_jax.data.decoding import Picture


@dataclass(frozen=True)
class Records:
    """`labels` index `class_names`, which is empty if the source has only numbers.

    A label of -1 is unknown. `origin` says where the records lie, for messages. `sorted_here`
    means that the source gives its classes no order, so that ours may not be a model's.
    """

    origin: str
    fetch: Callable[[int], Picture]
    labels: np.ndarray
    class_names: tuple[str, ...] = ()
    in_class_order: bool = False
    sorted_here: bool = False

    @classmethod
    def of_array(
        cls, origin: str, images: np.ndarray, labels: np.ndarray, names: Sequence[str] = ()
    ) -> "Records":
        return cls(origin, lambda row: Picture(origin, images[row]), labels, tuple(names))


@dataclass(frozen=True)
class Layout:
    """A source's splits. `kind` and `notes` tell the user how it was read."""

    kind: str
    splits: dict[str, Records]
    notes: tuple[str, ...] = ()


def passed_over(count: int, thing: str, names: Sequence[str] = ()) -> str:
    """A note such as "passed over 2 arrays (x_adv, ids)", or no text if there are none."""
    which = f" ({first_few(names)})" if names else ""
    return f"passed over {count:,} {thing}{'s' * (count != 1)}{which}" if count else ""


def first_few(names: Sequence[str]) -> str:
    separator = "; " if any("," in name for name in names[:5]) else ", "
    return separator.join([*names[:5], "..."] if len(names) > 5 else names)


def numbered_classes(names: Sequence[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """From each image's class name, its label and the sorted names. Numerals sort by value."""
    # macOS stores an accented name decomposed, and other systems composed.
    composed = {name: unicodedata.normalize("NFC", name) for name in set(names)}
    numerals = all(name.isdecimal() for name in composed)
    classes = sorted(set(composed.values()), key=lambda name: (numerals and int(name), name))
    label = {name: number for number, name in enumerate(classes)}
    return np.array([label[composed[name]] for name in names], int), tuple(classes)
