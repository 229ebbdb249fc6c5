"""ResNets of basic or bottleneck blocks (He et al., 2016), with torchvision's parameter layout."""

from functools import partial
from typing import ClassVar, Literal

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from anf_jax.models.body import Body, Conv, Renaming

Shortcut = Literal["projection", "zero-pad"]
EXPANSION = 4


class Block(nn.Module):
    filters: int
    stride: int
    bottleneck: bool
    shortcut: Shortcut
    kernel_init: nn.initializers.Initializer

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        conv = partial(Conv, kernel_init=self.kernel_init)
        path = [(self.filters, 3, self.stride), (self.filters, 3, 1)]
        if self.bottleneck:
            path = [(self.filters, 1, 1), path[0], (EXPANSION * self.filters, 1, 1)]
        y = x
        for number, layer in enumerate(path, 1):
            y = conv(*layer, name=f"conv{number}")(nn.relu(y) if number > 1 else y, train)

        extra = y.shape[-1] - x.shape[-1]
        if self.shortcut == "zero-pad" and extra >= 0:
            x = x[:, :: self.stride, :: self.stride]
            x = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (extra // 2, extra - extra // 2)))
        elif extra or self.stride > 1:
            # Padding cannot narrow ANF's 256 channels, so that one shortcut is always projected.
            x = conv(y.shape[-1], 1, self.stride, name="shortcut")(x, train)
        return nn.relu(x + y)


class ResNet(Body):
    """Stages that double in width, then a global mean."""

    bottleneck: bool = False
    shortcut: Shortcut = "projection"

    torch_names: ClassVar[Renaming] = (
        (r"shortcut\.bn\.", "downsample.1."),
        (r"shortcut\.", "downsample.0."),
    )

    @nn.compact
    def __call__(self, x: Array, train: bool, keys: Array | None) -> Array:
        for stage, index, stride in self.positions():
            settings = self.width << stage, stride, self.bottleneck, self.shortcut, self.kernel_init
            x = self.tap(Block(*settings, name=f"layer{stage + 1}_{index}")(x, train))
        return x.mean((1, 2), dtype=jnp.float32)
