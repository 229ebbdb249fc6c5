"""The engine's entry point: it shares attacks between processes, devices and windows of images."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from anf_jax.attacks.protocol import MOST_TARGETS
from anf_jax.errors import InputError
from anf_jax.evaluation.compiled_model import BARE, THROUGH, CompiledModel
from anf_jax.evaluation.engine.attack_step import take_rows
from anf_jax.evaluation.engine.batch_sizes import BatchSizes
from anf_jax.evaluation.engine.results import AttackJobs, SampleResults
from anf_jax.evaluation.engine.search_precision import (
    SearchPrecision,
    list_reduced_precisions,
    select_search_precision,
)
from anf_jax.evaluation.engine.verification import Verifier
from anf_jax.evaluation.engine.windows import WindowLoader
from anf_jax.evaluation.engine.worker import AttackRequest, DeviceWorker
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.suites import Stage
from anf_jax.radii import Threat
from anf_jax.runtime.cluster import Team
from anf_jax.runtime.host import cpu_cores, in_parallel, interleave_in_threads
from anf_jax.runtime.memory import halve_batch_size
from anf_jax.runtime.platform import round_down_to_power_of_two
from anf_jax.runtime.precision import Precision
from anf_jax.runtime.progress import progress

BATCHES_PER_EXCHANGE = 16  # For each worker, before the processes exchange their results.
MAX_BATCHES_PER_WINDOW = 256  # So that a smaller batch also frees the window's memory.
MAX_RUNS_PER_WINDOW = 2**20
MAX_LOGIT = 1e30


class CleanResults(NamedTuple):
    """Each clean image's margin, its likeliest wrong classes, and its margin over each of them."""

    margins: np.ndarray
    target_classes: np.ndarray
    target_margins: np.ndarray
    draw_accuracy: np.ndarray


