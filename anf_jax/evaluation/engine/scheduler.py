"""Which runs start next, and each image's result from its runs.

A run is one restart towards one target. An image's runs have a fixed order, and its result comes
from those up to the first success. Later runs may start early to fill a batch, and are discarded
if an earlier one succeeds, so no result depends on the other images.
"""

from typing import NamedTuple

import numpy as np

from anf_jax.evaluation.engine.results import NO_RANK, RESULT_DTYPE, AttackJobs, SampleResults

RUN_DTYPE = np.dtype(
    [
        ("margin", "f4"),
        ("radius", "f8"),
        ("target_margin", "f4"),
        ("draw_accuracy", "f8"),
        ("forward", "i8"),
        ("backward", "i8"),
        ("zero_gradient", "?"),
        ("non_finite_gradient", "?"),
        ("still_improving", "?"),
        ("is_unreliable", "?"),  # Reduced precision may have misled the search.
    ]
)


class Runs(NamedTuple):
    """Each run's row in the jobs, and its position in that image's order."""

    rows: np.ndarray
    positions: np.ndarray


class Scheduler:
    """The runs of one window of images. Every method works on whole arrays of them."""

    def __init__(
        self,
        jobs: AttackJobs,
        restart_count: int,
        image_shape: tuple[int, ...],
        stop_on_success: bool,
    ) -> None:
        self._jobs, self._restart_count = jobs, restart_count
        self._stop_on_success = stop_on_success
        # An image's first success lowers its count.
        self._run_counts = (jobs.target_ranks != NO_RANK).sum(1) * restart_count
        self._started_counts = np.zeros(len(jobs), int)
        self._running_counts = np.zeros(len(jobs), int)
        self._is_pending = np.ones(len(jobs), bool)
        self._runs = np.zeros((len(jobs), self._run_counts.max()), RUN_DTYPE)
        self._runs["margin"] = self._runs["radius"] = np.inf
        self._images = np.empty((len(jobs), *image_shape), np.float32)
        self._has_image = np.zeros(len(jobs), bool)

    @property
    def is_finished(self) -> bool:
        return not self._is_pending.any()

    def count_waiting_runs(self) -> int:
        return int((self._run_counts - self._started_counts).clip(0).sum())

    def take_runs(self, max_count: int, min_count: int) -> Runs:
        """Start the next run of up to `max_count` idle images. Then, while fewer than `min_count`
        runs have been started, start the later runs of busy images.
        """
        batches, is_waiting = [], self._started_counts < self._run_counts
        rows = np.flatnonzero(is_waiting & (self._running_counts == 0))[:max_count]
        while True:
            batches.append((rows, self._started_counts[rows]))
            self._started_counts[rows] += 1
            self._running_counts[rows] += 1
            min_count -= len(rows)
            rows = np.flatnonzero(self._started_counts < self._run_counts)[: max(min_count, 0)]
            if not len(rows):
                return Runs(*np.concatenate(batches, 1))

    def get_ranks_and_restarts(self, runs: Runs) -> tuple[np.ndarray, np.ndarray]:
        columns, restarts = np.divmod(runs.positions, self._restart_count)
        return self._jobs.target_ranks[runs.rows, columns], restarts

    def finish_runs(self, runs: Runs, records: np.ndarray) -> None:
        """Store `records` of `RUN_DTYPE` for `runs`."""
        self._runs[runs] = records
        np.subtract.at(self._running_counts, runs.rows, 1)
        if self._stop_on_success:
            succeeded = records["margin"] <= 0
            np.minimum.at(self._run_counts, runs.rows[succeeded], runs.positions[succeeded] + 1)

    def cancel_superseded_runs(self, runs: Runs) -> np.ndarray:
        """Cancel those of the running `runs` that come after a success, and return their mask."""
        is_superseded = runs.positions >= self._run_counts[runs.rows]
        np.subtract.at(self._running_counts, runs.rows[is_superseded], 1)
        return is_superseded

    def find_best_runs(self, runs: Runs, field: str) -> np.ndarray:
        """Return the mask of the finished `runs` that have their image's lowest `field` so far."""
        scores = np.where(self._get_counted_mask(runs.rows), self._runs[field][runs.rows], np.inf)
        return scores.argmin(1) == runs.positions

    def store_images(self, rows: np.ndarray, images: np.ndarray) -> None:
        self._images[rows], self._has_image[rows] = images, True

    def pop_results(self) -> tuple[SampleResults, np.ndarray]:
        """Return the images that have just finished, and the mask of those that are unreliable."""
        is_idle = (self._running_counts == 0) & (self._started_counts >= self._run_counts)
        rows = np.flatnonzero(self._is_pending & is_idle)
        self._is_pending[rows] = False
        runs, is_counted = self._runs[rows], self._get_counted_mask(rows)
        records = np.zeros(len(rows), RESULT_DTYPE)
        records["index"], records["has_image"] = self._jobs.indices[rows], self._has_image[rows]
        for field in ("margin", "radius", "draw_accuracy"):
            records[field] = runs[field].min(1, where=is_counted, initial=np.inf)
        for field in ("forward", "backward"):
            records[field] = runs[field].sum(1, where=is_counted)
        for field in ("zero_gradient", "non_finite_gradient", "still_improving"):
            records[field] = runs[field].any(1, where=is_counted)

        records["target_margins"] = np.inf
        result_rows, positions = np.nonzero(is_counted & np.isfinite(runs["target_margin"]))
        ranks, _ = self.get_ranks_and_restarts(Runs(rows[result_rows], positions))
        target_margins = runs["target_margin"][result_rows, positions]
        np.minimum.at(records["target_margins"], (result_rows, ranks), target_margins)

        is_unreliable = runs["is_unreliable"].any(1, where=is_counted)
        if self._stop_on_success:
            is_unreliable &= records["margin"] > 0
        return SampleResults(records, self._images[rows[records["has_image"]]]), is_unreliable

    def _get_counted_mask(self, rows: np.ndarray) -> np.ndarray:
        return np.arange(self._runs.shape[1]) < self._run_counts[rows, None]
