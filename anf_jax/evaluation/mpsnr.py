"""Modified PSNR (Suresh et al., 2024, equations 1 and 2) at the input J and the first block J'."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.suites import Stage
from anf_jax.kernels.switch import accelerated
from anf_jax.models.classifier import Classifier
from anf_jax.radii import Threat
from anf_jax.runtime.precision import Precision, use_precision

INPUT_AND_FIRST_BLOCK = (0, 2)


def measure_denoising(
    classifier: Classifier, evaluator: Evaluator, stage: Stage, threat: Threat
) -> tuple[list[float | None], np.ndarray]:
    """mPSNR at J and J', then the ratios there; and the images that the attack did not break.

    Every image is attacked, misclassified ones too. mPSNR also grows if a network merely scales its
    features down; a ratio has the RMS clean feature in place of the image's peak, and does not.
    """
    inverses, survivors = np.empty((len(evaluator.clean), 2, 2)), evaluator.clean.copy()
    measure = partial(inverse_figures, classifier, places=INPUT_AND_FIRST_BLOCK)
    for batch in evaluator.attack_all(stage, threat):
        inverses[batch.indices] = evaluator.engine.map_batches(measure, batch.clean, batch.attacked)
        survivors[batch.indices] &= batch.is_correct
    return [float(x) if np.isfinite(x) else None for x in mean_figures(inverses).flat], survivors


@partial(jax.jit, static_argnames="places")
def inverse_figures(
    classifier: Classifier, clean: Array, attacked: Array, places: tuple[int, ...] | None = None
) -> Array:
    """(N, mPSNR or ratio, place). Place 0 is the input, and the rest are the model's taps."""

    def rms(x: Array) -> Array:
        return jnp.sqrt(jnp.square(x).reshape(len(x), -1).mean(1))

    with use_precision(Precision.FLOAT32):
        before, after = ((x, *accelerated(classifier.taps)(x)) for x in (clean, attacked))
    chosen = [min(place, len(before) - 1) for place in places or range(len(before))]
    noise = jnp.stack([rms(after[place] - before[place]) for place in chosen], 1)
    signal = jnp.stack([rms(before[place]) for place in chosen], 1)
    return jnp.stack([noise / clean.max((1, 2)).mean(1, keepdims=True), noise / signal], 1)


def mean_figures(inverses: np.ndarray) -> np.ndarray:
    """Average over images, then invert. An all-black image has no peak, and is left out."""
    usable = np.isfinite(inverses)
    with np.errstate(invalid="ignore", divide="ignore"):
        return usable.sum(0) / np.where(usable, inverses, 0).sum(0)
