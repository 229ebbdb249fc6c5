"""What every backbone is: stages of blocks between any first layer and the head."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import ClassVar, Literal

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from anf_jax.layers.convolution import conv2d
from anf_jax.layers.first_layer import Activation
from anf_jax.layers.normalization import BatchNorm

Renaming = tuple[tuple[str, str], ...]


class Body(nn.Module):
    """Maps the first layer's output to the penultimate vector z, in float32.

    `blocks` and `strides` have an entry a stage; `width` is the first stage's channels. In
    training a body also gets a random key for each image.
    """

    blocks: tuple[int, ...]
    strides: tuple[int, ...]
    width: int
    fan: Literal["fan_in", "fan_out"] = "fan_out"

    # What the family puts after its first convolution, and how PyTorch names its tensors.
    first_activation: ClassVar[Activation] = "relu"
    first_bias: ClassVar[bool] = False
    torch_names: ClassVar[Renaming] = ()

    @property
    def kernel_init(self) -> nn.initializers.Initializer:
        return nn.initializers.variance_scaling(2.0, self.fan, "normal")

    def positions(self) -> Iterator[tuple[int, int, int]]:
        """Each block's stage, index and stride. A stage's first block takes its stride."""
        for stage, (count, stride) in enumerate(zip(self.blocks, self.strides, strict=True)):
            yield from ((stage, index, 1 if index else stride) for index in range(count))

    def tap(self, x: Array) -> Array:
        """Offer a block's output to mPSNR and the analyses."""
        self.sow("taps", "blocks", x)
        return x


class Conv(nn.Module):
    """A convolution padded by half its kernel, then BatchNorm unless `norm` is off."""

    filters: int
    size: int
    stride: int
    kernel_init: nn.initializers.Initializer
    use_bias: bool = False
    norm: bool = True
    depthwise: bool = False

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        shape = (self.size, self.size, 1 if self.depthwise else x.shape[-1], self.filters)
        kernel = self.param("kernel", self.kernel_init, shape, jnp.float32)
        zeros = nn.initializers.zeros, (self.filters,), jnp.float32
        bias = self.param("bias", *zeros) if self.use_bias else 0.0
        convolution = partial(conv2d, x, stride=self.stride, padding=self.size // 2)
        if self.norm:
            norm = BatchNorm(self.filters, name="bn")
            return norm.normalize_convolution(convolution, kernel, train, bias)
        return (convolution(kernel) + bias).astype(x.dtype)


class Borrowed(Body):
    """Any Linen module that gives features, called as `module(x, train)` or `module(x)`."""

    module: nn.Module | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool, keys: Array | None) -> Array:
        assert self.module is not None
        takes_train = len(inspect.signature(self.module.__call__).parameters) > 1
        x = self.module(x, train) if takes_train else self.module(x)
        return x.mean(tuple(range(1, x.ndim - 1)), dtype=jnp.float32)
