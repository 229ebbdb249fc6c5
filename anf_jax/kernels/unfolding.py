"""A large convolution of a few channels, restated so that it suits a GPU's tensor cores.

cuDNN is slow at the gradient of such a layer, which maps many channels back to three. Both
formulations take (N, H, W, C) images that are already padded, and an HWIO kernel.
"""

import jax.numpy as jnp
from jax import Array, lax

CHANNEL_ALIGNMENT = 16  # Tensor cores need a multiple of this many input channels.


def convolve_rows(images: Array, kernel: Array, stride: int) -> Array:
    """Unfold the width into channels, which leaves a K x 1 convolution of K * C channels."""
    columns, kernel = _unfold_width(images, kernel, stride)
    return lax.conv_general_dilated(
        columns, kernel[:, None], (stride, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def convolve_patches(images: Array, kernel: Array, stride: int) -> Array:
    """Unfold both axes (im2col), which leaves one matrix product."""
    columns, kernel = _unfold_width(images, kernel, stride)
    patches = lax.optimization_barrier(_unfold_axis(columns, 1, len(kernel), stride))
    return patches @ kernel.reshape(-1, kernel.shape[-1])


def _unfold_width(images: Array, kernel: Array, stride: int) -> tuple[Array, Array]:
    """Return the unfolded images, and the kernel as (height, unfolded channels, filters)."""
    size, _, channel_count, filter_count = kernel.shape
    padding = (0, -size * channel_count % CHANNEL_ALIGNMENT)
    columns = jnp.pad(_unfold_axis(images, 2, size, stride), ((0, 0), (0, 0), (0, 0), padding))
    kernel = jnp.pad(kernel.reshape(size, -1, filter_count), ((0, 0), padding, (0, 0)))
    # Without the barrier, XLA fuses the slices into their consumer and repeats them.
    return lax.optimization_barrier(columns), kernel


def _unfold_axis(x: Array, axis: int, size: int, stride: int) -> Array:
    span = x.shape[axis] - size + 1
    taps = [lax.slice_in_dim(x, tap, tap + span, stride, axis) for tap in range(size)]
    return jnp.concatenate(taps, -1)
