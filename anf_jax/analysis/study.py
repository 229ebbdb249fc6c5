"""What every analysis is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from anf_jax.config.settings import Settings
from anf_jax.data.dataset import Split
from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.suites import single_stage
from anf_jax.radii import Threat

Arrays = dict[str, np.ndarray]


class Plan(NamedTuple):
    """The arrays depend on the model, `images` and `settings`. An `obstacle` prevents them."""

    images: Split
    settings: dict[str, Any]
    compute: Callable[[], Arrays]
    through_defense: bool = False
    obstacle: str = ""


@dataclass(frozen=True)
class Study:
    settings: Settings
    bare: Any
    defended: Any
    images: Split

    def evaluator(self, model: Any, images: Split) -> Evaluator:
        options: Any = {"seed": self.settings.seed, "batch_size": self.settings.eval.batch_size}
        return Evaluator(model, Samples(images, images.labels), **options)

    def attacked(self, model: Any, images: Split, eps: float, attack: str = "") -> np.ndarray:
        """Clean and attacked pixels, stacked. Every image is attacked to the end, right or not."""
        pairs = np.empty((2, len(images), *images.framing.shape), np.float32)
        stage = single_stage(attack or self.settings.analysis.attack)
        for batch in self.evaluator(model, images).attack_all(stage, Threat("linf", eps)):
            pairs[:, batch.indices] = batch.clean, batch.attacked
        return pairs

    def depends_on(self, **settings: Any) -> dict[str, Any]:
        """These, with the attack and the seed."""
        return {"attack": self.settings.analysis.attack, **settings, "seed": self.settings.seed}
