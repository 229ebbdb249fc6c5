"""Work on a batch a few images at a time, so that what lies between two operations stays cached."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from anf_jax.runtime.platform import platform


def map_pieces(function: Callable[..., Any], size: int, *batch: Array) -> Any:
    """Each result must have the piece's images on its first axis."""
    if size == len(batch[0]):
        return function(*batch)
    results = lax.map(lambda piece: function(*piece), _split(size, batch))
    return jax.tree.map(lambda result: result.reshape(-1, *result.shape[2:]), results)


def sum_pieces(function: Callable[..., Array], size: int, *batch: Array) -> Array:
    if size == len(batch[0]):
        return function(*batch)
    total = jnp.zeros_like(jax.eval_shape(function, *(array[:size] for array in batch)))
    return lax.scan(
        lambda sum_, piece: (sum_ + function(*piece), None), total, _split(size, batch)
    )[0]


def unfused(function: Callable[..., Array], *arrays: Array) -> Array:
    """Compute this in a loop of its own: XLA does not vectorise a large one that also reshapes.

    On a CPU a barrier does not stop fusion, but a branch does. The first is always taken. On a GPU
    a branch would wait for the host.
    """
    if not platform().is_cpu:
        return lax.optimization_barrier(function(*arrays))
    result, always = jax.eval_shape(function, *arrays), lax.optimization_barrier(jnp.bool_(True))
    return lax.cond(always, function, lambda *_: jnp.full_like(result, jnp.nan), *arrays)


def _split(size: int, batch: tuple[Array, ...]) -> list[Array]:
    return [array.reshape(-1, size, *array.shape[1:]) for array in batch]
