"""What an evaluation returns."""

import math
import os
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from anf_jax.errors import InputError
from anf_jax.radii import format_radius

Z_95 = 1.959964


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """The 95% score interval, which stays sound at 0%, at 100% and for few images."""
    spread = Z_95 * math.sqrt(correct * (total - correct) / total + Z_95**2 / 4)
    low, high = ((correct + Z_95**2 / 2 + sign * spread) / (total + Z_95**2) for sign in (-1, 1))
    return max(low, 0.0), min(high, 1.0)


class Caveat(StrEnum):
    """Why a number must never be the headline."""

    BLIND = "blind attacker: it cannot see the defence, so this is only an upper bound"
    ORACLE = "oracle: it needs the clean image, and the attacker cannot see it"

    @property
    def label(self) -> str:
        return "oracle" if self is Caveat.ORACLE else "blind attacker"


class ClassCounts(NamedTuple):
    total: int
    clean: int
    robust: int


@dataclass(frozen=True)
class Check:
    """A reason to doubt the figure, in plain words."""

    name: str
    message: str


@dataclass(frozen=True)
class StageResult:
    """`correct` counts the images left after the stage. Passes are per image, summed."""

    name: str
    settings: dict[str, Any]
    attacked: int
    broken: int
    correct: int
    forward: int
    backward: int
    zero_gradients: int
    non_finite_gradients: int
    seconds: float


@dataclass(frozen=True)
class Report:
    """What `evaluate` found, with a verdict for each image. `print(report)` sums it up.

    `broken_by` names the stage that broke each image: `clean` if it was wrong to begin with, and
    an empty string if it is robust. `adversarial` holds the misclassified image for each broken
    one and the clean image for the rest; it is None if images were not kept. `caveat` is set
    when the attacker could not see the model's defence. `worst_case` is `robust` without the
    images that a check broke; the two differ only for a single attack. For a randomised model,
    `mean_accuracy` is the clean and the attacked accuracy, averaged over 20 fresh draws.
    """

    attacks: tuple[str, ...]
    norm: str
    eps: float
    seed: int
    clean: np.ndarray = field(repr=False)
    robust: np.ndarray = field(repr=False)
    broken_by: np.ndarray = field(repr=False)
    labels: np.ndarray = field(repr=False)
    sigma: float | None
    towards: int | None
    adversarial: np.ndarray | None = field(repr=False)
    stages: tuple[StageResult, ...] = field(repr=False)
    worst_case: np.ndarray = field(repr=False)
    mean_accuracy: tuple[float, float] | None
    checks: tuple[Check, ...]
    notes: tuple[str, ...]
    caveat: Caveat | None

    @property
    def clean_accuracy(self) -> float:
        return float(self.clean.mean())

    @property
    def robust_accuracy(self) -> float:
        return float(self.robust.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The robust accuracy's 95% interval."""
        return wilson_interval(int(self.robust.sum()), len(self.robust))

    @property
    def per_class(self) -> dict[int, ClassCounts]:
        """For each label that occurs: its images, and how many are right clean and robust."""
        counts = (
            np.bincount(self.labels, mask).astype(int) for mask in (None, self.clean, self.robust)
        )
        rows = enumerate(zip(*(column.tolist() for column in counts), strict=True))
        return {label: ClassCounts(*row) for label, row in rows if row[0]}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the images, as exact float32, and the verdicts to an `.npz` file."""
        if self.adversarial is None:
            raise InputError("This report has no images. Evaluate with keep_images=True.")
        verdicts = {
            "clean": self.clean,
            "robust": self.robust,
            "broken_by": self.broken_by.astype(str),
        }
        np.savez(path, adversarial=self.adversarial, norm=self.norm, eps=self.eps, **verdicts)  # type: ignore[arg-type]

    def __str__(self) -> str:
        total, (low, high) = len(self.robust), self.interval
        lines = [
            f"{', '.join(self.attacks)} at {self.norm} {format_radius(self.eps)}: "
            f"{self.robust_accuracy:.2%} of {total} robust ({low:.1%} to {high:.1%}), "
            f"{self.clean_accuracy:.2%} clean",
            *(
                f"  after {stage.name}: {stage.correct / total:.2%} "
                f"({stage.forward:,} forward and {stage.backward:,} backward passes)"
                for stage in self.stages
            ),
            *(f"Check: {check.message}" for check in self.checks),
            *(f"Note: {note}" for note in (self.caveat, *self.notes) if note),
        ]
        return "\n".join(lines)
