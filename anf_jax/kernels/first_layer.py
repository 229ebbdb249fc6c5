"""The first layer with its pool ahead of BatchNorm and ReLU, which are monotone.

Only the batch statistics then see the unpooled responses. The formulations differ in how they
compute the convolution.
"""

from collections.abc import Callable
from enum import StrEnum
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from anf_jax.kernels.convolution import convolve
from anf_jax.kernels.pieces import map_pieces
from anf_jax.kernels.pooling import pool
from anf_jax.kernels.spectral import spectral_filter, spectral_is_cheaper
from anf_jax.kernels.unfolding import convolve_patches, convolve_rows
from anf_jax.layers.convolution import conv2d
from anf_jax.layers.first_layer import ANF
from anf_jax.layers.normalization import BatchNorm, moments
from anf_jax.runtime.host import largest_divisor
from anf_jax.runtime.precision import Precision, get_precision

RESPONSES_IN_A_PIECE = 2**19


class Formulation(StrEnum):
    """How the first layer is computed. A training run stores these values."""

    PLAIN = "plain"  # The layer as it is written.
    CPU = "cpu"  # A DFT where that is cheaper, a few images at a time.
    DIRECT = "direct"  # XLA's convolution.
    ROWS = "rows"
    PATCHES = "patches"


GPU_CONVOLUTIONS: dict[Formulation, Callable[[Array, Array, int], Array]] = {
    Formulation.DIRECT: conv2d,
    Formulation.ROWS: convolve_rows,
    Formulation.PATCHES: convolve_patches,
}


def apply_first_layer(
    formulation: Formulation,
    layer: ANF,
    images: Array,
    kernel: Array,
    bias: Array | float,
    norm: BatchNorm,
    train: bool,
) -> Array:
    """Compute `ANF.respond`, to about 1e-6, in any formulation but the plain one."""
    is_cpu = formulation is Formulation.CPU
    compute_responses = (
        partial(_compute_cpu_responses, layer)
        if is_cpu
        else partial(_compute_gpu_responses, GPU_CONVOLUTIONS[formulation], layer)
    )
    if layer.activation == "none":
        return compute_responses(images, kernel, pooled=True)[0].astype(jnp.float32) + bias
    # A channel with negative scale keeps its smallest response: pool its negative.
    sign = jnp.where(norm.scale < 0, -1, 1).astype(jnp.float32)
    is_monotone = layer.activation == "relu"
    x, batch_moments, count = compute_responses(images, kernel * sign, pooled=is_monotone)
    gain, shift = norm.affine(batch_moments.at[0].multiply(sign) if train else None, count, bias)
    x = x * (gain * sign) + shift
    x = nn.relu(x) if is_monotone else _apply_pool(layer, nn.swish(x))
    if not is_cpu:
        return x
    # This settles the memory order once; otherwise each layer that reads it makes a copy.
    return lax.optimization_barrier(x.reshape(len(x), -1, layer.filters)).reshape(x.shape)


def _apply_pool(layer: ANF, x: Array, row_axis: int = 1) -> Array:
    geometry = layer.pool, layer.pool_stride, (layer.pool_padding,) * 2
    return x if layer.pool == 1 else pool(x, {2: geometry, row_axis: geometry})


def _get_padding(layer: ANF, images: Array) -> list[tuple[int, int]]:
    """Return the convolution's (low, high) padding of the height and of the width."""
    if not layer.same:
        return [(layer.padding, layer.padding)] * 2
    return lax.padtype_to_pads(images.shape[1:3], (layer.kernel,) * 2, (layer.stride,) * 2, "SAME")


def _compute_gpu_responses(
    convolution: Callable[[Array, Array, int], Array],
    layer: ANF,
    images: Array,
    kernel: Array,
    pooled: bool,
) -> tuple[Array, Array, int]:
    """Return the responses, pooled if `pooled`, with their moments and count before any pool."""
    # Cast here, since `autocast` does not see through barriers or the pool's custom gradient.
    dtype = jnp.float16 if get_precision() is Precision.FLOAT16 else jnp.float32
    images = jnp.pad(images.astype(dtype), ((0, 0), *_get_padding(layer, images), (0, 0)))
    x = convolution(images, kernel.astype(dtype), layer.stride)
    return _apply_pool(layer, x) if pooled else x, moments(x), x.size // layer.filters


def _compute_cpu_responses(
    layer: ANF, images: Array, kernel: Array, pooled: bool
) -> tuple[Array, Array, int]:
    """Return what `_compute_gpu_responses` does, computed in pieces that stay in cache."""
    size, stride, sides = layer.kernel, layer.stride, _get_padding(layer, images)
    padding = min(map(min, sides))
    if layer.same:
        uneven = [(low - padding, high - padding) for low, high in sides]
        images = jnp.pad(images, ((0, 0), *uneven, (0, 0)))
    rows, columns = ((side + 2 * padding - size) // stride + 1 for side in images.shape[1:3])
    spectral = spectral_is_cheaper(images.shape[1], kernel.shape, stride, padding)
    apply_filters = (
        spectral_filter(kernel, images.shape[1], stride, padding)
        if spectral
        else partial(convolve, kernel=kernel, stride=stride, padding=padding)
    )

    def compute_piece(images: Array) -> tuple[Array, Array]:
        x = apply_filters(images)
        output = _apply_pool(layer, x, row_axis=0 if spectral else 1) if pooled else x
        return output.swapaxes(0, 1) if spectral else output, moments(x)[None]

    max_size = RESPONSES_IN_A_PIECE / (rows * columns * layer.filters) if spectral else len(images)
    x, piece_moments = map_pieces(compute_piece, largest_divisor(len(images), max_size), images)
    return x, piece_moments.mean(0), len(images) * rows * columns
