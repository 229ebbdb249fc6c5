"""The masking paper's oracles. They need the clean image, so they are not classifiers.

Each returns logits for three figures: the attacked image; the clean image as the paper scores it;
and the clean image with nothing taken from the attack, which used the label.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from flax import struct
from jax import Array

from anf_jax.attacks.threat import Ball
from anf_jax.config.settings import Masking
from anf_jax.defenses.counter_attack import CounterAttack
from anf_jax.defenses.test_time import known_count, masked_count, with_features
from anf_jax.layers.masked_head import latent_mask
from anf_jax.models.classifier import Classifier


class OracleLogits(NamedTuple):
    attacked: Array
    clean_as_published: Array
    clean_without_attack: Array


@struct.dataclass
class MaskingOracle:
    """Oracle LM: mask against the clean image's features."""

    bare: Classifier
    k: int | None = struct.field(pytree_node=False)

    def consult(self, clean: Array, attacked: Array) -> OracleLogits:
        reference, features = self.bare.features(clean), self.bare.features(attacked)
        mask = latent_mask(features, reference, masked_count(self.k, features.shape[-1]))
        return OracleLogits(*map(self.bare.logits, (features * mask, reference * mask, reference)))


@struct.dataclass
class CompressionOracle:
    """Oracle LC: hold the counter-attack within its radius of the clean image."""

    bare: Classifier
    counter_attack: CounterAttack = struct.field(pytree_node=False)

    def consult(self, clean: Array, attacked: Array) -> OracleLogits:
        ball = Ball(clean, self.counter_attack.eps)
        on_attacked, on_clean = (
            self.bare(self.counter_attack(self.bare.features, x, ball)) for x in (attacked, clean)
        )
        return OracleLogits(on_attacked, on_clean, on_clean)


Oracle = MaskingOracle | CompressionOracle
ORACLES: dict[str, Callable[[Any, Masking], Oracle]] = {
    "oracle-lm": lambda bare, masking: MaskingOracle(
        with_features(bare), known_count(bare, masking)
    ),
    "oracle-lc": lambda bare, masking: CompressionOracle(
        with_features(bare), CounterAttack.of(masking)
    ),
}
