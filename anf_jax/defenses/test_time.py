"""Deployable test-time defences: classifier in, classifier out. Each sees only the observed image.

Their gradients pass through the counter-attack as if it were the identity (BPDA), so any attack
that differentiates one is attacking the whole defence.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.tree_util import Partial

from anf_jax.attacks.stand_in import with_gradient_of
from anf_jax.config.settings import Masking
from anf_jax.defenses.counter_attack import CounterAttack
from anf_jax.errors import InputError
from anf_jax.layers.masked_head import latent_mask
from anf_jax.models.adapters import FeatureModel
from anf_jax.models.batching import on_any_batch
from anf_jax.models.classifier import Classifier
from anf_jax.registry import Registry

SOFT_MASK_WIDTH = 0.25  # The sigmoid's scale, as a share of the mask's threshold.
MASKED_SHARE = 50 / 512  # The paper's k, as a share of ResNet-18's features.


@runtime_checkable
class Defended(Protocol):
    """A model with a test-time defence. Anything with these three members gets `adaptive`."""

    @property
    def bare(self) -> Any:
        """The model without the defence."""

    def __call__(self, images: Any, /) -> Array:
        """The defended logits, with the best gradient that passes through the whole defence."""

    def gradient_views(self) -> Mapping[str, Callable[[Array], Array]]:
        """The same logits with other gradients, by name. `adaptive` attacks each; it may be {}."""


class _Around:
    """A defended model still knows its classes and its images."""

    bare: Any

    @property
    def class_names(self) -> tuple[str, ...]:
        return getattr(self.bare, "class_names", ())

    def preprocess(self, images: Any) -> Any:
        return self.bare.preprocess(images)


@struct.dataclass
class LatentCompression(_Around):
    """LC-CCA: classify the counter-attacked image."""

    bare: Any
    counter_attack: CounterAttack = struct.field(pytree_node=False)

    @on_any_batch
    def __call__(self, images: Array) -> Array:
        return self.bare(_path(self, images)[-1])

    def path_averaged(self, images: Array) -> Array:
        """The same logits, with the gradient averaged over the counter-attack's iterates."""
        logits = lax.map(self.bare, _path(self, images))
        return with_gradient_of(logits[-1], logits.mean(0))

    def gradient_views(self) -> dict[str, Partial]:
        return {"path": Partial(LatentCompression.path_averaged, self)}


@struct.dataclass
class LatentMasking(_Around):
    """LM-CCA: zero the k features that the counter-attack moves most, and classify the rest."""

    bare: Any
    counter_attack: CounterAttack = struct.field(pytree_node=False)
    k: int | None = struct.field(pytree_node=False)

    @on_any_batch
    def __call__(self, images: Array) -> Array:
        reference = self.bare.features(lax.stop_gradient(_path(self, images)[-1]))
        features = self.bare.features(images)
        return self.bare.logits(
            features * latent_mask(features, reference, masked_count(self.k, features.shape[-1]))
        )

    def path_averaged(self, images: Array) -> Array:
        """The same logits, with the gradient averaged over the counter-attack's iterates."""
        features = lax.map(self.bare.features, _path(self, images))
        averaged = with_gradient_of(features[0], features.mean(0))
        return self.bare.logits(
            averaged
            * latent_mask(features[0], features[-1], masked_count(self.k, features.shape[-1]))
        )

    def soft_masked(self, images: Array) -> Array:
        """The same logits, with a sigmoid's gradient, so that an attack can steer the mask."""
        features = self.bare.features(images)
        reference = self.bare.features(_path(self, images)[-1])
        change = jnp.abs(features - reference)
        threshold = lax.stop_gradient(
            lax.top_k(change, masked_count(self.k, change.shape[-1]) + 1)[0][:, -1:]
        )
        soft = jax.nn.sigmoid((threshold - change) / (SOFT_MASK_WIDTH * threshold + 1e-6))
        mask = with_gradient_of(
            latent_mask(features, reference, masked_count(self.k, features.shape[-1])), soft
        )
        return self.bare.logits(features * mask)

    def gradient_views(self) -> dict[str, Partial]:
        return {
            "path": Partial(LatentMasking.path_averaged, self),
            "soft-mask": Partial(LatentMasking.soft_masked, self),
        }


def masked_count(k: int | None, features: int) -> int:
    if k is not None and k >= features:
        raise InputError(f"masking.k={k} would zero all {features} features. Lower it.")
    return round(MASKED_SHARE * features) if k is None else k


def with_features(bare: Any) -> Any:
    if not isinstance(bare, Classifier | FeatureModel):
        raise InputError(
            "This defence works on the model's features. Give the model in two parts, as "
            "anf_jax.FeatureModel(features, head)."
        )
    return bare


def known_count(bare: Any, masking: Masking) -> int | None:
    """Someone else's features are counted only once they are computed."""
    return (
        masked_count(masking.k, bare.feature_count) if isinstance(bare, Classifier) else masking.k
    )


# Each makes a defended model from the bare one and the config's `masking` section.
DEFENSES = Registry[Callable[[Any, Masking], Any]](
    "defense",
    {
        "none": lambda bare, masking: bare,
        "lm-cca": lambda bare, masking: LatentMasking(
            with_features(bare), CounterAttack.of(masking), known_count(bare, masking)
        ),
        "lc-cca": lambda bare, masking: LatentCompression(
            with_features(bare), CounterAttack.of(masking)
        ),
    },
)


def _path(defense: LatentCompression | LatentMasking, images: Array) -> Array:
    """The counter-attack's iterates, each with the gradient of the identity."""
    path = defense.counter_attack.path(lax.stop_gradient(defense.bare).features, images)
    return with_gradient_of(path, images[None])
