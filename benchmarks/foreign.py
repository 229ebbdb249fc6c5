"""Networks as users write them. Each is stated once, and built in Linen, Equinox and PyTorch."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np


def residual(ops: Any, x: Any) -> Any:
    """Three blocks of 32, 64 and 128 filters."""
    x = ops.relu(ops.norm(ops.conv(x, 32)))
    for filters, stride in ((32, 1), (64, 2), (128, 2)):
        y = ops.norm(ops.conv(ops.relu(ops.norm(ops.conv(x, filters, 3, stride))), filters))
        x = ops.relu(y + (ops.norm(ops.conv(x, filters, 1, stride)) if stride > 1 else x))
    return ops.dense(ops.mean(x), 10)


def depthwise(ops: Any, x: Any) -> Any:
    """MobileNetV2's blocks."""
    x, channels = ops.relu(ops.norm(ops.conv(x, 16))), 16
    for filters, stride in ((24, 1), (32, 2), (32, 1), (64, 2), (64, 1), (96, 2)):
        y = ops.relu(ops.norm(ops.conv(x, 4 * channels, 1)))
        y = ops.relu(ops.norm(ops.conv(y, 4 * channels, 3, stride, groups=4 * channels)))
        y = ops.norm(ops.conv(y, filters, 1))
        x, channels = y + x if filters == channels else y, filters
    return ops.dense(ops.mean(x), 10)


def large(ops: Any, x: Any) -> Any:
    """ResNet-10 for 224 pixels."""
    x = ops.pool(ops.relu(ops.norm(ops.conv(x, 64, 7, 2))))
    for filters, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        y = ops.norm(ops.conv(ops.relu(ops.norm(ops.conv(x, filters, 3, stride))), filters))
        x = ops.relu(y + (ops.norm(ops.conv(x, filters, 1, stride)) if stride > 1 else x))
    return ops.dense(ops.mean(x), 10)


def transformer(ops: Any, x: Any) -> Any:
    """A ViT of four layers, 128 channels and 64 patches."""
    x = ops.tokens(ops.conv(x, 128, 4, 4, padding=0))
    for _ in range(4):
        y = ops.layer_norm(x)
        heads = (ops.dense(y, 128).reshape(len(x), -1, 4, 32) for _ in range(3))
        x = x + ops.dense(ops.attention(*heads).reshape(x.shape), 128)
        x = x + ops.dense(ops.gelu(ops.dense(ops.layer_norm(x), 512)), 128)
    return ops.dense(x.mean(1), 10)


# By name: the architecture, its JAX framework and its image side.
FOREIGN = {
    "linen_resnet": (residual, "linen", 32),
    "equinox_resnet": (residual, "equinox", 32),
    "linen_depthwise": (depthwise, "linen", 32),
    "linen_224": (large, "linen", 224),
    "linen_vit": (transformer, "linen", 32),
}


def linen_module(name: str) -> Any:
    import flax.linen as nn

    class Ops:
        relu, gelu, attention = map(staticmethod, (nn.relu, nn.gelu, nn.dot_product_attention))

        def conv(
            self,
            x: Any,
            filters: int,
            size: int = 3,
            stride: int = 1,
            groups: int = 1,
            padding: int | None = None,
        ) -> Any:
            margin = size // 2 if padding is None else padding
            options = {"feature_group_count": groups, "use_bias": False}
            return nn.Conv(filters, (size, size), stride, margin, **options)(x)

        def norm(self, x: Any) -> Any:
            return nn.BatchNorm(use_running_average=True)(x)

        def layer_norm(self, x: Any) -> Any:
            return nn.LayerNorm()(x)

        def dense(self, x: Any, outputs: int) -> Any:
            return nn.Dense(outputs)(x)

        def pool(self, x: Any) -> Any:
            return nn.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)

        def mean(self, x: Any) -> Any:
            return x.mean((1, 2))

        def tokens(self, x: Any) -> Any:
            return x.reshape(len(x), -1, x.shape[3])

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x: Any) -> Any:
            return FOREIGN[name][0](Ops(), x)

    return Model()


