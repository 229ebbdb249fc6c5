"""One device's slots, which it refills from the scheduler until a window of images is finished."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np

from anf_jax.attacks.threat import select
from anf_jax.evaluation.compiled_model import BARE
from anf_jax.evaluation.engine.attack_step import (
    RuntimeParameters,
    SlotInputs,
    SlotState,
    SlotStatus,
    advance_runs,
    make_initial_status,
    make_keys,
    start_runs,
    take_rows,
)
from anf_jax.evaluation.engine.results import AttackJobs, SampleResults
from anf_jax.evaluation.engine.scheduler import RUN_DTYPE, Runs, Scheduler
from anf_jax.evaluation.engine.search_precision import SearchPrecision
from anf_jax.evaluation.engine.verification import Verifier, project_candidates
from anf_jax.evaluation.engine.windows import Window
from anf_jax.evaluation.suites import Stage
from anf_jax.radii import Threat
from anf_jax.runtime.precision import Precision

SLOTS_PER_BATCH_ROW = 2  # The spare slots keep batches full between two turns of the host.
MIN_BATCH_OCCUPANCY = 7 / 8  # Below this, the host refills the slots.

# Rows of some run records, each with a batch that begins with their images.
type ImageBatches = list[tuple[np.ndarray, jax.Array | np.ndarray]]

_select_on_device = jax.jit(select)


@dataclass(frozen=True)
class AttackRequest:
    """One stage at one radius. With `stop_on_success`, a success ends an image's work.

    With `keep_images`, results have the image of a success, or without `stop_on_success` the most
    damaging image.
    """

    stage: Stage
    threat: Threat
    search: SearchPrecision
    stop_on_success: bool
    keep_images: bool


class DeviceWorker:
    """Attacks the `jobs`, whose images are in `window`. `target_classes` has a row for each job."""

    def __init__(
        self,
        request: AttackRequest,
        verifier: Verifier,
        jobs: AttackJobs,
        target_classes: np.ndarray,
        window: Window,
    ) -> None:
        self._request, self._verifier, self._model = request, verifier, verifier.model
        self._jobs, self._target_classes, self._window = jobs, target_classes, window
        self._attack = attack = request.stage.attack
        self._scheduler = Scheduler(
            jobs, attack.restarts, self._model.image_shape, request.stop_on_success
        )
        self._stream = np.uint32(zlib.crc32(request.stage.name.encode()) | 1)
        # Against a surrogate or one random draw, a first success proves nothing.
        self._trusts_search = request.stop_on_success and not (
            request.stage.view == BARE or self._model.randomized or attack.last_iterate
        )
        stop_margin = -request.search.margin_tolerance if self._trusts_search else np.nan
        self._parameters = RuntimeParameters(
            radius=np.float32(request.threat.eps),
            stop_margin=np.float32(stop_margin),
            iteration_count=np.int32(attack.length),
            attack_parameters=attack.numbers(),
        )
        self._slot_count = SLOTS_PER_BATCH_ROW * verifier.batch_sizes.full
        self._runs = Runs(*np.zeros((2, self._slot_count), int))
        self._status = make_initial_status(np.zeros(self._slot_count, bool))
        self._inputs: SlotInputs
        self._state: SlotState

    def compile_programs(self, batch_size: int) -> None:
        """Compile the attack for `batch_size`, by running it on empty slots."""
        self._state = self._start_all_slots()
        self._advance_runs(batch_size, min_active_count=1)

    def run_jobs(self) -> Iterator[tuple[SampleResults, np.ndarray]]:
        """Yield `Scheduler.pop_results` after every call of the compiled loop."""
        scheduler, sizes = self._scheduler, self._verifier.batch_sizes
        while not scheduler.is_finished:
            self._fill_slots()
            was_active = self._status.is_active
            batch_size = sizes.select_size(int(was_active.sum()))
            if scheduler.count_waiting_runs():
                min_active_count = int(MIN_BATCH_OCCUPANCY * batch_size)
            else:
                min_active_count = 1 if batch_size == sizes.tail else batch_size // 2
            self._advance_runs(batch_size, max(min_active_count, 1))
            self._finish_runs(np.flatnonzero(was_active & ~self._status.is_active))
            active_slots = np.flatnonzero(self._status.is_active)
            is_cancelled = scheduler.cancel_superseded_runs(self._get_runs(active_slots))
            self._status.is_active[active_slots[is_cancelled]] = False
            yield scheduler.pop_results()

    def _get_runs(self, slots: np.ndarray) -> Runs:
        return Runs(self._runs.rows[slots], self._runs.positions[slots])

    def _get_run_indices(self, runs: Runs) -> np.ndarray:
        """Number each run by its target's rank and its restart. The number seeds it."""
        ranks, restarts = self._scheduler.get_ranks_and_restarts(runs)
        return (ranks * self._attack.restarts + restarts).astype(np.uint32)

    def _fill_slots(self) -> None:
        free_slots = np.flatnonzero(~self._status.is_active)
        active_count = self._slot_count - len(free_slots)
        remaining_count = active_count + self._scheduler.count_waiting_runs()
        full_size = self._verifier.batch_sizes.full
        if remaining_count <= self._slot_count:  # Start the last runs together.
            min_count = max_count = remaining_count
        else:  # Keep one batch full now, and leave enough runs to fill the last one.
            min_count, max_count = full_size, min(self._slot_count, remaining_count - full_size)
        runs = self._scheduler.take_runs(max(max_count - active_count, 0), min_count - active_count)
        if not len(runs.rows):
            return
        slots, is_new = free_slots[: len(runs.rows)], np.zeros(self._slot_count, bool)
        self._runs.rows[slots], self._runs.positions[slots] = runs
        is_new[slots] = True
        state = self._start_all_slots()
        self._state = _select_on_device(is_new, state, self._state) if active_count else state
        columns = zip(make_initial_status(is_new), self._status, strict=True)
        self._status = SlotStatus._make(np.where(is_new, new, old) for new, old in columns)

    def _start_all_slots(self) -> SlotState:
        """Load the inputs of every slot's run, and return the state that each starts with."""
        rows, verifier = self._runs.rows, self._verifier
        ranks, restarts = self._scheduler.get_ranks_and_restarts(self._runs)
        indices = self._jobs.indices[rows].astype(np.int32)
        with jax.default_device(verifier.device):
            keys = make_keys(
                verifier.seed, self._stream, indices, self._get_run_indices(self._runs)
            )
        self._inputs = SlotInputs(
            clean_images=take_rows(self._window.images, self._window.rows[rows]),
            keys=keys,
            labels=verifier.labels[indices],
            target_classes=self._target_classes[rows, ranks].astype(np.int32),
            restarts=restarts.astype(np.int32),
        )
        norm = self._request.threat.norm
        return start_runs(self._attack.program, norm, self._parameters, self._inputs)

    def _advance_runs(self, batch_size: int, min_active_count: int) -> None:
        request, device = self._request, self._verifier.device
        precision = request.search.precision
        self._state, status = advance_runs(
            self._attack.program,
            request.threat.norm,
            batch_size,
            self._model.skips_nan_rows,
            self._model.get_search_function(request.stage.view, precision, batch_size, device),
            self._parameters,
            self._inputs,
            self._state,
            self._status,
            np.int32(min_active_count),
        )
        self._status = SlotStatus._make(map(np.array, jax.device_get(status)))

    def _finish_runs(self, slots: np.ndarray) -> None:
        """Verify the runs that have ended in `slots`, and pass them to the scheduler."""
        request, runs = self._request, self._get_runs(slots)
        status = SlotStatus._make(column[slots] for column in self._status)
        records = self._make_records(status)
        if self._attack.minimal:
            verified_rows = np.flatnonzero(status.margin < np.inf)
            images = self._measure_radii(slots, records, verified_rows)
        else:
            has_failed = (request.search.margin_tolerance < status.margin) & (
                status.margin < np.inf
            )
            has_failed &= request.stage.frugal and self._trusts_search
            records["margin"][has_failed] = status.margin[has_failed]
            verified_rows = np.flatnonzero(~has_failed)
            images = self._verify_candidates(slots, records, verified_rows)
        if request.search.precision is not Precision.FLOAT32:
            is_refuted = self._trusts_search & (status.margin <= 0) & (records["margin"] > 0)
            has_invalid_gradient = status.zero_gradient | status.non_finite_gradient
            records["is_unreliable"] = (
                is_refuted | has_invalid_gradient | (status.margin == -np.inf)
            )
        self._scheduler.finish_runs(runs, records)
        if request.keep_images:
            self._store_best_images(runs, records, images)

    def _make_records(self, status: SlotStatus) -> np.ndarray:
        forward_count, backward_count = self._attack.passes(self._model.class_count)
        records = np.zeros(len(status.margin), RUN_DTYPE)
        records["margin"], records["radius"], records["draw_accuracy"] = np.inf, np.inf, 1
        records["target_margin"] = status.target_margin
        records["forward"] = forward_count * status.step_count.astype(np.int64)
        records["backward"] = backward_count * status.step_count.astype(np.int64)
        records["zero_gradient"] = status.zero_gradient
        records["non_finite_gradient"] = status.non_finite_gradient
        # The last tenth of the run took more off the margin than is left of it.
        is_closing_in = (status.margin > 0) & (status.margin < status.earlier_margin / 2)
        records["still_improving"] = is_closing_in & (status.earlier_margin < np.inf)
        return records

    def _split_candidates(
        self, slots: np.ndarray, record_rows: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, jax.Array, jax.Array]]:
        """Yield each batch's record rows, then its padded slots, candidates and clean images."""
        for batch_rows, count in self._verifier.batch_sizes.split_rows(len(record_rows)):
            batch_slots = slots[record_rows[batch_rows]]
            images = take_rows((self._state.best_images, self._inputs.clean_images), batch_slots)
            yield record_rows[batch_rows[:count]], batch_slots, *images

    def _verify_candidates(
        self, slots: np.ndarray, records: np.ndarray, record_rows: np.ndarray
    ) -> ImageBatches:
        """Write the verified margins into `record_rows` of `records`, and return their images."""
        verifier, norm = self._verifier, self._request.threat.norm
        batches: ImageBatches = []
        for rows, batch_slots, candidates, clean in self._split_candidates(slots, record_rows):
            images = project_candidates(norm, candidates, clean, self._parameters.radius)
            runs = self._get_runs(batch_slots)
            indices, draws = (
                self._jobs.indices[runs.rows],
                self._stream + self._get_run_indices(runs),
            )
            _, records["margin"][rows] = verifier.classify_batch(images, indices, len(rows), draws)
            records["draw_accuracy"][rows] = verifier.compute_draw_accuracy(
                images, indices, len(rows)
            )
            records["forward"][rows] += 1
            batches.append((rows, images))
        return batches

    def _measure_radii(
        self, slots: np.ndarray, records: np.ndarray, record_rows: np.ndarray
    ) -> ImageBatches:
        """Write the verified radii into `record_rows` of `records`, and return their images."""
        batches: ImageBatches = []
        for rows, _, *images in self._split_candidates(slots, record_rows):
            candidates, clean = (np.asarray(batch)[: len(rows)] for batch in images)
            indices = self._jobs.indices[self._runs.rows[slots[rows]]]
            norm = self._request.threat.norm
            measured = self._verifier.measure_radii(norm, candidates, clean, indices)
            records["margin"][rows], records["radius"][rows] = measured.margins, measured.radii
            records["forward"][rows] += measured.forward_counts
            batches.append((rows, measured.images))
        return batches

    def _store_best_images(self, runs: Runs, records: np.ndarray, batches: ImageBatches) -> None:
        """Copy to the host only the batches that hold an image's best result so far."""
        is_minimal = self._attack.minimal
        is_kept = self._scheduler.find_best_runs(runs, "radius" if is_minimal else "margin")
        if is_minimal or self._request.stop_on_success:
            is_kept &= records["margin"] <= 0
        for rows, images in batches:
            if (kept_rows := np.flatnonzero(is_kept[rows])).size:
                self._scheduler.store_images(
                    runs.rows[rows[kept_rows]], np.asarray(images)[kept_rows]
                )
