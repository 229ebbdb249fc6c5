"""Max-pooling with PyTorch's conventions."""

import flax.linen as nn
from jax import Array


def max_pool(x: Array, size: int, stride: int = 1, padding: int = 0) -> Array:
    return nn.max_pool(x, (size, size), (stride, stride), [(padding, padding)] * 2)