class Engine:
    """Attacks one set of images. Its memory does not grow with their number.

    `load_model` gives it a model, which it begins by classifying the images with. Whenever memory
    runs out, it halves `batch_size` and continues.
    """

    model: CompiledModel
    labels: np.ndarray
    clean: CleanResults

    def __init__(self, samples: Samples, batch_size: int, seed: int, team: Team) -> None:
        self.samples, self.batch_size = samples, batch_size
        self.seed, self.team = np.uint32(seed), team
        self._search_precisions: dict[tuple[str, tuple[Precision, ...]], SearchPrecision] = {}
        self._windows = WindowLoader(samples, 0)

    def load_model(self, model: CompiledModel, labels: np.ndarray) -> None:
        """Classify the clean images with `model`. Images that are on a device stay there."""
        self.model, self.labels = model, labels
        self._search_precisions.clear()
        self._resize_batches(self.batch_size)
        indices = np.arange(len(labels))
        batches: list[tuple[int, CleanResults]] = []
        with progress(None, "clean", len(indices), unit="image") as bar:
            for shard in self._split_between_processes(len(indices)):
                local = self._retry_on_out_of_memory(
                    partial(self._classify_clean, shard, bar.update)
                )
                batches += [batch for part in self.team.gather(local) for batch in part]
        in_order = (results for _, results in sorted(batches, key=lambda batch: batch[0]))
        self.clean = CleanResults._make(map(np.concatenate, zip(*in_order, strict=True)))

    def compute_verified_logits(
        self, images: np.ndarray, indices: Sequence[int] | np.ndarray, draw: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return full-precision logits, and margins for the labels of `indices`."""
        return self._retry_on_out_of_memory(
            lambda: self._make_verifier().classify_images(images, np.asarray(indices), draw)
        )

    def map_batches(self, function: Callable[..., jax.Array], *arrays: np.ndarray) -> np.ndarray:
        """Apply `function` to padded batches of the rows of `arrays`, and join its results."""

        def map_all_batches() -> np.ndarray:
            batches = self.batch_sizes.split_rows(len(arrays[0]))
            with jax.default_device(self.model.devices[0]):
                return np.concatenate(
                    [
                        np.asarray(function(*(array[rows] for array in arrays)))[:count]
                        for rows, count in batches
                    ]
                )

        return self._retry_on_out_of_memory(map_all_batches)

    def compile_stages(self, stages: Sequence[Stage], threat: Threat, image_count: int) -> None:
        """Compile the programs of `stages` side by side, instead of each when it is first used."""
        stages = [self._resolve_gradient_mode(stage) for stage in stages]
        distinct_stages = {(stage.attack.program, stage.view): stage for stage in stages}.values()
        jobs = AttackJobs.from_mask(np.ones(1, bool))

        def compile_all_stages() -> None:
            sizes, device = self.batch_sizes, self.model.devices[0]
            compilations = [
                partial(self._make_worker(request, jobs, device).compile_programs, size)
                for request in (self._make_request(stage, threat) for stage in distinct_stages)
                for size in {sizes.select_size(image_count), sizes.tail}
            ]
            in_parallel(_call_in_float32, cpu_cores(), compilations)

        self._retry_on_out_of_memory(compile_all_stages)

    def attack(
        self,
        stage: Stage,
        threat: Threat,
        jobs: AttackJobs,
        *,
        stop_on_success: bool = True,
        keep_images: bool = False,
    ) -> Iterator[SampleResults]:
        """Yield the results of `jobs` in batches, in any order. `AttackRequest` has the options."""
        stage = self._resolve_gradient_mode(stage)
        request = self._retry_on_out_of_memory(partial(self._make_request, stage, threat))
        request = replace(request, stop_on_success=stop_on_success, keep_images=keep_images)
        for shard in self._split_between_processes(len(jobs)):
            batches = self._attack_with_fallback(request, jobs.select(shard))
            for part in [batches] if self.team.size == 1 else self.team.gather(list(batches)):
                yield from filter(len, part)

    def _resize_batches(self, batch_size: int) -> None:
        platform, tail_size = self.model.platform, self.model.platform.tail_batch_size
        if not (tail_size and batch_size >= 4 * tail_size and self._accepts_size(tail_size)):
            tail_size = batch_size
        self.batch_size, self.batch_sizes = batch_size, BatchSizes(batch_size, tail_size)
        fitting_count = round_down_to_power_of_two(platform.window_bytes // (4 * self.samples.size))
        capacity = min(max(fitting_count, 4 * batch_size), MAX_BATCHES_PER_WINDOW * batch_size)
        if capacity != self._windows.capacity:
            self._windows = WindowLoader(self.samples, capacity)

    def _accepts_size(self, batch_size: int) -> bool:
        try:
            self.model.get_verifier(batch_size, self.model.devices[0])
        except InputError:  # The model may take one batch size only.
            return False
        return True

    def _retry_on_out_of_memory[T](self, function: Callable[[], T]) -> T:
        while True:
            try:
                return _call_in_float32(function)
            except Exception as error:  # Any other error is raised again.
                self._resize_batches(halve_batch_size(self.batch_size, error))

    def _split_between_processes(self, count: int) -> Iterator[np.ndarray]:
        """Yield this process's part of `range(count)` for each exchange of results."""
        team, rows = self.team, np.arange(count)
        shard_size = BATCHES_PER_EXCHANGE * self.batch_size * len(self.model.devices)
        exchange_size = max(count, 1) if team.size == 1 else team.leaders(shard_size) * team.size
        for start in range(0, count, exchange_size):
            yield np.array_split(rows[start : start + exchange_size], team.size)[team.rank]

    def _map_windows[T](
        self, function: Callable[[np.ndarray, jax.Device], Iterator[T]], count: int, max_size: int
    ) -> Iterator[T]:
        """Split `range(count)` into windows, and yield from `function(rows, device)` for each."""
        devices = self.model.devices[:count]
        if not devices:
            return
        window_count = math.ceil(count / (min(max_size, self._windows.capacity) * len(devices)))
        windows = deque(filter(len, np.array_split(np.arange(count), window_count * len(devices))))

        def process_windows(device: jax.Device) -> Iterator[T]:
            while True:
                try:
                    rows = windows.popleft()
                except IndexError:
                    return
                yield from function(rows, device)

        yield from interleave_in_threads(list(map(process_windows, devices)), _call_in_float32)

    def _make_verifier(self, device: jax.Device | None = None) -> Verifier:
        device = device or self.model.devices[0]
        return Verifier(self.model, self.labels, self.seed, self.batch_sizes, device)

    def _classify_clean(
        self, indices: np.ndarray, report_progress: Callable[[int], Any]
    ) -> list[tuple[int, CleanResults]]:
        """Return the results in batches, each with its first image's index."""

        def classify_window(rows: np.ndarray, device: jax.Device) -> Iterator[Any]:
            verifier, window_indices = self._make_verifier(device), indices[rows]
            window = self._windows.load_window(window_indices, device)
            for batch_rows, count in self.batch_sizes.split_rows(len(rows)):
                images = take_rows(window.images, window.rows[batch_rows])
                batch_indices = window_indices[batch_rows]
                report_progress(count)
                yield batch_indices[0], _summarize_clean(verifier, images, batch_indices, count)

        return list(self._map_windows(classify_window, len(indices), len(indices)))

    def _resolve_gradient_mode(self, stage: Stage) -> Stage:
        """A model without a defence is its own undefended form."""
        return stage if stage.view in self.model.gradient_modes else replace(stage, view=THROUGH)

    def _make_request(self, stage: Stage, threat: Threat) -> AttackRequest:
        mode, search = BARE if stage.view == BARE else THROUGH, self._get_full_precision()
        if precisions := list_reduced_precisions(self.model, stage.attack):
            if (mode, precisions) not in self._search_precisions:
                images = self.samples.stack(range(min(self.batch_sizes.tail, len(self.samples))))
                search = select_search_precision(self._make_verifier(), mode, precisions, images)
                self._search_precisions[mode, precisions] = search
            search = self._search_precisions[mode, precisions]
        return AttackRequest(stage, threat, search, stop_on_success=True, keep_images=False)

    def _get_full_precision(self) -> SearchPrecision:
        return SearchPrecision(Precision.FLOAT32, self.model.platform.margin_tolerance)

    def _make_worker(
        self, request: AttackRequest, jobs: AttackJobs, device: jax.Device
    ) -> DeviceWorker:
        window = self._windows.load_window(jobs.indices, device)
        target_classes = self.clean.target_classes[jobs.indices]
        return DeviceWorker(request, self._make_verifier(device), jobs, target_classes, window)

    def _attack_with_fallback(
        self, request: AttackRequest, jobs: AttackJobs
    ) -> Iterator[SampleResults]:
        """Attack again at full precision each image that reduced precision may have let down."""
        discarded = []
        for results, is_unreliable in self._attack_locally(request, jobs):
            discarded.append(results.records[is_unreliable])
            yield results.select(~is_unreliable)
        if not any(map(len, discarded)):
            return
        first_attempts = np.concatenate(discarded)
        first_attempts = first_attempts[first_attempts["index"].argsort()]
        request = replace(request, search=self._get_full_precision())
        jobs = jobs.select(np.isin(jobs.indices, first_attempts["index"]))
        for results, _ in self._attack_locally(request, jobs):
            rows = first_attempts["index"].searchsorted(results.indices)
            for field in ("forward", "backward"):
                results.records[field] += first_attempts[field][rows]
            yield results

    def _attack_locally(
        self, request: AttackRequest, jobs: AttackJobs
    ) -> Iterator[tuple[SampleResults, np.ndarray]]:
        def attack_window(pending: AttackJobs, rows: np.ndarray, device: jax.Device) -> Any:
            return self._make_worker(request, pending.select(rows), device).run_jobs()

        max_run_count = jobs.target_ranks.shape[1] * request.stage.attack.restarts
        max_size = max(MAX_RUNS_PER_WINDOW // max_run_count, 1)
        is_pending = np.ones(len(self.labels), bool)
        while pending := jobs.select(is_pending[jobs.indices]):
            try:
                batches = self._map_windows(partial(attack_window, pending), len(pending), max_size)
                for results, is_unreliable in batches:
                    is_pending[results.indices] = False
                    yield results, is_unreliable
            except Exception as error:  # Any other error is raised again.
                self._resize_batches(halve_batch_size(self.batch_size, error))


def _summarize_clean(
    verifier: Verifier, images: jax.Array, indices: np.ndarray, count: int
) -> CleanResults:
    logits, margins = verifier.classify_batch(images, indices, count)
    labels, order = verifier.labels[indices[:count], None], np.argsort(-logits, 1, kind="stable")
    target_classes = order[order != labels].reshape(count, -1)[:, :MOST_TARGETS].copy()
    logits = np.nan_to_num(logits, neginf=-MAX_LOGIT, posinf=MAX_LOGIT)
    label_logits, target_logits = (
        np.take_along_axis(logits, c, 1) for c in (labels, target_classes)
    )
    return CleanResults(
        margins=margins.clip(max=MAX_LOGIT),
        target_classes=target_classes,
        target_margins=label_logits - target_logits,
        draw_accuracy=verifier.compute_draw_accuracy(images, indices, count),
    )


def _call_in_float32[T](function: Callable[[], T]) -> T:
    """`jax_enable_x64` is a setting of each thread."""
    with jax.enable_x64(False):
        return function()
