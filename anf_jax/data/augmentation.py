"""Random flips, shifts and noise, made on the device inside the training step."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax


@dataclass(frozen=True)
class Augmentation:
    flip: bool
    crop_padding: int
    noise: float = 0.0  # A standard deviation, where pixels are in [0, 1].

    def __call__(self, image: Array, key: Array) -> Array:
        """One uint8 image, cropped from its zero-padded self and mirrored half the time."""
        crop_key, flip_key = jax.random.split(key)
        margin = (self.crop_padding, self.crop_padding)
        top, left = jax.random.randint(crop_key, (2,), 0, 2 * self.crop_padding + 1)
        image = lax.dynamic_slice(
            jnp.pad(image, (margin, margin, (0, 0))), (top, left, 0), image.shape
        )
        image = jnp.where(self.flip & jax.random.bernoulli(flip_key), image[:, ::-1], image)
        if not self.noise:
            return image
        noise = 255 * self.noise * jax.random.normal(jax.random.fold_in(key, 2), image.shape)
        return jnp.clip(jnp.round(image + noise), 0, 255).astype(image.dtype)
