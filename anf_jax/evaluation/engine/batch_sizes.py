"""How many images the engine passes through a model at once."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from anf_jax.evaluation.inputs import Samples
from anf_jax.models.adapters import TRIAL_BATCH, get_platform, is_torch
from anf_jax.runtime.platform import (
    MOST_SLOTS,
    round_down_to_power_of_two,
    round_up_to_power_of_two,
)
from anf_jax.tracing.autocast import PRODUCTS

# Input values in a PyTorch module's batch, whose activations are unknown.
TORCH_CPU_VALUES, TORCH_GPU_VALUES = 3 * 2**17, 2**25
MIN_BATCH_SIZE = 8
DEFAULT_ACTIVATION_COUNT = 2**20


class BatchSizes(NamedTuple):
    """The sizes that are compiled: `full`, and `tail` for when under half of that is left."""

    full: int
    tail: int

    def select_size(self, row_count: int) -> int:
        return self.full if 2 * row_count >= self.full else self.tail

    def split_rows(self, row_count: int) -> Iterator[tuple[np.ndarray, int]]:
        """Yield the rows of each batch, padded with its last row, and how many are not padding."""
        start = 0
        while start < row_count:
            size = self.select_size(row_count - start)
            yield (
                np.arange(start, start + size).clip(max=row_count - 1),
                min(size, row_count - start),
            )
            start += size


def select_batch_size(model: Any, samples: Samples) -> int:
    """No more than each worker's share of the images, rounded up so that few sizes are compiled."""
    platform = get_platform(model)
    shard_size = math.ceil(len(samples) / len(platform.workers()))
    shard_size = round_up_to_power_of_two(max(shard_size, MIN_BATCH_SIZE))
    if is_torch(model) and platform.is_cpu:  # It skips the rows of idle slots.
        return min(max(TORCH_CPU_VALUES // samples.size, MIN_BATCH_SIZE), 256, 2 * shard_size)
    if is_torch(model):
        size = round_down_to_power_of_two(TORCH_GPU_VALUES // samples.size)
        return min(max(size, MIN_BATCH_SIZE), MOST_SLOTS, shard_size)
    base_model = getattr(model, "bare", model)
    weight_count, activation_count = _measure_model(base_model, samples.shape, platform.is_cpu)
    pixel_count = math.prod(samples.shape[:2])
    return min(platform.slots(pixel_count, weight_count, activation_count), shard_size)


def _measure_model(model: Any, image_shape: tuple[int, ...], is_cpu: bool) -> tuple[int, int]:
    """Count the model's weights, and the values that its linear layers give for one image."""
    weight_count = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(model))
    if weight_count and is_cpu:  # A built-in model is too large to gain from more slots.
        return weight_count, DEFAULT_ACTIVATION_COUNT
    key = [jax.random.key(0)] * getattr(model, "randomized", False)
    with suppress(Exception):  # A model that fails is reported when it is traced for use.
        traced = jax.make_jaxpr(lambda x: model(x, *key))(
            jax.ShapeDtypeStruct((TRIAL_BATCH, *image_shape), "float32")
        )
        weight_count = sum(weight.size for weight in traced.consts)
        return weight_count, _count_activations(traced.jaxpr) // TRIAL_BATCH
    return weight_count, DEFAULT_ACTIVATION_COUNT


def _count_activations(jaxpr: Jaxpr) -> int:
    outputs: Any = (step.outvars[0].aval for step in jaxpr.eqns if step.primitive.name in PRODUCTS)
    nested = (inner for step in jaxpr.eqns for inner in jaxprs_in_params(step.params))
    return sum(output.size for output in outputs) + sum(map(_count_activations, nested))
