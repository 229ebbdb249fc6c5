"""A whole network: input normalisation, a first layer, a backbone and the head."""

from dataclasses import asdict
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from anf_jax.config.settings import FirstLayer
from anf_jax.layers.first_layer import ANF
from anf_jax.layers.masked_head import MaskedHead
from anf_jax.models.body import Body

Variables = dict[str, Any]


class Network(nn.Module):
    """(N, H, W, C) pixels in [0, 1] to logits. `dtype` is the body's; weights are float32."""

    classes: int
    body: Body
    first_layer: FirstLayer
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    dtype: str = "float32"

    def setup(self) -> None:
        self.first = self.make_first_layer()
        self.head = MaskedHead(self.classes)

    @nn.nowrap
    def make_first_layer(self) -> ANF:
        return ANF(
            **asdict(self.first_layer),
            activation=self.body.first_activation,
            use_bias=self.body.first_bias,
            kernel_init=self.body.kernel_init,
        )

    def __call__(self, images: Array) -> Array:
        return self.head(self.features(images))

    def features(self, images: Array, train: bool = False, keys: Array | None = None) -> Array:
        """The penultimate vector z. Training takes a key an image, for what a body drops."""
        mean, std = (jnp.array(values, jnp.float32, ndmin=4) for values in (self.mean, self.std))
        x = (images - mean) / std
        x = self.first(x, train) if self.first_layer.kernel else x
        self.sow("taps", "first_layer", x)
        return self.body(x.astype(self.dtype), train, keys)

    def logits(self, features: Array, reference: Array | None = None, k: int = 0) -> Array:
        return self.head(features, reference, k)


def _initial_variables(network: Network, image_shape: tuple[int, ...], key: Array) -> Variables:
    variables = network.init(key, jnp.zeros((1, *image_shape), jnp.float32))
    return {name: variables.get(name, {}) for name in ("params", "batch_stats")}


# This runs once, and fully optimising its random numbers takes eight times as long to compile.
initial_variables = jax.jit(
    _initial_variables,
    static_argnums=(0, 1),
    compiler_options={"xla_backend_optimization_level": 1},
)


def variable_shapes(network: Network, image_shape: tuple[int, ...]) -> Variables:
    return jax.eval_shape(partial(_initial_variables, network, image_shape), jax.random.key(0))
