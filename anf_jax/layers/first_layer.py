"""The first layer: the adversarial noise filter (ANF) and, with other numbers, its baselines."""

from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from anf_jax.layers.convolution import conv2d
from anf_jax.layers.normalization import BatchNorm
from anf_jax.layers.pooling import max_pool
from anf_jax.runtime.platform import DEVICE_AXIS

Activation = Literal["relu", "swish", "none"]


class ANF(nn.Module):
    """The first layer of Suresh et al. (2024), as a Linen module for any network.

    It is a large convolution, BatchNorm, ReLU and a max-pool. Call it as `layer(x, train)` on
    (N, H, W, C) pixels; in training, `batch_stats` must be mutable. It computes in float32, since
    bfloat16 would round away an attack of 1/255.

    Args:
      kernel, filters, pool: K, F and M of the paper. A pool of 1 is no pool.
      stride, padding: Of the convolution. With `same`, it is padded as TensorFlow's SAME instead.
      pool_stride, pool_padding: Of the pool.
      activation: `relu`, `swish`, or `none`, which drops BatchNorm too.
      axis_name: The axis of your `pmap` or `shard_map`, to share batch statistics over it.

    Example:
      x = anf_jax.ANF(filters=64)(images, train)
    """

    kernel: int = 15
    filters: int = 256
    pool: int = 5
    stride: int = 1
    padding: int = 1
    pool_stride: int = 1
    pool_padding: int = 1
    same: bool = False
    activation: Activation = "relu"
    use_bias: bool = False
    kernel_init: nn.initializers.Initializer = nn.initializers.he_normal()
    axis_name: str = DEVICE_AXIS

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Array:
        shape = (self.kernel, self.kernel, images.shape[-1], self.filters)
        kernel = self.param("kernel", self.kernel_init, shape, jnp.float32)
        zeros = nn.initializers.zeros, (self.filters,), jnp.float32
        bias = self.param("bias", *zeros) if self.use_bias else 0.0
        norm = BatchNorm(self.filters, self.axis_name, name="bn")
        return self.respond(images.astype(jnp.float32), kernel, bias, norm, train)

    def respond(
        self, images: Array, kernel: Array, bias: Array | float, norm: BatchNorm, train: bool
    ) -> Array:
        x = conv2d(images, kernel, self.stride, "SAME" if self.same else self.padding)
        if self.activation == "none":
            x = x + bias
        else:
            x = (nn.relu if self.activation == "relu" else nn.swish)(norm(x, train, bias))
        return max_pool(x, self.pool, self.pool_stride, self.pool_padding) if self.pool > 1 else x
