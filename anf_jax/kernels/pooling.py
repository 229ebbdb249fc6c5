"""Max-pooling as two one-dimensional pools, each remembering which tap won.

XLA's own gradient, select-and-scatter, is about ten times slower on a CPU than shifted selects.
"""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from anf_jax.kernels.direct import Pair
from anf_jax.kernels.pieces import unfused
from anf_jax.runtime.platform import platform

LARGEST_POOL = 127  # The winning tap is kept as an int8.


def pool(x: Array, geometry: dict[int, tuple[int, int, Pair]]) -> Array:
    """Along each axis in turn, by its size, stride and padding. A tie goes to the first winner."""
    for axis, (size, stride, padding) in geometry.items():
        x = _pool_axis(x, axis, x.shape[axis], size, stride, padding)
    return x


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3, 4, 5))
def _pool_axis(x: Array, axis: int, length: int, size: int, stride: int, padding: Pair) -> Array:
    # Left to itself, XLA fuses this with the layers around it and computes them many times over.
    return unfused(lambda x: _compute_peaks(x, axis, size, stride, padding), x)


def _compute_peaks(x: Array, axis: int, size: int, stride: int, padding: Pair) -> Array:
    if not platform().is_cpu:  # Slices fuse with the search for the winning tap.
        return reduce(jnp.maximum, _slice_taps(x, axis, size, stride, padding))
    window, strides, margins = [1] * x.ndim, [1] * x.ndim, [(0, 0)] * x.ndim
    window[axis], strides[axis], margins[axis] = size, stride, padding
    return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, margins)


def _slice_taps(x: Array, axis: int, size: int, stride: int, padding: Pair) -> list[Array]:
    """Return, for each position in the window, the value that every window has there."""
    padded = _pad_axis(x, -jnp.inf, axis, (*padding, 0))
    span = padded.shape[axis] - size + 1
    return [lax.slice_in_dim(padded, tap, tap + span, stride, axis) for tap in range(size)]


def _forward(
    x: Array, axis: int, length: int, size: int, stride: int, padding: Pair
) -> tuple[Array, Array]:
    if is_cpu := platform().is_cpu:
        peak = _pool_axis(x, axis, length, size, stride, padding)
    else:
        peak = _compute_peaks(x, axis, size, stride, padding)
    taps = _slice_taps(x, axis, size, stride, padding)
    winner = jnp.full(peak.shape, size - 1, jnp.int8)
    for tap in reversed(range(size - 1)):
        winner = jnp.where(taps[tap] == peak, jnp.int8(tap), winner)
    # On a GPU one kernel writes both.
    return (peak, winner) if is_cpu else lax.optimization_barrier((peak, winner))


def _backward(
    axis: int, length: int, size: int, stride: int, padding: Pair, winner: Array, grad: Array
) -> tuple[Array]:
    span = (grad.shape[axis] - 1) * stride + 1
    margins = (size - 1 - padding[0], length + padding[0] - span, stride - 1)
    grad, winner = _pad_axis(grad, 0, axis, margins), _pad_axis(winner, 0, axis, margins)
    if is_cpu := platform().is_cpu:
        # Padding once, behind a barrier, keeps bounds checks out of the vectorised loop.
        grad, winner = lax.optimization_barrier((grad, winner))

    def received(grad: Array, winner: Array) -> Array:
        def as_tap(tap: int) -> Array:
            start = size - 1 - tap
            shifted = partial(lax.slice_in_dim, start_index=start, limit_index=start + length)
            return jnp.where(shifted(winner, axis=axis) == tap, shifted(grad, axis=axis), 0)

        return reduce(jnp.add, map(as_tap, range(size)))

    # On a CPU the rows' gradient may fuse with the padding above.
    return (received(grad, winner) if is_cpu and axis != 2 else unfused(received, grad, winner),)


_pool_axis.defvjp(_forward, _backward)


def _pad_axis(x: Array, value: float, axis: int, margins: tuple[int, int, int]) -> Array:
    widths = [margins if index == axis else (0, 0, 0) for index in range(x.ndim)]
    return lax.pad(x, jnp.asarray(value, x.dtype), widths)
