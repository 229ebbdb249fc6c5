"""Black-box transfer: how each model fares on the images that were made against each other one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.suites import single_stage
from anf_jax.radii import Threat


@dataclass(frozen=True)
class Transfer:
    """`robust[source, target]` has the target's verdicts. The diagonal is white-box."""

    names: tuple[str, ...]
    attack: str
    threat: Threat
    robust: np.ndarray = field(repr=False)

    @property
    def accuracy(self) -> np.ndarray:
        return self.robust.mean(2)


def transfer(evaluators: Mapping[str, Evaluator], attack: str, threat: Threat) -> Transfer:
    """Each source is attacked to the end, since a barely adversarial image seldom transfers."""
    targets = list(evaluators.values())
    robust = np.array([[target.clean for target in targets]] * len(targets))
    for row, source in zip(robust, targets, strict=True):
        for batch in source.attack_all(single_stage(attack, threat.norm), threat):
            for verdicts, target in zip(row, targets, strict=True):
                _, margins = target.engine.compute_verified_logits(batch.attacked, batch.indices)
                verdicts[batch.indices] &= margins > 0
    return Transfer(tuple(evaluators), attack, threat, robust)
