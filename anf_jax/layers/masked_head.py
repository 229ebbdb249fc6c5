"""The classification head, with the latent mask of Ozfatura et al. (2021)."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax


def latent_mask(features: Array, reference: Array, k: int) -> Array:
    """Zero at the k features farthest from the reference's, one elsewhere; it has no gradient.

    Exactly k are zeroed: of tied features, the earlier ones.
    """
    _, farthest = lax.top_k(lax.stop_gradient(jnp.abs(features - reference)), k)
    return jnp.put_along_axis(jnp.ones_like(features), farthest, 0, axis=-1, inplace=False)


class MaskedHead(nn.Module):
    """A dense layer on the penultimate features, as a Linen module for any network.

    Given `reference` features, it first zeroes the `k` features that differ most from them.

    Args:
      classes: The number of logits.

    Example:
      logits = anf_jax.MaskedHead(classes=10)(attacked_features, clean_features, k=50)
    """

    classes: int

    @nn.compact
    def __call__(self, features: Array, reference: Array | None = None, k: int = 0) -> Array:
        if reference is not None:
            features = features * latent_mask(features, reference, k)
        shape = (features.shape[-1], self.classes)
        kernel = self.param("kernel", nn.initializers.kaiming_normal(), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape[1:], jnp.float32)
        return features @ kernel + bias
