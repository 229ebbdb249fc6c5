"""Convolution by the fastest route for its shape, with gradients that stay fast inside loops.

On a CPU, XLA runs the convolutions that autodiff derives up to a hundred times slower inside a
loop than outside one, and every attack is a loop. Here both gradients are restated as ordinary
NHWC/HWIO convolutions, which have no such cliff.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from anf_jax.kernels.direct import FEW_FILTERS, Margins, direct_conv2d, direct_kernel_gradient
from anf_jax.kernels.pieces import unfused
from anf_jax.kernels.winograd import TAPS, best_tile, winograd_conv2d, winograd_kernel_gradient


def convolve(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """Cross-correlate (N, H, W, C) with a square HWIO kernel, zero-padded as in PyTorch."""
    if kernel.shape[0] == 1 and padding == 0:
        x, stride = x[:, ::stride, ::stride], 1
    return spatial_conv2d(x, kernel, stride, padding)


def _winograd_tile(x: Array, kernel: Array, stride: int, margins: Margins) -> int | None:
    same_size = kernel.shape[:2] == (TAPS, TAPS) and stride == 1 and margins == [(1, 1), (1, 1)]
    return best_tile(x.shape, kernel.shape[3]) if same_size else None


def _fastest_conv(x: Array, kernel: Array, stride: int, margins: Margins) -> Array:
    if kernel.shape[:2] == (1, 1) and stride == 1 and margins == [(0, 0), (0, 0)]:
        weights = kernel[0, 0].astype(x.dtype)
        return jnp.dot(x, weights, preferred_element_type=jnp.float32).astype(x.dtype)
    # XLA has no faster convolution for bfloat16 on a CPU, and Winograd needs the precision.
    exact = x.astype(jnp.float32)
    if tile := _winograd_tile(x, kernel, stride, margins):
        return winograd_conv2d(exact, kernel, tile).astype(x.dtype)
    return direct_conv2d(exact, kernel, stride, margins).astype(x.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def spatial_conv2d(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    margins = [(padding, padding)] * 2
    return unfused(partial(_fastest_conv, stride=stride, margins=margins), x, kernel)


def _forward(
    x: Array, kernel: Array, stride: int, padding: int
) -> tuple[Array, tuple[Array, Array]]:
    return spatial_conv2d(x, kernel, stride, padding), (x, kernel)


def _backward(
    stride: int, padding: int, saved: tuple[Array, Array], grad: Array
) -> tuple[Array, Array]:
    x, kernel = saved

    def of_kernel(grad: Array, x: Array) -> Array:
        grad, x = grad.astype(jnp.float32), x.astype(jnp.float32)
        if tile := _winograd_tile(x, kernel, stride, [(padding, padding)] * 2):
            return winograd_kernel_gradient(grad, x, tile)
        return direct_kernel_gradient(grad, x, len(kernel), stride, padding)

    of_input = partial(_input_gradient, extent=x.shape[1:3], stride=stride, padding=padding)
    # As an operation of its own, this is lifted out of an attack's loop.
    flipped = unfused(lambda kernel: kernel[::-1, ::-1].swapaxes(2, 3), kernel)
    return unfused(of_input, grad, flipped), unfused(of_kernel, grad, x)


spatial_conv2d.defvjp(_forward, _backward)


def _input_gradient(
    grad: Array, flipped: Array, extent: tuple[int, ...], stride: int, padding: int
) -> Array:
    """Each of the stride x stride pixel phases meets only its own taps, so no zero is multiplied.

    With few channels, a row's phases are instead the channels of one convolution.
    """
    size, _, _, channels = flipped.shape
    rows, columns = (-(-length // stride) for length in extent)

    def taps_of(phase: int, axis: int, cells: int) -> tuple[slice, tuple[int, int]]:
        ahead, first = divmod(phase + padding, stride)
        margins = len(range(first, size, stride)) - 1 - ahead, cells + ahead - grad.shape[axis]
        return slice((size - 1 - first) % stride, None, stride), margins

    def convolve(taps: Array, margins: Margins) -> Array:
        if not taps.size:  # A stride beyond the kernel leaves some pixels unseen.
            return jnp.zeros((len(grad), rows, columns, taps.shape[3]), grad.dtype)
        return _fastest_conv(grad, taps, 1, margins)

    def pixel_row(phase: int) -> Array:
        own, above = taps_of(phase, 1, rows)
        phases = [taps_of(column, 2, columns) for column in range(stride)]
        if channels > FEW_FILTERS:
            return jnp.concatenate(
                [convolve(flipped[own, taps], [above, beside]) for taps, beside in phases], 3
            )
        left, right = (max(beside[side] for _, beside in phases) for side in (0, 1))
        aligned = [
            jnp.pad(
                flipped[own, taps], ((0, 0), (left - beside[0], right - beside[1]), (0, 0), (0, 0))
            )
            for taps, beside in phases
        ]
        return convolve(jnp.concatenate(aligned, 3), [above, (left, right)])

    pixels = jnp.stack([pixel_row(phase) for phase in range(stride)], 2)
    return pixels.reshape(-1, rows * stride, columns * stride, channels)[
        :, : extent[0], : extent[1]
    ]
