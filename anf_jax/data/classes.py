"""Which of a model's outputs each of the data's classes is."""

import re
import unicodedata

import numpy as np

from anf_jax.data.records import Records, first_few
from anf_jax.errors import InputError

MOST_CLASSES = 100_000


def class_order(
    used: list[Records], names: tuple[str, ...], outputs: int | None, numerals: str
) -> tuple[tuple[str, ...], str]:
    """What the data calls each output, and a note if that is not obvious. `names` are a model's."""
    first, own, count = used[0], used[0].class_names, len(names) or outputs
    if names and not set(own).isdisjoint(names):
        return names, ""
    numbers = bool(own) and all(map(str.isdecimal, own))
    if numbers and first.sorted_here and (outputs or numerals):
        return _numeral_order(first, count or len(own), numerals)
    if names:
        if len(own) == count and all(re.fullmatch(r"n\d{8}", name) for name in own):
            return tuple(sorted(own)), "WordNet ids matched to the model's classes in sorted order"
        return names, ""
    if own and not numbers and outputs not in (None, len(own)):
        raise _other_count(first, outputs or 0)
    if own and not (numbers and outputs and outputs > len(own)):
        return own, ""
    count = max(outputs or 0, *(int(records.labels.max()) + 1 for records in used))
    if count > MOST_CLASSES:
        raise InputError(
            f"{first.origin} has a label of {count - 1}, over the limit of {MOST_CLASSES:,} "
            "classes. Number the classes from 0."
        )
    return tuple(map(str, range(count))), ""


def _numeral_order(records: Records, count: int, numerals: str) -> tuple[tuple[str, ...], str]:
    own = every = records.class_names
    if len(own) > count:
        raise _other_count(records, count)
    if len(own) < count:
        width = max(len(name) * name.startswith("0") for name in own)
        every = tuple(str(number).zfill(width) for number in range(count))
    by_text = tuple(sorted(every))
    moved = {name for name, other in zip(every, by_text, strict=True) if name != other}
    if not numerals and moved.intersection(own):
        raise InputError(
            f"The classes in {records.origin} are numerals, and the weights do not say how they "
            "were sorted. Pass --config.data.classes=by-text if they were trained with "
            "torchvision's ImageFolder (0, 1, 10, 11, 2), or --config.data.classes=by-value if "
            "the numerals count the outputs (0, 1, 2)."
        )
    if numerals == "text":
        return by_text, "numeral classes sorted as text"
    return every, "numeral classes sorted by value"


def _other_count(records: Records, outputs: int) -> InputError:
    return InputError(
        f"{records.origin} has {len(records.class_names):,} classes, but the model has "
        f"{outputs:,} outputs. List the model's classes under this data's names, one a line and "
        "in the model's order, in a file given as data.classes."
    )


def matched_labels(records: Records, names: tuple[str, ...]) -> np.ndarray:
    """Labels that index `names`: matched by name, or taken as they are if they have none."""
    present, positions = np.unique(records.labels, return_inverse=True)
    count = len(records.class_names or names)
    if present[0] < 0 or present[-1] >= count:
        raise InputError(
            f"{records.origin} has the label {present[0] if present[0] < 0 else present[-1]}, but "
            f"there are {count} classes. Labels must run from 0 to {count - 1}."
        )
    if records.class_names in ((), names):
        return records.labels.astype(np.int32)

    label = {unicodedata.normalize("NFC", name): number for number, name in enumerate(names)}
    if not any(map(str.isdecimal, names)):
        label |= {str(number): number for number in range(len(names))}
    own = [unicodedata.normalize("NFC", records.class_names[number]) for number in present]
    if unknown := [name for name in own if name not in label]:
        raise InputError(
            f"{records.origin} has the class {unknown[0]!r}, which is not among the model's "
            f"{len(names)} ({first_few(names)}). Rename or remove it, or list the model's "
            "classes under this data's names in a file given as data.classes."
        )
    return np.array([label[name] for name in own], np.int32)[positions]
