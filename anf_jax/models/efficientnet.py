"""EfficientNet (Tan and Le, 2019), with timm's parameter layout."""

import math
from functools import partial
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from anf_jax.layers.first_layer import Activation
from anf_jax.models.body import Body, Conv, Renaming

# B0's stages: expansion, kernel size, channels; then their blocks and ImageNet strides.
STAGES = ((1, 3, 16), (6, 3, 24), (6, 5, 40), (6, 3, 80), (6, 5, 112), (6, 5, 192), (6, 3, 320))
BLOCKS, STRIDES = (1, 2, 2, 3, 3, 4, 1), (1, 2, 2, 2, 1, 2, 1)
FEATURES = 1280
DEEPEST_DROP = 0.2  # Stochastic depth rises linearly towards this.
# Computed again for the gradient, which is cheaper than storing three tensors for it.
swish = jax.checkpoint(nn.swish)


def _dropped(x: Array, rate: float, keys: Array, stream: int, shape: tuple[int, ...]) -> Array:
    """Zero each image's part of `shape` with this probability, and scale the rest up."""

    def draw(key: Array) -> Array:
        return jax.random.bernoulli(jax.random.fold_in(key, stream), 1 - rate, shape)

    return x * (jax.vmap(draw)(keys) / (1 - rate)).astype(x.dtype)


class InvertedBlock(nn.Module):
    """Expand, filter each channel, squeeze and excite, project. The caller adds the shortcut."""

    filters: int
    expansion: int
    size: int
    stride: int
    kernel_init: nn.initializers.Initializer

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        conv = partial(Conv, kernel_init=self.kernel_init)
        names = (f"conv{number}" for number in (1, 2, 3))
        wide, squeezed = self.expansion * x.shape[-1], max(x.shape[-1] // 4, 1)
        if self.expansion > 1:
            x = swish(conv(wide, 1, 1, name=next(names))(x, train))
        # PyTorch counts one output channel a group, so its fan-out is our fan-in.
        taps_init = nn.initializers.variance_scaling(2.0, "fan_in", "normal")
        depthwise = Conv(wide, self.size, self.stride, taps_init, depthwise=True, name=next(names))
        x = swish(depthwise(x, train))

        dense = partial(conv, size=1, stride=1, use_bias=True, norm=False)
        gate = x.mean((1, 2), jnp.float32, keepdims=True)
        gate = swish(dense(squeezed, name="se_reduce")(gate, train))
        gate = nn.sigmoid(dense(wide, name="se_expand")(gate, train))
        return conv(self.filters, 1, 1, name=next(names))(x * gate.astype(x.dtype), train)


class EfficientNet(Body):
    """`width` is 16 in every published size; `scale` widens them."""

    scale: float = 1.0
    dropout: float = 0.2

    first_activation: ClassVar[Activation] = "swish"
    torch_names: ClassVar[Renaming] = (
        (r"^blocks(\d+)_", r"blocks.\1."),
        (r"^fc\.", "classifier."),
        (r"se_(reduce|expand)", r"se.conv_\1"),
        (r"^conv1\.kernel", "conv_stem.kernel"),
        (r"^conv2\.kernel", "conv_head.kernel"),
        (r"^(blocks\.0\.\d+)\.conv1\.kernel", r"\1.conv_dw.kernel"),
        (r"^(blocks\.0\.\d+)\.conv2\.kernel", r"\1.conv_pw.kernel"),
        (r"conv1\.kernel", "conv_pw.kernel"),
        (r"conv2\.kernel", "conv_dw.kernel"),
        (r"conv3\.kernel", "conv_pwl.kernel"),
    )

    @classmethod
    def scaled(cls, scale: float, depth: float, dropout: float) -> "EfficientNet":
        blocks = tuple(math.ceil(depth * count) for count in BLOCKS)
        return cls(blocks, STRIDES, STAGES[0][2], scale=scale, dropout=dropout)

    @nn.nowrap
    def _channels(self, of_b0: int) -> int:
        """The nearest multiple of 8, unless that loses over a tenth."""
        exact = of_b0 * self.scale * self.width / STAGES[0][2]
        rounded = max(int(exact + 4) // 8 * 8, 8)
        return rounded + 8 * (rounded < 0.9 * exact)

    @nn.compact
    def __call__(self, x: Array, train: bool, keys: Array | None) -> Array:
        total = sum(self.blocks)
        for number, (stage, index, stride) in enumerate(self.positions()):
            expansion, size, channels = STAGES[stage]
            settings = self._channels(channels), expansion, size, stride, self.kernel_init
            y = InvertedBlock(*settings, name=f"blocks{stage}_{index}")(x, train)
            if stride == 1 and y.shape == x.shape:
                if keys is not None:
                    y = _dropped(y, DEEPEST_DROP * number / total, keys, number, (1, 1, 1))
                y += x
            x = self.tap(y)
        x = swish(Conv(self._channels(FEATURES), 1, 1, self.kernel_init, name="conv2")(x, train))
        x = x.mean((1, 2), dtype=jnp.float32)
        return x if keys is None else _dropped(x, self.dropout, keys, total, x.shape[1:])
