"""The smallest radius at which each image falls: one search gives accuracy at every radius."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from anf_jax.attacks.nearest import Nearest
from anf_jax.attacks.protocol import MOST_TARGETS
from anf_jax.attacks.threat import ORDERS
from anf_jax.errors import InputError
from anf_jax.evaluation.compiled_model import STRAIGHT, THROUGH
from anf_jax.evaluation.engine.results import AttackJobs
from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.suites import Stage
from anf_jax.radii import NORM_NAMES, Threat, parse_norm, parse_radius

# Here a rival is within reach if its latest radius is under `reach` times the nearest rival's.
SEARCH = (
    Stage("survey", Nearest(6, targets=MOST_TARGETS, first_share=2.0, last_share=0.1)),
    Stage("approach", Nearest(20, 2, targets=3, first_share=4.0, last_share=0.02), reach=1.5),
    Stage("close", Nearest(40, 2, targets=2), reach=1.05),
    Stage("finish", Nearest(70, last_share=0.002), reach=1.0),
)


@dataclass(frozen=True, eq=False)
class MinimalRadii:
    """What `minimal_radii` found. `radii` are 0 for an image that is wrong when clean.

    They are inf for one that never fell. The others are distances to the misclassified
    `adversarial` images, so they are upper bounds.
    """

    norm: str
    radii: np.ndarray = field(repr=False)
    adversarial: np.ndarray | None = field(repr=False)
    forward: int
    backward: int
    settings: dict[str, Any] = field(repr=False)

    @property
    def median(self) -> float:
        """Over all the images, those that are wrong when clean included."""
        return float(np.median(self.radii))

    def robust_accuracy(self, eps: float | str) -> float:
        """At any radius, with no further attack."""
        return float(np.mean(self.radii > parse_radius(eps, "eps", self.norm)))

    def __str__(self) -> str:
        right = self.radii[self.radii > 0]
        among = f" ({self._text(np.median(right))} among those right)" if len(right) else ""
        return (
            f"Smallest {NORM_NAMES[self.norm]} radii of {len(self.radii)} images: "
            f"median {self._text(self.median)}{among}.\n"
            f"{len(self.radii) - len(right)} wrong when clean, {np.isinf(right).sum()} never "
            f"broken; {self.forward:,} forward and {self.backward:,} backward passes."
        )

    def _text(self, radius: Any) -> str:
        in_levels = self.norm == "linf" and 0 < radius < math.inf
        return f"{radius * 255:.3g}/255" if in_levels else f"{radius:.3g}"


def find_minimal(evaluator: Evaluator, norm: str, *, keep_images: bool = True) -> MinimalRadii:
    """Look briefly towards each likely rival, then for longer towards the nearest."""
    norm, engine, samples = parse_norm(norm), evaluator.engine, evaluator.samples
    model = engine.model
    if model.randomized or any(check.name == "randomness" for check in evaluator.model_checks):
        raise InputError(
            "A random model has no smallest radius: near the boundary it is right on some draws "
            "and wrong on others. Evaluate it at fixed radii, with autoattack-rand."
        )
    model.require_gradient(engine.batch_size)
    threat = Threat(norm, samples.size ** (1 / ORDERS[norm]))  # Every image is within it.
    radii = np.where(evaluator.clean, np.inf, 0)
    adversarial = samples.stack(range(len(samples))) if keep_images else None
    done: list[Stage] = []
    forward = backward = 0
    for view in (view for view in (THROUGH, STRAIGHT) if view in model.gradient_modes):
        expected = np.ones(engine.clean.target_classes.shape)
        for stage in SEARCH:
            done.append(replace(stage, view=view))
            is_near = expected <= stage.reach * expected.min(1, keepdims=True)
            is_near &= evaluator.clean[:, None]
            jobs = AttackJobs.from_scores(expected, is_near, stage.attack.targets)
            for results in evaluator.get_results(done, threat, jobs, keep_images):
                forward += int(results.records["forward"].sum())
                backward += int(results.records["backward"].sum())
                results.update_target_margins(expected)
                nearer = results.select(results.records["radius"] < radii[results.indices])
                radii[nearer.indices] = nearer.records["radius"]
                if adversarial is not None:
                    adversarial[nearer.image_indices] = nearer.images
    stages = [{"name": stage.name, **stage.settings()} for stage in done]
    settings = {"norm": norm, "seed": int(engine.seed), "stages": stages}
    images = None if adversarial is None else samples.layout.restore(adversarial)
    return MinimalRadii(norm, radii, images, forward, backward, settings)
