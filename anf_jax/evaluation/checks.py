"""Signs that a robust accuracy is too high, each with what to do about it."""

from collections.abc import Sequence

import numpy as np

from anf_jax.errors import InputError
from anf_jax.evaluation.engine.engine import Engine
from anf_jax.evaluation.report import Check, StageResult

NOTABLE_SHARE = 0.002  # Of the images: AutoAttack's threshold for Square.
UNCONVERGED_SHARE = 0.01


def model_checks(engine: Engine) -> list[Check]:
    """What the clean pass, and a few more on the first image, reveal."""
    right, chance = engine.clean.margins > 0, 1 / engine.model.class_count
    checks = []
    if len(right) >= 8 and right.mean() <= chance + 0.05:
        message = (
            f"The model is right on only {right.mean():.0%} of the clean images, where guessing "
            f"gets {chance:.0%}. Check its weights, its normalisation and the order of its classes."
        )
        checks.append(Check("chance-level", message))
    if engine.model.is_builtin:
        return checks
    image, size = engine.samples[0], engine.batch_sizes.tail

    def outputs(images: list[np.ndarray], draw: int) -> np.ndarray:
        logits, _ = engine.compute_verified_logits(np.stack(images), [0] * size, draw)
        return np.nan_to_num(logits, neginf=0)

    def differ(a: np.ndarray, b: np.ndarray) -> bool:
        return bool(np.abs(a - b).max() > 1e-3 * np.abs(a).max())

    alike = outputs([image] * size, 0)
    among_others = outputs([1 - image] * (size - 1) + [image], 0)
    if among_others.min() >= 0 and np.allclose(among_others.sum(1), 1, atol=1e-4):
        message = (
            "The model returns probabilities, not logits. Their logarithms were attacked instead, "
            "but a saturated softmax hides its gradient: remove it."
        )
        checks.append(Check("probabilities", message))
    if any(differ(alike, outputs([image] * size, draw)) for draw in (1, 2)):
        message = (
            "The model is random, and single gradients of a random model mislead. The number to "
            "quote is that of autoattack-rand, with randomized=True."
        )
        checks.append(Check("randomness", message))
    elif differ(alike[0], among_others[-1]):
        raise InputError(
            "An image's logits depend on the rest of its batch, so its verdict would too. Put "
            "BatchNorm and dropout in inference mode. If the model adds noise on purpose, pass "
            "randomized=True and draw it from the key."
        )
    return checks


def attack_checks(
    stages: Sequence[StageResult], total: int, one_step_wins: int, still_improving: int
) -> list[Check]:
    """The last two count surviving images: those FGSM breaks, and those about to fall."""
    zero = max((stage.zero_gradients for stage in stages), default=0)
    non_finite = max((stage.non_finite_gradients for stage in stages), default=0)
    square_wins, gradients_tried = 0, False
    for stage in stages:
        if gradients_tried and stage.settings["method"] == "Square":
            square_wins += stage.broken
        gradients_tried |= stage.backward > 0
    stand_in = "Pass a differentiable stand-in as surrogate=, and include square."
    candidates = {
        "zero-gradients": (
            zero > 0,
            f"The gradient was all zero on {zero} images, so gradient attacks were blind there. "
            + stand_in,
        ),
        "non-finite-gradients": (
            non_finite > 0,
            f"The gradient held NaN or infinity on {non_finite} images; those entries were "
            "treated as zero. " + stand_in,
        ),
        "one-step-wins": (
            one_step_wins > max(NOTABLE_SHARE * total, 1),
            f"One step (FGSM) breaks {one_step_wins} images that many steps left standing: the "
            "attack is too weak, or gradients are masked. Quote a stronger attack.",
        ),
        "square-wins": (
            square_wins > NOTABLE_SHARE * total,
            f"Square, which uses no gradient, broke {square_wins} images that the gradient attacks "
            "left standing. Gradients are probably masked, so the true number may be lower still.",
        ),
        "still-improving": (
            still_improving > max(UNCONVERGED_SHARE * total, 1),
            f"The attack was still closing in on {still_improving} images when its steps ran out. "
            "Give it more, as in apgd:steps=500.",
        ),
    }
    return [Check(name, message) for name, (raised, message) in candidates.items() if raised]
