"""The first layer's first channels, as (clean or attacked, N, H, W, C)."""

import jax
import numpy as np

from anf_jax.analysis.study import Arrays, Plan, Study

IMAGES, CHANNELS = 2, 16


def plan(study: Study) -> Plan:
    images, eps = study.images.first(IMAGES), study.settings.analysis.feature_eps

    def compute() -> Arrays:
        pairs = study.attacked(study.bare, images, eps)
        first_layer = jax.jit(lambda model, x: model.taps(x)[0][..., :CHANNELS])
        return {"images": pairs, "maps": np.stack([first_layer(study.bare, x) for x in pairs])}

    return Plan(images, study.depends_on(feature_eps=eps), compute)
