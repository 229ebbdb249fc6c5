"""What goes into the engine and what comes out, as arrays with one row for each image."""

from dataclasses import dataclass

import numpy as np

from anf_jax.attacks.protocol import MOST_TARGETS

NO_RANK = -1
# The progress store keeps these bytes, so a change to the fields needs a new table there.
RESULT_DTYPE = np.dtype(
    [
        ("index", "<i8"),
        ("margin", "<f8"),  # The lowest of any run. The image is broken if this is <= 0.
        ("forward", "<i8"),
        ("backward", "<i8"),
        ("zero_gradient", "?"),
        ("non_finite_gradient", "?"),
        ("still_improving", "?"),
        ("draw_accuracy", "<f8"),  # Of a randomised model, over fresh draws.
        ("radius", "<f8"),  # A minimum-norm attack's distance to its nearest misclassified image.
        ("target_margins", "<f8", (MOST_TARGETS,)),  # By the target's rank; inf if not measured.
        ("has_image", "?"),
    ]
)


@dataclass(frozen=True)
class AttackJobs:
    """The `indices` of the images to attack, in ascending order, and their target classes.

    A row of `target_ranks` lists the ranks of an image's targets among its wrong classes, in the
    order in which to try them, and is padded with `NO_RANK`. An untargeted attack takes rank 0.
    """

    indices: np.ndarray
    target_ranks: np.ndarray

    @classmethod
    def from_mask(cls, sample_mask: np.ndarray, target_count: int = 1) -> "AttackJobs":
        """Attack each image of `sample_mask` towards its `target_count` likeliest targets."""
        indices = np.flatnonzero(sample_mask)
        return cls(indices, np.tile(np.arange(target_count), (len(indices), 1)))

    @classmethod
    def from_scores(cls, scores: np.ndarray, is_eligible: np.ndarray, limit: int) -> "AttackJobs":
        """Attack each image's eligible ranks, lowest score first, and at most `limit` of them.

        `scores` and `is_eligible` are (images, ranks).
        """
        ranks = np.lexsort((scores, ~is_eligible))[:, :limit]
        ranks = np.where(np.take_along_axis(is_eligible, ranks, 1), ranks, NO_RANK)
        return cls(np.arange(len(ranks)), ranks).select(is_eligible.any(1))

    def __len__(self) -> int:
        return len(self.indices)

    def select(self, rows: np.ndarray | slice) -> "AttackJobs":
        return AttackJobs(self.indices[rows], self.target_ranks[rows])


@dataclass(frozen=True)
class SampleResults:
    """Finished images: `records` of `RESULT_DTYPE`, and one of `images` for each `has_image`."""

    records: np.ndarray
    images: np.ndarray

    def __len__(self) -> int:
        return len(self.records)

    @property
    def indices(self) -> np.ndarray:
        return self.records["index"]

    @property
    def image_indices(self) -> np.ndarray:
        return self.indices[self.records["has_image"]]

    def update_target_margins(self, target_margins: np.ndarray) -> None:
        """Write the measured target margins into an (all images, ranks) array."""
        rows, ranks = np.nonzero(np.isfinite(self.records["target_margins"]))
        target_margins[self.indices[rows], ranks] = self.records["target_margins"][rows, ranks]

    def select(self, row_mask: np.ndarray) -> "SampleResults":
        if row_mask.all():
            return self
        images = self.images[row_mask[self.records["has_image"]]]
        return SampleResults(self.records[row_mask], images)
