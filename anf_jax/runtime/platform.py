"""Every choice that differs between a CPU and an accelerator, and how work is laid on devices."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from anf_jax.errors import InputError
from anf_jax.runtime.host import cpu_cores, largest_divisor, memory_bytes
from anf_jax.runtime.memory import initialize_backend
from anf_jax.runtime.precision import Precision

DEVICE_AXIS = "devices"
FEWEST_IMAGES_A_CORE = 4
CACHED_VALUES, MOST_SLOTS = 2**19, 1024
BYTES_AN_ACTIVATION = 32  # Normalised, activated and pooled, each with its gradient.


@dataclass(frozen=True)
class Platform:
    """The settings of one kind of device.

    Attributes:
      chunk_pixels: Pixels that go through a network at once: on a CPU, as many as stay in cache.
      largest_chunk: The most images that go through a network at once.
      tail_batch_size: A second, small batch for an attack's last images. None for no second size.
      window_bytes: The most memory for images that an evaluation keeps on one device.
      reduced_precisions: Those below float32 that an attack may search at, fastest first.
      margin_tolerance: An attack continues until the wrong class leads by at least this much, so
        that its result is still misclassified at full precision.
      steps_per_call: Training steps in one call, since a small network's step is over before the
        next can be launched.
      min_checkpoint_seconds: Epochs that end within this time of a checkpoint share the next one.
    """

    is_cpu: bool
    chunk_pixels: int
    largest_chunk: int
    tail_batch_size: int | None
    window_bytes: int
    reduced_precisions: tuple[Precision, ...]
    margin_tolerance: float
    steps_per_call: int
    min_checkpoint_seconds: float

    def chunk(self, pixels: int, weights: int) -> int:
        """How many images of this many pixels to pass through a network of this many weights."""
        if not self.is_cpu:  # A power of two divides the engine's batches.
            return min(round_down_to_power_of_two(self.chunk_pixels // pixels), self.largest_chunk)
        if weights > 2**21:  # A larger chunk pays for reading them.
            return min(max(8 * self.chunk_pixels // pixels, 4), 32)
        return min(max(self.chunk_pixels // pixels, 1), self.largest_chunk)

    def slots(self, pixels: int, weights: int, activations: int) -> int:
        """How many images a worker attacks at once. `activations` are those of one image."""
        if self.is_cpu:  # A tiny network takes more, so that the host is not the limit.
            return min(max(self.chunk(pixels, weights), CACHED_VALUES // max(activations, 1)), 16)
        fitting = get_device_memory() // (2 * BYTES_AN_ACTIVATION * max(activations, pixels))
        return min(round_down_to_power_of_two(fitting), MOST_SLOTS)

    def workers(self) -> list[Any]:
        """Where independent batches run side by side: on each core, or on each accelerator."""
        return jax.local_devices()[:1] * cpu_cores() if self.is_cpu else jax.local_devices()

    def sharing(self, batch: int) -> tuple[Any, ...]:
        """The devices of all processes that share a training batch. A CPU may leave some idle."""
        devices = tuple(sorted(jax.devices(), key=lambda device: device.process_index))
        if self.is_cpu and jax.process_count() == 1:
            most = min(len(devices), batch // FEWEST_IMAGES_A_CORE)
            return devices[: largest_divisor(batch, most)]
        return devices

    def can_hold_training_set(self, byte_count: int) -> bool:
        """A CPU's devices would each hold a copy of what is already in memory."""
        return not self.is_cpu and byte_count <= get_device_memory() // 8

    def require_memory(self, needed: int, work: str, cure: str) -> None:
        """An accelerator reports a lack of memory itself; on a CPU the process would be killed."""
        if self.is_cpu and needed > (total := memory_bytes()):
            raise InputError(
                f"{work} needs {needed / 2**30:,.0f} GiB, and this machine has "
                f"{total / 2**30:.0f}. {cure}"
            )


CPU = Platform(
    is_cpu=True,
    chunk_pixels=2**12,
    largest_chunk=8,
    tail_batch_size=None,
    window_bytes=2**25,
    reduced_precisions=(),
    margin_tolerance=0,
    steps_per_call=1,
    min_checkpoint_seconds=0,
)
ACCELERATOR = Platform(
    is_cpu=False,
    chunk_pixels=2**22,
    largest_chunk=MOST_SLOTS,
    tail_batch_size=64,
    window_bytes=2**29,
    reduced_precisions=(Precision.FLOAT16, Precision.TF32),
    margin_tolerance=0.05,
    steps_per_call=16,
    min_checkpoint_seconds=20,
)


def platform(device_type: str | None = None) -> Platform:
    """Return the settings for `device_type`, or by default for JAX's default backend.

    `ANF_JAX_PLATFORM=accelerator` runs an accelerator's settings on a CPU, to test them.
    """
    initialize_backend()
    is_forced = os.environ.get("ANF_JAX_PLATFORM") == "accelerator"
    return ACCELERATOR if is_forced or (device_type or jax.default_backend()) != "cpu" else CPU


def get_device_memory() -> int:
    """Return the bytes that JAX may allocate on the first local device."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or memory_bytes()


def round_down_to_power_of_two(count: int) -> int:
    """The result is at least 1."""
    return 1 << max(int(count).bit_length() - 1, 0)


def round_up_to_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def spread(devices: Sequence[Any], axis: int | None = None) -> NamedSharding:
    """Split along `axis`, or a whole copy on each."""
    axes = () if axis is None else (*[None] * axis, DEVICE_AXIS)
    return NamedSharding(Mesh(np.array(devices), (DEVICE_AXIS,)), PartitionSpec(*axes))
