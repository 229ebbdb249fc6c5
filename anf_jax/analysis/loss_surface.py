"""The filter-normalised loss surface of Li et al. (2018)."""

from dataclasses import replace
from itertools import product
from typing import Any

import jax
import numpy as np
from scipy.special import log_softmax

from anf_jax.analysis.study import Arrays, Plan, Study
from anf_jax.models.classifier import Classifier
from anf_jax.runtime.progress import progress


def plan(study: Study) -> Plan:
    section = study.settings.analysis
    images, points = study.images.first(section.surface_samples), section.surface_points

    def compute() -> Arrays:
        _, attacked = study.attacked(study.bare, images, section.eps)
        return loss_surface(study.bare, attacked, images.labels, points, study.settings.seed)

    return Plan(images, study.depends_on(eps=section.eps, surface_points=points), compute)


def random_direction(params: Any, rng: np.random.RandomState) -> Any:
    """Each filter has the norm of its own in `params`. Biases and BatchNorm do not move."""

    def like(weights: np.ndarray) -> np.ndarray:
        if weights.ndim < 2:
            return np.zeros_like(weights)
        noise = rng.standard_normal(weights.shape).astype(np.float32)
        own, drawn = (np.linalg.norm(x.reshape(-1, x.shape[-1]), axis=0) for x in (weights, noise))
        return noise * own / (drawn + 1e-10)

    return jax.tree.map(like, jax.device_get(params))


def loss_surface(
    model: Classifier, images: np.ndarray, labels: np.ndarray, points: int, seed: int
) -> Arrays:
    """Mean cross-entropy and accuracy on the same images, over [-1, 1] in two directions."""
    params, rng = jax.device_get(model.variables["params"]), np.random.RandomState(seed)
    directions = random_direction(params, rng), random_direction(params, rng)
    steps = np.linspace(-1, 1, points, dtype=np.float32)

    def measure(alpha: float, beta: float) -> tuple[float, float]:
        moved = jax.tree.map(lambda w, a, b: w + alpha * a + beta * b, params, *directions)
        logits = np.asarray(replace(model, variables=model.variables | {"params": moved})(images))
        loss = -log_softmax(logits.astype(float), axis=1)[np.arange(len(labels)), labels]
        return loss.mean(), np.mean(logits.argmax(1) == labels)

    grid = progress(product(steps, steps), "loss surface", points**2)
    loss, accuracy = np.array([measure(*place) for place in grid]).T.reshape(2, points, points)
    return {"steps": steps, "loss": loss, "accuracy": accuracy}