class _Replay:
    """Hands out the Linen module's weights in the order in which it made them."""

    def __init__(self, variables: Any) -> None:
        self._variables, self._counts = variables, Counter()

    def take(self, kind: str) -> dict[str, Any]:
        name = f"{kind}_{self._counts[kind]}"
        self._counts[kind] += 1
        return self._variables["params"][name] | self._variables.get("batch_stats", {}).get(
            name, {}
        )


def jax_model(name: str, variables: Any) -> Callable[..., Any]:
    import jax

    if FOREIGN[name][1] == "linen":
        return jax.tree_util.Partial(linen_module(name).apply, variables)
    import equinox as eqx

    class Ops(_Replay):
        """Equinox works on one channels-first image."""

        relu = staticmethod(jax.nn.relu)

        def conv(self, x: Any, filters: int, size: int = 3, stride: int = 1) -> Any:
            key, kernel = jax.random.key(0), self.take("Conv")["kernel"].transpose(3, 2, 0, 1)
            layer = eqx.nn.Conv2d(len(x), filters, size, stride, size // 2, use_bias=False, key=key)
            return eqx.tree_at(lambda layer: layer.weight, layer, kernel)(x)

        def norm(self, x: Any) -> Any:
            w = {part: values[:, None, None] for part, values in self.take("BatchNorm").items()}
            return (x - w["mean"]) * jax.lax.rsqrt(w["var"] + 1e-5) * w["scale"] + w["bias"]

        def dense(self, x: Any, outputs: int) -> Any:
            weights = self.take("Dense")
            return x @ weights["kernel"] + weights["bias"]

        def mean(self, x: Any) -> Any:
            return x.mean((1, 2))

    return jax.vmap(lambda image: FOREIGN[name][0](Ops(variables), image.transpose(2, 0, 1)))


def torch_model(name: str, variables: Any, channels_last: bool) -> Any:
    import torch
    from torch.nn import functional

    def tensor(values: np.ndarray) -> Any:
        if values.ndim < 4:
            return torch.tensor(values)
        order = torch.channels_last if channels_last else torch.contiguous_format
        return torch.tensor(values).permute(3, 2, 0, 1).contiguous(memory_format=order)

    tensors = {
        kind: {
            layer: {part: tensor(w) for part, w in parts.items()} for layer, parts in layers.items()
        }
        for kind, layers in variables.items()
    }

    class Ops(_Replay):
        relu = staticmethod(torch.relu)

        def conv(
            self,
            x: Any,
            filters: int,
            size: int = 3,
            stride: int = 1,
            groups: int = 1,
            padding: int | None = None,
        ) -> Any:
            margin = size // 2 if padding is None else padding
            return functional.conv2d(
                x, self.take("Conv")["kernel"], None, stride, margin, 1, groups
            )

        def norm(self, x: Any) -> Any:
            w = self.take("BatchNorm")
            return functional.batch_norm(x, w["mean"], w["var"], w["scale"], w["bias"])

        def layer_norm(self, x: Any) -> Any:
            w = self.take("LayerNorm")
            return functional.layer_norm(x, x.shape[-1:], w["scale"], w["bias"], 1e-6)

        def dense(self, x: Any, outputs: int) -> Any:
            weights = self.take("Dense")
            return functional.linear(x, weights["kernel"].T, weights["bias"])

        def gelu(self, x: Any) -> Any:
            return functional.gelu(x, approximate="tanh")

        def attention(self, *heads: Any) -> Any:
            by_head = (part.transpose(1, 2) for part in heads)
            return functional.scaled_dot_product_attention(*by_head).transpose(1, 2)

        def pool(self, x: Any) -> Any:
            return functional.max_pool2d(x, 3, 2, 1)

        def mean(self, x: Any) -> Any:
            return x.mean((2, 3))

        def tokens(self, x: Any) -> Any:
            return x.flatten(2).transpose(1, 2)

    return lambda x: FOREIGN[name][0](Ops(tensors), x)
