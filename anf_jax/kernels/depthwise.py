"""Depthwise convolution as shifted multiply-adds. XLA's own is thirty times slower on a CPU."""

from functools import partial, reduce
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anf_jax.kernels.direct import Margins
from anf_jax.kernels.pieces import sum_pieces, unfused
from anf_jax.runtime.host import largest_divisor

Saved = tuple[Array, Array]
VALUES_IN_A_PIECE = 2**16
COLUMNS_IN_A_STRIP = 16


def depthwise_conv2d(x: Array, kernel: Array, stride: int, margins: Margins) -> Array:
    """Filter each channel with its own taps of a (K, K, 1, C) kernel."""
    # On a tiny map the outer taps only ever meet padding.
    idle = max(min(len(kernel) // 2 - max(x.shape[1:3]) + 1, *map(min, margins)), 0)
    idle *= max(map(max, margins)) <= len(kernel) // 2
    kernel = kernel[idle : len(kernel) - idle, idle : len(kernel) - idle]
    margins = tuple((low - idle, high - idle) for low, high in margins)
    return _shifted(x.astype(jnp.float32), kernel, stride, margins).astype(x.dtype)


def _padded(x: Array, margins: list[tuple[int, int, int]]) -> Array:
    # Padding once, behind a barrier, keeps bounds checks out of the vectorised loop.
    return lax.optimization_barrier(lax.pad(x, jnp.float32(0), [(0, 0, 0), *margins, (0, 0, 0)]))


def _correlate(padded: Array, kernel: Array, stride: int) -> Array:
    size = len(kernel)
    height, width = (length - size + 1 for length in padded.shape[1:3])
    terms = (
        lax.slice(
            padded,
            (0, i, j, 0),
            (len(padded), i + height, j + width, padded.shape[3]),
            (1, stride, stride, 1),
        )
        * kernel[i, j][None, None]
        for i, j in product(range(size), repeat=2)
    )
    return reduce(jnp.add, terms)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _shifted(x: Array, kernel: Array, stride: int, margins: Margins) -> Array:
    return _forward(x, kernel, stride, margins)[0]


def _forward(x: Array, kernel: Array, stride: int, margins: Margins) -> tuple[Array, Saved]:
    padded = _padded(x, [(*pair, 0) for pair in margins])
    return unfused(partial(_correlate, stride=stride), padded, kernel), (padded, kernel)


def _backward(stride: int, padding: Margins, saved: Saved, grad: Array) -> tuple[Array, Array]:
    padded, kernel = saved
    size = len(kernel)
    spans = [(outputs - 1) * stride + 1 for outputs in grad.shape[1:3]]
    margins = [
        (size - 1 - low, length - high - span, stride - 1)
        for length, span, (low, high) in zip(padded.shape[1:3], spans, padding, strict=True)
    ]
    images = largest_divisor(len(grad), VALUES_IN_A_PIECE * len(grad) / grad.size)
    of_kernel = partial(sum_pieces, partial(_kernel_gradient, size, stride), images)

    def of_input(grad: Array, kernel: Array) -> Array:
        return _correlate(_padded(grad, margins), kernel[::-1, ::-1], 1)

    return unfused(of_input, grad, kernel), unfused(of_kernel, padded, grad)


def _kernel_gradient(size: int, stride: int, padded: Array, grad: Array) -> Array:
    """XLA's reductions are slow, so a strip of columns is first summed by plain additions."""
    images, rows, columns, channels = grad.shape
    strip = largest_divisor(columns, COLUMNS_IN_A_STRIP)
    extent = (images, (rows - 1) * stride + 1, (strip - 1) * stride + size, channels)

    def products(window: Array, grad: Array) -> Array:
        terms = (
            window[:, :, n * stride : n * stride + size] * grad[:, :, n : n + 1]
            for n in range(strip)
        )
        return reduce(jnp.add, terms)

    def row_of_taps(place: tuple[Array, Array]) -> Array:
        row, first = place
        window = lax.dynamic_slice(padded, (0, row, first * stride, 0), extent)[:, ::stride]
        return unfused(products, window, lax.dynamic_slice_in_dim(grad, first, strip, 2)).sum(
            (0, 1)
        )

    sums = lax.map(row_of_taps, tuple(np.mgrid[:size, :columns:strip].reshape(2, -1)))
    return sums.reshape(size, -1, size, 1, channels).sum(1)


_shifted.defvjp(_forward, _backward)
