"""Some images under attack, with what the model makes of them."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from anf_jax.analysis.study import Arrays, Plan, Study
from anf_jax.evaluation.evaluator import Evaluator

IMAGES = 24  # Enough that some are fooled.


def plan(study: Study) -> Plan:
    small = study.images.framing.shape[0] <= 64
    images, eps = study.images.first(IMAGES if small else 8), study.settings.analysis.eps

    def compute() -> Arrays:
        pairs = study.attacked(study.defended, images, eps)
        return gallery(study.evaluator(study.defended, images), pairs, range(len(images)))

    return Plan(images, study.depends_on(eps=eps), compute, through_defense=True)


def gallery(evaluator: Evaluator, pairs: np.ndarray, rows: Sequence[int]) -> Arrays:
    """Each array starts with (clean, attacked). The predictions are at full precision."""
    logits = np.stack([evaluator.engine.compute_verified_logits(x, rows)[0] for x in pairs])
    shares = softmax(np.nan_to_num(logits), axis=2)
    return {"images": pairs, "predicted": logits.argmax(2), "confidence": shares.max(2)}
