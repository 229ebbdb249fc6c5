"""Accuracy on CIFAR-10-C or CIFAR-100-C, averaged over kinds and severities as in RobustBench."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from anf_jax.data.corruptions import read_corruptions
from anf_jax.errors import InputError
from anf_jax.evaluation.compiled_model import adapted
from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.inputs import Samples
from anf_jax.keys import content_key
from anf_jax.models.adapters import is_torch


@dataclass(frozen=True)
class Corruptions:
    """`by_kind` has the accuracy at severities 1 to 5, each on `total` images."""

    by_kind: dict[str, list[float]]
    total: int

    @property
    def accuracy(self) -> float:
        return float(np.mean(list(self.by_kind.values())))


class _Joined:
    """The first images of every kind and severity, as one set."""

    def __init__(self, folder: Path, count: int | None) -> None:
        self.parts = read_corruptions(folder)
        self.each = len(next(iter(self.parts.values()))[1][:count])
        self._images = [images for images, _ in self.parts.values()]
        self.labels = np.concatenate([labels[:count] for _, labels in self.parts.values()])
        self.classes = max(int(labels.max()) for _, labels in self.parts.values()) + 1

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._images[index // self.each][index % self.each]


def corruptions_key(folder: Path, count: int | None) -> str:
    return content_key(
        [[array[:count] for array in part] for part in read_corruptions(folder).values()]
    )


def score_corruptions(model: Any, folder: Path, count: int | None, **options: Any) -> Corruptions:
    images = _Joined(folder, count)
    samples = Samples(images, images.labels, is_torch(model))
    evaluator = Evaluator(adapted(model, samples), samples, **options)
    if evaluator.engine.model.class_count != images.classes:
        raise InputError(
            f"{folder} has {images.classes} classes, and the model has "
            f"{evaluator.engine.model.class_count}. Give the corrupted set of the model's own data."
        )
    by_kind = defaultdict(list)
    for (kind, _), right in zip(
        images.parts, evaluator.clean.reshape(-1, images.each), strict=True
    ):
        by_kind[kind].append(float(right.mean()))
    return Corruptions(dict(by_kind), images.each)
