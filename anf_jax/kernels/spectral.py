"""Large-kernel convolution as three matrix products: a DFT along the height, a sum along the width.

For the ANF layer this is under a third of the direct arithmetic. Its gradients are matrix products
too, so autodiff derives a fast backward pass.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from anf_jax.kernels.pieces import unfused


def spectral_is_cheaper(height: int, kernel_shape: tuple[int, ...], stride: int, pad: int) -> bool:
    """Whether the transform pays: a large kernel on few channels, as in a first layer."""
    size, _, channels, _ = kernel_shape
    rows = (height + 2 * pad - size) // stride + 1
    frequencies = _period(height, size, pad) // 2 + 1
    spectral = frequencies * (4 * size * channels + 2 * rows)
    # The direct input gradient is very slow for so few channels, which tips a near tie.
    return size >= 7 and channels <= 4 and spectral < 2 * rows * size * size * channels


def _period(height: int, size: int, padding: int) -> int:
    # The transform is circular, so one margin of zeros pads both sides.
    return max(height + padding, size)


def spectral_filter(
    kernel: Array, height: int, stride: int, padding: int
) -> Callable[[Array], Array]:
    """`conv2d` with this kernel, to about 1e-6, for images of this height.

    Its result is (H, N, W, F): the order in which the last product leaves it.
    """
    size, _, channels, filters = kernel.shape
    forward, kernel_forward, inverse = _transforms(height, size, stride, padding)
    frequencies = len(forward)
    response = jnp.einsum("fqi,ijco->fqjco", kernel_forward, kernel)
    response = response.reshape(frequencies, -1, filters)

    def convolve(x: Array) -> Array:
        x = jnp.pad(x, ((0, 0), (0, 0), (padding, padding), (0, 0)))
        columns = (x.shape[2] - size) // stride + 1
        lines = jnp.einsum("fpqh,nhk->fpnqk", forward, x.reshape(len(x), height, -1))
        lines = lines.reshape(-1, *lines.shape[3:])
        starts = range(0, columns * stride * channels, stride * channels)
        strips = _strips(lines, starts, size * channels, lines.shape[-1])
        product = strips.reshape(frequencies, -1, 2 * size * channels) @ response
        return _to_pixels(inverse, product.reshape(2 * frequencies, len(x), columns, filters))

    return convolve


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _strips(lines: Array, starts: range, width: int, length: int) -> Array:
    return jnp.stack([lines[..., start : start + width] for start in starts], 1)


def _strips_backward(starts: range, width: int, length: int, _: None, grad: Array) -> tuple[Array]:
    # Autodiff would pad each strip by itself, in a loop that XLA does not vectorise.
    last = starts[-1]
    padded = jnp.pad(grad, [(0, 0)] * 3 + [(last, length - width)])

    def overlapped(padded: Array) -> Array:
        shifted = (padded[:, n, :, last - at : last - at + length] for n, at in enumerate(starts))
        return reduce(jnp.add, shifted)

    return (unfused(overlapped, padded),)


_strips.defvjp(lambda *arguments: (_strips(*arguments), None), _strips_backward)


@jax.custom_vjp
def _to_pixels(inverse: Array, spectrum: Array) -> Array:
    return jnp.tensordot(inverse, spectrum, 1)


def _to_pixels_backward(inverse: Array, grad: Array) -> tuple[None, Array]:
    # Autodiff would transpose the large operand instead of the small one.
    return None, unfused(partial(jnp.tensordot, axes=1), inverse.T, grad)


_to_pixels.defvjp(
    lambda inverse, spectrum: (_to_pixels(inverse, spectrum), inverse), _to_pixels_backward
)


def _transforms(height: int, size: int, stride: int, padding: int) -> tuple[np.ndarray, ...]:
    """Real matrices for the image's DFT, the kernel's conjugate DFT, and the inverse.

    The image's has a 2 x 2 block per frequency, which makes complex multiplication a real product.
    """
    period = _period(height, size, padding)
    frequency = np.arange(period // 2 + 1)

    def waves(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        angle = 2 * np.pi * np.outer(frequency, positions) / period
        return np.cos(angle), np.sin(angle)

    cos, sin = waves(np.arange(height) + padding)
    forward = np.stack([np.stack([cos, sin], 1), np.stack([-sin, cos], 1)], 1)
    kernel_forward = np.stack(waves(np.arange(size)), 1)
    cos, sin = waves(np.arange(0, height + 2 * padding - size + 1, stride))
    copies = np.where((frequency == 0) | (2 * frequency == period), 1, 2)[:, None, None]
    inverse = (np.stack([cos, -sin], 1) * copies / period).reshape(2 * len(frequency), -1).T
    return tuple(matrix.astype(np.float32) for matrix in (forward, kernel_forward, inverse))
