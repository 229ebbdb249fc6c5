"""What a training step minimises. Each objective makes its own examples inside that step.

PGD and the counter-attack see the network in inference mode, so they use BatchNorm's running
statistics and never update them. The loss is on the final examples only, except in TRADES.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import optax
from jax import Array, lax

from anf_jax.attacks.losses import cross_entropy
from anf_jax.attacks.pgd import ascend
from anf_jax.attacks.threat import Ball
from anf_jax.defenses.counter_attack import CounterAttack
from anf_jax.kernels.switch import accelerate_if_enabled
from anf_jax.models.batching import in_chunks
from anf_jax.models.classifier import Classifier
from anf_jax.registry import Registry


@dataclass(frozen=True)
class ObjectiveSettings:
    label_smoothing: float = 0.0
    norm: str = "linf"
    eps: float = 8 / 255
    attack_steps: int = 10
    step_size: float = 2 / 255
    k: int = 0
    counter_attack: CounterAttack = field(default_factory=CounterAttack)
    delta: float = 0.0
    trades_beta: float = 6.0


class Batch(NamedTuple):
    images: Array
    labels: Array
    attack_keys: Array
    dropout_keys: Array


class Loss(NamedTuple):
    """Per-image losses, the logits behind them, and the updated running statistics."""

    values: Array
    logits: Array
    batch_stats: Any


Objective = Callable[[ObjectiveSettings, Classifier, Batch], Loss]


def standard(settings: ObjectiveSettings, model: Classifier, batch: Batch) -> Loss:
    return _fit(settings, model, batch.images, batch)


def adversarial(settings: ObjectiveSettings, model: Classifier, batch: Batch) -> Loss:
    """Standard adversarial training (SAT) of Madry et al. (2018)."""
    return _fit(settings, model, pgd_images(settings, model, batch), batch)


def trades(settings: ObjectiveSettings, model: Classifier, batch: Batch) -> Loss:
    """Zhang et al. (2019): the clean loss plus beta times the divergence under attack."""
    frozen = lax.stop_gradient(model)

    def attack(images: Array, keys: Array) -> Array:
        ball, clean_logits = Ball(images, settings.eps, settings.norm), frozen(images)
        # The divergence is flat at the image itself, so the start only has to break the tie.
        start = ball.random_at(keys, 0.05)
        return _climb(settings, lambda x: _divergence(clean_logits, frozen(x)), start, ball)

    attacked = in_chunks(frozen, attack, batch.images, batch.attack_keys)
    features, batch_stats = training_features(model, attacked, batch)
    updated = Classifier(model.network, model.variables | {"batch_stats": batch_stats})
    clean = standard(settings, updated, batch)
    penalty = _divergence(clean.logits, model.logits(features))
    return clean._replace(values=clean.values + settings.trades_beta * penalty)


def latent_masking(settings: ObjectiveSettings, model: Classifier, batch: Batch) -> Loss:
    """LM: PGD images, with the k features that moved most from the clean image's zeroed."""
    reference, _ = training_features(lax.stop_gradient(model), batch.images, batch)
    return _fit(settings, model, pgd_images(settings, model, batch), batch, reference)


def latent_compression(settings: ObjectiveSettings, model: Classifier, batch: Batch) -> Loss:
    """LC-CCA: counter-attacked PGD images."""
    return _fit_compressed(settings, model, batch, guided=False)


def guided_compression(settings: ObjectiveSettings, model: Classifier, batch: Batch) -> Loss:
    """LC-CCA* and oracle LC: the counter-attack stays within eps + delta of the clean image."""
    return _fit_compressed(settings, model, batch, guided=True)


_SHIPPED = {
    "standard": standard,
    "adversarial": adversarial,
    "trades": trades,
    "lm": latent_masking,
    "lc-cca": latent_compression,
    "lc-cca-star": guided_compression,
}
OBJECTIVES = Registry[Objective]("objective", _SHIPPED)


def pgd_images(settings: ObjectiveSettings, model: Classifier, batch: Batch) -> Array:
    """The batch under the training attack."""
    frozen = lax.stop_gradient(model)

    def attack(images: Array, labels: Array, keys: Array) -> Array:
        ball = Ball(images, settings.eps, settings.norm)
        start = ball.random_inside(keys)
        return _climb(settings, lambda x: cross_entropy(frozen(x), labels), start, ball)

    return in_chunks(frozen, attack, batch.images, batch.labels, batch.attack_keys)


def _climb(
    settings: ObjectiveSettings, loss: Callable[[Array], Array], start: Array, ball: Ball
) -> Array:
    return ascend(loss, start, ball, settings.attack_steps, settings.step_size)[-1]


def _fit_compressed(
    settings: ObjectiveSettings, model: Classifier, batch: Batch, guided: bool
) -> Loss:
    frozen, counter_attack = lax.stop_gradient(model), settings.counter_attack

    def compress(attacked: Array, clean: Array) -> Array:
        ball = Ball(clean, counter_attack.eps + settings.delta) if guided else None
        return counter_attack(frozen.features, attacked, ball)

    compressed = in_chunks(frozen, compress, pgd_images(settings, model, batch), batch.images)
    return _fit(settings, model, compressed, batch)


def _fit(
    settings: ObjectiveSettings,
    model: Classifier,
    images: Array,
    batch: Batch,
    reference: Array | None = None,
) -> Loss:
    features, batch_stats = training_features(model, images, batch)
    logits = model.logits(features, reference, settings.k)
    return smoothed_loss(settings, logits, batch, batch_stats)


def smoothed_loss(
    settings: ObjectiveSettings, logits: Array, batch: Batch, batch_stats: Any
) -> Loss:
    targets = optax.smooth_labels(
        jax.nn.one_hot(batch.labels, logits.shape[1]), settings.label_smoothing
    )
    return Loss(optax.softmax_cross_entropy(logits, targets), logits, batch_stats)


def training_features(model: Classifier, images: Array, batch: Batch) -> tuple[Array, Any]:
    """The penultimate features in training mode, and the updated running statistics."""

    def apply(variables: Any, images: Array, keys: Array) -> Any:
        options: Any = {"method": "features", "mutable": "batch_stats"}
        options["rngs"] = {"dropout": keys[0]}
        return model.network.apply(variables, images, True, keys, **options)

    features, updated = accelerate_if_enabled(apply)(model.variables, images, batch.dropout_keys)
    return features, updated.get("batch_stats", {})


def _divergence(clean_logits: Array, logits: Array) -> Array:
    return optax.losses.kl_divergence_with_log_targets(
        jax.nn.log_softmax(logits), jax.nn.log_softmax(clean_logits)
    )
