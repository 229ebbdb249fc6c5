"""From a layout's records to a data set: which split tests, in what order and of what shape."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from anf_jax.data.classes import class_order, matched_labels
from anf_jax.data.dataset import Dataset, Split
from anf_jax.data.decoding import Framing, Resize, common_shape, common_white
from anf_jax.data.pixels import scale_note
from anf_jax.data.records import Layout, Records
from anf_jax.data.split_names import TEST_SPLITS, TRAIN, UNSPLIT
from anf_jax.errors import InputError

TEST_SHARE = 0.2
SHAPE_SAMPLES = 64
IMAGENET_SIDE = 224


@dataclass(frozen=True)
class Wanted:
    """What the data must fit. Whatever is left out comes from the data.

    `outputs` is the size of a given model's head, and `numerals` says how that model sorted
    class folders named 0, 1, 2, 10. `resize` and `white` are the preprocessing that it expects.
    """

    side: int | None = None
    imagenet_crops: bool = False
    image_shape: tuple[int, ...] = ()
    class_names: tuple[str, ...] = ()
    outputs: int | None = None
    numerals: Literal["value", "text", ""] = ""
    resize: Resize | None = None
    white: int | None = None


def assemble(source: str, layout: Layout, wanted: Wanted) -> Dataset:
    # Public test splits often withhold their labels as -1; the validation split then stands in.
    labelled = [name for name, split in layout.splits.items() if (split.labels >= 0).any()]
    test = [name for name in TEST_SPLITS if name in labelled][:1]
    train = [name for name in ((TRAIN,) if test else (TRAIN, UNSPLIT)) if name in labelled][:1]
    if not (used := [layout.splits[name] for name in train + test]):
        raise InputError(f"{source} has no labelled images. Give each image a class from 0 up.")
    keys, matching = class_order(used, wanted.class_names, wanted.outputs, wanted.numerals)
    orders = [_fair_order(records) for records in used]
    framing = _framing(used, orders, wanted)
    splits = [
        Split(records.fetch, framing, order, matched_labels(records, keys)[order])
        for records, order in zip(used, orders, strict=True)
    ]
    notes = [*layout.notes, matching, scale_note(framing.white) if framing.white else ""]
    notes += [f"{name} serves as the test split" for name in test if name != "test"]
    notes += [
        f"{name or 'data outside the splits'} ({len(split.labels):,} images) is not used"
        for name, split in layout.splits.items()
        if name not in train + test
    ]
    names, told = wanted.class_names or keys, tuple(filter(None, notes))
    if test:
        return Dataset(splits[0] if train else None, splits[-1], names, None, layout.kind, told)
    (whole,) = splits
    tested = np.zeros(len(whole), bool)
    tested[_interleaved(whole.labels)[: max(round(TEST_SHARE * len(whole)), 1)]] = True
    return Dataset(whole.select(~tested), whole.select(tested), names, whole, layout.kind, told)


def _framing(used: list[Records], orders: list[np.ndarray], wanted: Wanted) -> Framing:
    samples = [
        [records.fetch(row) for row in order[:SHAPE_SAMPLES].tolist()]
        for records, order in zip(used, orders, strict=True)
    ]
    side = wanted.side or (IMAGENET_SIDE if wanted.imagenet_crops else None)
    every = (records.fetch(row) for records in used for row in range(len(records.labels)))
    white = common_white([picture for sample in samples for picture in sample], every, wanted.white)
    shape = wanted.image_shape or common_shape(samples[0], side)
    return Framing(shape, wanted.imagenet_crops, wanted.resize, white)


def _fair_order(records: Records) -> np.ndarray:
    """The rows as they lie, unless they are grouped by class."""
    labels = records.labels
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    changes_if_mixed = (len(labels) - 1) * (1 - np.square(shares).sum())
    grouped = records.in_class_order or np.count_nonzero(np.diff(labels)) < changes_if_mixed / 2
    return _interleaved(labels) if grouped else np.arange(len(labels))


def _interleaved(labels: np.ndarray) -> np.ndarray:
    """A fixed random order in which every prefix has each class in proportion."""
    rng = np.random.RandomState(0)
    by_class = np.lexsort((rng.random(len(labels)), labels))
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    rank = np.arange(len(labels)) - starts.repeat(counts) + rng.random(len(labels))
    return by_class[np.argsort(rank / counts.repeat(counts), kind="stable")]
