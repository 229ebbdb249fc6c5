"""The forms in which models give their answers."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array


def logits_in(output: Any) -> Any:
    """Hugging Face models, among others, wrap their logits."""
    return output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)


def two_classes(score: Array, is_probability: bool) -> Array:
    """Two logits from class 1's single logit or probability."""
    score = score.reshape(len(score)).astype(jnp.float32)
    if is_probability:
        return jnp.log(jnp.maximum(jnp.stack([1 - score, score], 1), jnp.finfo(jnp.float32).tiny))
    return jnp.stack([jnp.zeros_like(score), score], 1)
