"""Wide ResNets (Zagoruyko and Komodakis, 2016), in the form that the ANF paper's code has.

Blocks are pre-activation, their convolutions have biases, and the stride is on the second.
"""

from functools import partial
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from anf_jax.layers.first_layer import Activation
from anf_jax.layers.normalization import BatchNorm
from anf_jax.models.body import Body, Conv, Renaming


class WideBlock(nn.Module):
    filters: int
    stride: int
    kernel_init: nn.initializers.Initializer

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        conv = partial(Conv, self.filters, kernel_init=self.kernel_init, use_bias=True)
        y = nn.relu(BatchNorm(x.shape[-1], name="bn1")(x, train))
        y = nn.relu(conv(3, 1, name="conv1")(y, train))
        y = conv(3, self.stride, norm=False, name="conv2")(y, train)
        if x.shape[-1] != self.filters or self.stride > 1:
            x = conv(1, self.stride, norm=False, name="shortcut")(x, train)
        return x + y


class WideResNet(Body):
    first_activation: ClassVar[Activation] = "none"
    first_bias: ClassVar[bool] = True
    torch_names: ClassVar[Renaming] = ((r"conv1\.bn\.", "bn2."), (r"shortcut\.", "downsample.0."))

    @nn.compact
    def __call__(self, x: Array, train: bool, keys: Array | None) -> Array:
        for stage, index, stride in self.positions():
            name = f"layer{stage + 1}_{index}"
            x = self.tap(
                WideBlock(self.width << stage, stride, self.kernel_init, name=name)(x, train)
            )
        x = nn.relu(BatchNorm(x.shape[-1], name="bn1")(x, train))
        return x.mean((1, 2), dtype=jnp.float32)
