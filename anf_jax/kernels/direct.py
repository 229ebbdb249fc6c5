"""XLA's own convolution and its kernel gradient, in the shapes at which a CPU runs them fastest."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from anf_jax.kernels.pieces import map_pieces, sum_pieces
from anf_jax.runtime.host import largest_divisor

Pair = tuple[int, int]
Margins = Sequence[Pair]
FEW_FILTERS = 16  # With no more than these, XLA falls back on a kernel of half the speed.
PIXELS_IN_A_PIECE = 1300


def lax_conv(
    x: Array, kernel: Array, strides: Pair, margins: Margins, dilation: Pair = (1, 1)
) -> Array:
    order = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, strides, margins, None, dilation, order)


def direct_conv2d(x: Array, kernel: Array, stride: int, margins: Margins) -> Array:
    """With few filters, neighbouring output pixels are computed as the channels of one."""
    _, taps, channels, filters = kernel.shape
    if x.shape[1] * x.shape[2] < len(kernel) * taps:
        # XLA would slide so small an input over the kernel instead, a hundred times slower.
        padded = lax.pad(x, jnp.float32(0), [(0, 0, 0), *((*m, 0) for m in margins), (0, 0, 0)])
        return lax_conv(lax.optimization_barrier(padded), kernel, (stride, stride), [(0, 0)] * 2)
    group = FEW_FILTERS // filters + 1
    plain = partial(lax_conv, kernel=kernel, strides=(stride, stride), margins=margins)
    if stride > 1 or group == 1:
        return plain(x)
    if channels > 4 * FEW_FILTERS:
        return map_pieces(plain, _piece(x), x)
    group = 1 << (group - 1).bit_length()
    left, right = margins[1]
    width = x.shape[2] + left + right - taps + 1
    shifts = [((0, 0), (pixel, group - 1 - pixel), (0, 0), (0, 0)) for pixel in range(group)]
    grouped = jnp.concatenate([jnp.pad(kernel, shift) for shift in shifts], axis=3)
    outputs = lax_conv(x, grouped, (1, group), [margins[0], (left, right + -width % group)])
    return outputs.reshape(*outputs.shape[:2], -1, filters)[:, :, :width]


def direct_kernel_gradient(grad: Array, x: Array, size: int, stride: int, padding: int) -> Array:
    """Summed over a few images at a time, so that the transposes it needs stay in cache."""
    same_size = grad.shape[1:3] == x.shape[1:3] and stride == 1
    if same_size and size == 1 and x.shape[3] < grad.shape[3]:
        return direct_kernel_gradient(x, grad, size, stride, padding).swapaxes(2, 3)
    if same_size and (size == 1 or x.shape[-1] >= 8 * grad.shape[-1]):
        return sum_pieces(partial(_by_product, size, padding), _piece(x), grad, x)
    images = largest_divisor(len(x), 8 if x.shape[1] > 16 else 16)
    return sum_pieces(partial(_by_convolution, size, stride, padding), images, grad, x)


def _piece(x: Array) -> int:
    return largest_divisor(len(x), PIXELS_IN_A_PIECE / (x.shape[1] * x.shape[2]))


def _by_convolution(size: int, stride: int, padding: int, grad: Array, x: Array) -> Array:
    """Slide the output gradient over the input, with batch and channels changing places."""
    filters = grad.shape[3]
    group = 2 if filters <= FEW_FILTERS and grad.shape[2] % 2 == 0 else 1
    grad = grad.reshape(*grad.shape[:2], -1, group * filters)
    # Without the barriers XLA folds the transposes back into the convolution it is slow at.
    inputs, window = lax.optimization_barrier((x.transpose(3, 1, 2, 0), grad.transpose(1, 2, 0, 3)))
    # Only as much padding as the taps reach: a stride often leaves the last of it unseen.
    reach = (grad.shape[1] - 1) * stride + size, (grad.shape[2] * group - 1) * stride + size
    margins = [
        (padding, far - padding - side) for far, side in zip(reach, x.shape[1:3], strict=True)
    ]
    taps = lax_conv(inputs, window, (1, 1), margins, (stride, group * stride))
    shares = jnp.split(lax.optimization_barrier(taps), group, axis=3)
    total = sum(share[:, :size, n * stride : n * stride + size] for n, share in enumerate(shares))
    return jnp.transpose(total, (1, 2, 0, 3))


def _by_product(size: int, padding: int, grad: Array, x: Array) -> Array:
    """Shift the narrow gradient once per tap, and leave the wide input where it lies."""
    _, height, width, channels = x.shape
    planes = lax.optimization_barrier(grad.transpose(3, 0, 1, 2))
    planes = jnp.pad(planes, ((0, 0), (0, 0), (padding, padding), (padding, padding)))
    starts = range(size - 1, -1, -1)
    shifted = jnp.concatenate(
        [planes[..., i : i + height, j : j + width] for i in starts for j in starts]
    )
    rows = lax.optimization_barrier(shifted.reshape(len(shifted), -1))
    return (rows @ x.reshape(-1, channels)).reshape(size, size, -1, channels).swapaxes(2, 3)
