"""What one evaluation has found so far, for each image."""

from dataclasses import dataclass, field

import numpy as np

from anf_jax.evaluation.engine.results import SampleResults
from anf_jax.evaluation.report import StageResult
from anf_jax.evaluation.suites import Stage
from anf_jax.radii import Threat


@dataclass
class EvaluationState:
    """`margin` and `target_margins` are each image's lowest so far.

    `by_gradient` is the lowest margin that gradient attacks reached or predicted. The programs of
    `uncompiled` stages are compiled together, when the first of them has work to do.
    """

    threat: Threat
    margin: np.ndarray
    by_gradient: np.ndarray
    target_margins: np.ndarray
    draw_accuracy: np.ndarray
    broken_by: np.ndarray
    adversarial: np.ndarray | None
    still_improving: np.ndarray
    has_invalid_gradient: np.ndarray
    uncompiled: list[Stage]
    done: list[Stage] = field(default_factory=list)
    results: list[StageResult] = field(default_factory=list)

    def accumulate_results(self, stage: Stage, results: SampleResults) -> None:
        records, indices = results.records, results.indices
        self.has_invalid_gradient[indices] |= (
            records["zero_gradient"] | records["non_finite_gradient"]
        )
        if stage.attack.uses_gradients:
            predicted = np.minimum(records["margin"], records["target_margins"].min(1))
            self.by_gradient[indices] = np.minimum(self.by_gradient[indices], predicted)
        broken = results.select((records["margin"] <= 0) & (self.margin[indices] > 0))
        self.broken_by[broken.indices] = stage.name
        if self.adversarial is not None:
            self.adversarial[broken.image_indices] = broken.images
        self.margin[indices] = np.minimum(self.margin[indices], records["margin"])
        self.draw_accuracy[indices] = np.minimum(
            self.draw_accuracy[indices], records["draw_accuracy"]
        )
        results.update_target_margins(self.target_margins)
        if stage.is_iterative:
            self.still_improving[indices] = records["still_improving"]
