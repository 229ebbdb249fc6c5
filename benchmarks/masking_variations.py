"""What the masking paper leaves open, one change at a time, scored on held-out images.

anf-jax --config=benchmarks/masking_variations.py:aware

Each variant trains the reduced network for one epoch, from pretrained:cifar10_sat. With
`:aware@continued` it trains ResNet-18 for three instead, as resnet18_lm_cca:continued does.
"""

from jax import Array, lax
from ml_collections import ConfigDict

import anf_jax
from anf_jax.attacks.losses import cross_entropy
from anf_jax.attacks.pgd import ascend
from anf_jax.attacks.threat import Ball
from anf_jax.errors import require_known
from anf_jax.layers.masked_head import latent_mask
from anf_jax.models.batching import in_chunks
from anf_jax.models.classifier import Classifier
from anf_jax.training.objectives import (
    Batch,
    Loss,
    ObjectiveSettings,
    pgd_images,
    smoothed_loss,
    training_features,
)

SPARSITY = 0.05  # The weight of the features' L1 norm in the loss.


def _masked(
    settings: ObjectiveSettings, model: Classifier, batch: Batch, attacked: Array
) -> tuple[Loss, Array]:
    """LM's loss on these images, and their features."""
    reference, _ = training_features(lax.stop_gradient(model), batch.images, batch)
    features, statistics = training_features(model, attacked, batch)
    logits = model.logits(features, reference, settings.k)
    return smoothed_loss(settings, logits, batch, statistics), features


def aware(settings: ObjectiveSettings, model: Classifier, batch: Batch) -> Loss:
    """The training attack sees the mask."""
    frozen = lax.stop_gradient(model)

    def attack(images: Array, labels: Array, keys: Array) -> Array:
        ball, reference = Ball(images, settings.eps), frozen.features(images)

        def loss(x: Array) -> Array:
            return cross_entropy(frozen.logits(frozen.features(x), reference, settings.k), labels)

        start = ball.random_inside(keys)
        return ascend(loss, start, ball, settings.attack_steps, settings.step_size)[-1]

    attacked = in_chunks(frozen, attack, batch.images, batch.labels, batch.attack_keys)
    return _masked(settings, model, batch, attacked)[0]


def running(settings: ObjectiveSettings, model: Classifier, batch: Batch) -> Loss:
    """The mask comes from BatchNorm's running statistics, as it does at test time."""
    frozen, attacked = lax.stop_gradient(model), pgd_images(settings, model, batch)
    both = (in_chunks(frozen, frozen.features, x) for x in (attacked, batch.images))
    features, statistics = training_features(model, attacked, batch)
    logits = model.logits(features * latent_mask(*both, settings.k))
    return smoothed_loss(settings, logits, batch, statistics)


def sparse(settings: ObjectiveSettings, model: Classifier, batch: Batch) -> Loss:
    """A penalty leaves fewer features active."""
    loss, features = _masked(settings, model, batch, pgd_images(settings, model, batch))
    return loss._replace(values=loss.values + SPARSITY * features.sum(1))


FEATURES = {"tuned": 192, "continued": 512}
MASKED_SHARES = {"few": 1 / 40, "many": 1 / 4}
CHANGES = {
    "control": {"train.objective": "adversarial", "train.label_smoothing": 0.0},
    "ours": {},
    "gamma0": {"train.label_smoothing": 0.0},
    "gamma0.2": {"train.label_smoothing": 0.2},
    "aware": {"train.objective": "lm-aware"},
    "running": {"train.objective": "lm-running"},
    "sparse": {"train.objective": "lm-sparse"},
}


def get_config(variant: str = "ours") -> ConfigDict:
    change, _, start = variant.partition("@")
    start = start or "tuned"
    require_known("variant", change, CHANGES | MASKED_SHARES)
    require_known("starting point", start, FEATURES)
    for objective in (aware, running, sparse):
        anf_jax.register("objective", f"lm-{objective.__name__}", objective)
    config = anf_jax.load_config(f"resnet18_lm_cca:{start}")
    if start == "tuned":
        config.train.epochs = 1
    config.eval.update(split="validation", attacks="paper-pgd20", checkpoint="last")
    config.analysis.after_training = ""
    if change in MASKED_SHARES:
        config.masking.k = round(MASKED_SHARES[change] * FEATURES[start])
    config.update_from_flattened_dict(CHANGES.get(change, {}))
    if change == "control":
        config.eval.defense = "none"
    return config
