"""3 x 3 convolution in output tiles of up to 4 x 4, with as few as a quarter of the products.

This is F(m x m, 3 x 3) of Lavin and Gray (2016): interpolate at a few points, multiply there, and
transform back. It pays on wide layers, where the transforms are cheap beside the products.
"""

from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anf_jax.kernels.pieces import map_pieces, sum_pieces
from anf_jax.runtime.host import largest_divisor

TAPS = 3
# With infinity, up to six points. Mixing large and small ones keeps the error near 1e-6.
POINTS = np.array([0, 1, -1, 0.5, -2])
# Measured, in multiplications: transforming one value, and reading one weight from memory.
TRANSFORM_COST, WEIGHT_COST = 52, 32
TILES_IN_A_PIECE = 256


def best_tile(shape: tuple[int, ...], filters: int) -> int | None:
    """The cheapest tile for an (N, H, W, C) input, if any clearly beats the direct sum."""
    batch, height, width, channels = shape

    def cost(tile: int) -> float:
        tiles = batch * -(-height // tile) * -(-width // tile)
        transforms = tiles * TRANSFORM_COST * (1 / channels + 1 / filters)
        return (tile + TAPS - 1) ** 2 * (tiles + transforms + WEIGHT_COST)

    tile = min((2, 3, 4), key=cost)
    return tile if cost(tile) < 0.85 * TAPS**2 * (batch * height * width + WEIGHT_COST) else None


def winograd_conv2d(x: Array, kernel: Array, tile: int) -> Array:
    """Stride 1 and padding 1."""
    _, height, width, channels = x.shape
    _, to_points, to_outputs = _transforms(tile)
    weights = jnp.tensordot(to_points, kernel.reshape(TAPS**2, channels, -1), 1)
    rows, columns = -(-height // tile), -(-width // tile)

    def convolve(x: Array) -> Array:
        outputs = jnp.tensordot(to_outputs, _at_points(x, tile) @ weights, 1)
        outputs = outputs.reshape(tile, tile, len(x), rows, columns, -1).transpose(2, 3, 0, 4, 1, 5)
        return outputs.reshape(len(x), rows * tile, columns * tile, -1)[:, :height, :width]

    return map_pieces(convolve, _piece(x, tile), x)


def winograd_kernel_gradient(grad: Array, x: Array, tile: int) -> Array:
    _, to_points, to_outputs = _transforms(tile)

    def at_points(grad: Array, x: Array) -> Array:
        products = jnp.tensordot(to_outputs.T, _tiles(grad, tile, margin=0), 1)
        return jnp.einsum("ptc,ptf->pcf", _at_points(x, tile), products)

    taps = jnp.tensordot(to_points.T, sum_pieces(at_points, _piece(x, tile), grad, x), 1)
    return taps.reshape(TAPS, TAPS, *taps.shape[1:])


def _piece(x: Array, tile: int) -> int:
    # Each piece reads all the weights again, so wide layers take more tiles at once.
    tiles = max(TILES_IN_A_PIECE, 2 * x.shape[3])
    return largest_divisor(len(x), tiles * tile**2 / (x.shape[1] * x.shape[2]))


def _at_points(x: Array, tile: int) -> Array:
    return jnp.tensordot(_transforms(tile)[0], _tiles(x, tile, margin=1), 1)


def _tiles(x: Array, tile: int, margin: int) -> Array:
    """(pixels of a tile with its margin, tiles, channels)."""
    batch, height, width, channels = x.shape
    span = tile + 2 * margin
    borders = [(margin, margin + -length % tile) for length in (height, width)]
    padded = jnp.pad(x, ((0, 0), *borders, (0, 0)))
    size = (batch, padded.shape[1] - span + 1, padded.shape[2] - span + 1, channels)

    def pixel_of_every_tile(position: Array) -> Array:
        corner = (0, position // span, position % span, 0)
        return lax.dynamic_slice(padded, corner, size)[:, ::tile, ::tile]

    return lax.map(pixel_of_every_tile, jnp.arange(span**2)).reshape(span**2, -1, channels)


@cache
def _transforms(tile: int) -> tuple[np.ndarray, ...]:
    """Matrices from the input to the points, from the kernel to them, and back to the output."""
    span = tile + TAPS - 1

    def evaluation(terms: int) -> np.ndarray:
        finite = np.vander(POINTS[: span - 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    matrices = np.linalg.inv(evaluation(span)).T, evaluation(TAPS), evaluation(tile).T
    return tuple(np.kron(matrix, matrix).astype(np.float32) for matrix in matrices)
