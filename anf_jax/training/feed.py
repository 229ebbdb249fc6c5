"""Training batches in an order that depends on the seed and the epoch alone."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from anf_jax.data.dataset import Split
from anf_jax.runtime.cluster import ALONE, Team
from anf_jax.runtime.host import cpu_cores, largest_divisor
from anf_jax.runtime.platform import platform, spread

MOST_BYTES_A_CALL = 2**24


class Batches(NamedTuple):
    """This process's share of some steps. Each array starts with (steps, parts, images)."""

    images: Any
    labels: Any
    rows: Any


@dataclass(frozen=True)
class Feed:
    """A split that is not held in memory is decoded while the steps run.

    With `devices`, one that is held in memory stays on them, and only row numbers are sent.
    """

    split: Split
    batch_size: int
    parts: int
    seed: int
    team: Team = ALONE
    devices: Sequence[jax.Device] = ()

    @property
    def steps_per_epoch(self) -> int:
        return len(self.split) // self.batch_size

    @property
    def steps_per_call(self) -> int:
        fitting = MOST_BYTES_A_CALL // (self.batch_size * int(np.prod(self.split.framing.shape)))
        max_count = min(max(fitting, 1), platform().steps_per_call)
        # Steps that are left over make a second shape to compile.
        divisor = largest_divisor(self.steps_per_epoch, max_count)
        return divisor if 4 * divisor >= max_count else max_count

    def epoch(self, epoch: int, skipped_steps: int = 0) -> Generator[Batches, None, None]:
        """The shuffled remainder sits this epoch out."""
        order = np.random.RandomState([self.seed, epoch]).permutation(len(self.split))
        rows = order[: self.steps_per_epoch * self.batch_size].astype(np.int32)
        rows = rows.reshape(self.steps_per_epoch, self.parts, self.team.size, -1)
        rows = rows[skipped_steps:, :, self.team.rank]
        # Whole calls, then single steps: two shapes to compile, wherever a run resumes.
        grouped = len(rows) - len(rows) % self.steps_per_call
        calls = [
            *rows[:grouped].reshape(-1, self.steps_per_call, *rows.shape[1:]),
            *rows[grouped:, None],
        ]
        if self.split.pixels is not None and self.devices:
            shares = spread(self.devices, axis=2)
            for call in calls:
                call_rows = jax.make_array_from_process_local_data(shares, call)
                yield _gather_batches(shares, *self._resident_arrays, call_rows)
            return
        if (pixels := self.split.pixels) is not None:
            yield from (Batches(pixels[call], self.split.labels[call], call) for call in calls)
            return

        import grain  # Slow to import.

        threads = cpu_cores()
        batches = grain.MapDataset.source(calls).map(lambda call: self._decoded(call, epoch))
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads + 1)
        with closing(iter(batches.to_iter_dataset(options))) as stream:
            yield from stream

    @cached_property
    def _resident_arrays(self) -> tuple[jax.Array, jax.Array]:
        arrays = self.split.pixels, self.split.labels.astype(np.int32)
        return jax.make_array_from_process_local_data(spread(self.devices), arrays)

    def _decoded(self, rows: np.ndarray, epoch: int) -> Batches:
        split, framing = self.split, self.split.framing
        images = np.empty((*rows.shape, *framing.shape), np.uint8)
        for image, row in zip(images.reshape(-1, *framing.shape), rows.flat, strict=True):
            if framing.imagenet:
                rng = np.random.default_rng([self.seed, epoch, row])
                image[...] = framing.random(split.picture(row), rng)
            else:
                image[...] = split[row]
        return Batches(images, split.labels[rows], rows)


@partial(jax.jit, static_argnums=0)
def _gather_batches(
    sharding: jax.sharding.Sharding, pixels: jax.Array, labels: jax.Array, rows: jax.Array
) -> Batches:
    return jax.lax.with_sharding_constraint(Batches(pixels[rows], labels[rows], rows), sharding)
