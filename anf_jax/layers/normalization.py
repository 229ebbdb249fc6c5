"""Batch normalisation that exposes its per-channel affine map."""

from collections.abc import Callable
from contextlib import suppress

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from anf_jax.runtime.platform import DEVICE_AXIS

MOMENTUM = 0.9
EPSILON = 1e-5


class BatchNorm(nn.Module):
    """PyTorch's BatchNorm2d. In training, its statistics span the devices of `axis_name`."""

    channels: int
    axis_name: str = DEVICE_AXIS

    def setup(self) -> None:
        shape = (self.channels,), jnp.float32
        self.scale = self.param("scale", nn.initializers.ones, *shape)
        self.bias = self.param("bias", nn.initializers.zeros, *shape)
        self.mean = self.variable("batch_stats", "mean", jnp.zeros, *shape)
        self.var = self.variable("batch_stats", "var", jnp.ones, *shape)

    def __call__(self, x: Array, train: bool, offset: Array | float = 0.0) -> Array:
        gain, shift = self.affine(moments(x) if train else None, x.size // self.channels, offset)
        return (x * gain + shift).astype(x.dtype)

    def normalize_convolution(
        self, convolution: Callable[[Array], Array], kernel: Array, train: bool, bias: Array | float
    ) -> Array:
        """Normalise `convolution(kernel) + bias`. The GPU kernels fold the two into one."""
        return self(convolution(kernel), train, bias)

    def affine(
        self, batch_moments: Array | None, count: int, offset: Array | float
    ) -> tuple[Array, Array]:
        """Gain and shift from the `moments` of `count` values a device, or the running ones.

        `offset` is a convolution's bias, which the values lack: it only moves their mean.
        """
        if batch_moments is None:
            mean, var = self.mean.value - offset, self.var.value
        else:
            with suppress(NameError):  # Without that axis, this device has the whole batch.
                count *= lax.axis_size(self.axis_name)
                batch_moments = lax.pmean(batch_moments, self.axis_name)
            mean, square = batch_moments
            var = jnp.maximum(square - mean**2, 0)
            if not self.is_initializing():
                unbiased = var * (count / max(count - 1, 1))
                self.mean.value = MOMENTUM * self.mean.value + (1 - MOMENTUM) * (mean + offset)
                self.var.value = MOMENTUM * self.var.value + (1 - MOMENTUM) * unbiased
        gain = self.scale * lax.rsqrt(var + EPSILON)
        return gain, self.bias - mean * gain


def moments(x: Array) -> Array:
    """Each channel's mean and mean square, as (2, C) float32."""
    values = x.astype(jnp.float32)
    return jnp.stack([values.mean((0, 1, 2)), jnp.square(values).mean((0, 1, 2))])
