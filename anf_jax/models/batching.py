"""Running a per-image function of a model on a batch of any size."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from anf_jax.errors import InputError
from anf_jax.kernels.pieces import map_pieces
from anf_jax.kernels.switch import accelerated
from anf_jax.runtime.host import in_parallel
from anf_jax.runtime.memory import halve_batch_size
from anf_jax.runtime.platform import platform
from anf_jax.runtime.precision import Precision, use_precision

MOST_CHUNKS_A_CALL = 64
PLAUSIBLE_PIXELS = (-0.5, 1.5)  # Unclipped noise passes; 0 to 255 and normalised images do not.


def as_pixels(images: ArrayLike) -> Array:
    images = jnp.asarray(images)
    return images.astype(jnp.float32) / (255 if images.dtype == jnp.uint8 else 1)


def chunk_size(model: object, image_shape: tuple[int, ...]) -> int:
    weights = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(model))
    return platform().chunk(math.prod(image_shape[:2]), weights)


def in_chunks(model: object, function: Callable[..., Array], *batch: Array) -> Array:
    """Images come first in `batch`. Chunks bound memory, and on a CPU keep activations in cache."""
    count, size = len(batch[0]), chunk_size(model, batch[0].shape[1:])
    if count <= size:
        return function(*batch)
    return map_pieces(function, size, *(array[wrapped(count, size)] for array in batch))[:count]


def on_any_batch(method: Callable[[Any, Array], Array]) -> Callable[[Any, ArrayLike], Array]:
    """Make a model's method check real images, and share them out. Traced, it stays plain."""

    def chunked(model: Any, images: Array) -> Array:
        return in_chunks(model, partial(method, model), as_pixels(images))

    plain, fast = jax.jit(chunked), jax.jit(lambda *arguments: accelerated(chunked)(*arguments))

    def run_in_shards(model: Any, images: np.ndarray, size: int, worker_count: int) -> Array:
        shards = wrapped(len(images), size).reshape(-1, size)
        with use_precision(Precision.FLOAT32):  # As the evaluator's verification.
            program = fast.lower(model, images[:size]).compile()
        results = in_parallel(
            lambda rows: np.asarray(program(model, images[rows])), worker_count, shards
        )
        return jnp.asarray(np.concatenate(results)[: len(images)])

    @wraps(method)
    def call(model: Any, images: Any) -> Array:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((model, images))):
            return plain(model, images)
        images = np.asarray(images)
        _require_pixels(images)
        worker_count, chunk = len(platform().workers()), chunk_size(model, images.shape[1:])
        calls = worker_count * -(-len(images) // (worker_count * chunk * MOST_CHUNKS_A_CALL))
        size = -(-len(images) // calls)
        while True:
            try:
                return run_in_shards(model, images, size, worker_count)
            except Exception as error:  # Any other error is raised again.
                size = halve_batch_size(min(size, chunk), error)

    return call


def _require_pixels(images: np.ndarray) -> None:
    if images.ndim != 4 or not images.size:
        raise InputError(f"The model got shape {images.shape}. Pass (N, H, W, C) images.")
    low, high = PLAUSIBLE_PIXELS
    if images.dtype != np.uint8 and not low <= images.min() <= images.max() <= high:
        raise InputError(
            f"The model got pixels from {images.min():.4g} to {images.max():.4g}. Pass uint8, or "
            "floats in [0, 1]; it normalises them itself."
        )


def wrapped(count: int, multiple: int) -> np.ndarray:
    """The indices below `count`, started again until their number is a multiple."""
    return np.arange(count + -count % multiple) % count
