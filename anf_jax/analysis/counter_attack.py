"""What the counter-attack does to the features of attacked images."""

from dataclasses import asdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from anf_jax.analysis.study import Arrays, Plan, Study
from anf_jax.defenses.counter_attack import CounterAttack
from anf_jax.kernels.switch import accelerated

IMAGES = 64


def plan(study: Study) -> Plan:
    images, counter_attack = study.images.first(IMAGES), CounterAttack.of(study.settings.masking)

    def compute() -> Arrays:
        pairs = study.attacked(study.bare, images, counter_attack.eps, "paper-pgd20")
        return counter_attack_effect(study.bare, counter_attack, *pairs)

    settings = {"counter_attack": asdict(counter_attack), "seed": study.settings.seed}
    return Plan(images, settings, compute)


def counter_attack_effect(
    model: Any, counter_attack: CounterAttack, clean: np.ndarray, attacked: np.ndarray
) -> Arrays:
    """Each array starts with (clean, attacked, counter-attacked), then the image."""

    @jax.jit
    @accelerated
    def three_views(clean: Array, attacked: Array) -> tuple[Array, ...]:
        images = jnp.concatenate([clean, attacked, counter_attack(model.features, attacked)])
        features = model.features(images)
        return images, features, model.logits(features).argmax(1)

    found = [three_views(*pair) for pair in zip(clean[:, None], attacked[:, None], strict=True)]
    images, features, predicted = (np.stack(column, 1) for column in zip(*found, strict=True))
    unit = features / np.linalg.norm(features, axis=-1, keepdims=True).clip(1e-30)
    cosine = (unit * unit[0]).sum(-1)
    return {"images": images, "features": features, "predicted": predicted, "cosine": cosine}
