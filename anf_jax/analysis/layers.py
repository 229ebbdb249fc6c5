"""Signal over attack at the input, after the first layer, and after each block."""

import numpy as np

from anf_jax.analysis.study import Arrays, Plan, Study
from anf_jax.evaluation.mpsnr import inverse_figures, mean_figures
from anf_jax.models.classifier import Classifier


def plan(study: Study) -> Plan:
    images, eps = study.images.first(study.settings.analysis.samples), study.settings.analysis.eps
    return Plan(
        images,
        study.depends_on(eps=eps),
        lambda: denoising_by_layer(study.bare, *study.attacked(study.bare, images, eps)),
    )


def denoising_by_layer(model: Classifier, clean: np.ndarray, attacked: np.ndarray) -> Arrays:
    pairs = zip(clean[:, None], attacked[:, None], strict=True)
    mpsnr, ratio = mean_figures(np.concatenate([inverse_figures(model, *pair) for pair in pairs]))
    return {"mpsnr": mpsnr, "ratio": ratio}
