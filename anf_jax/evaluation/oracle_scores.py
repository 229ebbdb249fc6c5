"""Scores of the oracles, which see the clean image and so cannot use the engine's verifier."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from anf_jax.attacks.losses import margin
from anf_jax.defenses.oracles import Oracle, OracleLogits
from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.suites import Stage
from anf_jax.kernels.switch import accelerated
from anf_jax.radii import Threat
from anf_jax.runtime.precision import Precision, use_precision


def oracle_verdicts(
    oracle: Oracle, bare: Evaluator, stage: Stage, threat: Threat
) -> dict[str, np.ndarray]:
    """Whether each image is right, for each of `OracleLogits`. As in the paper, an attacked image
    counts even if the clean one is wrong, which is how robust accuracy can exceed clean.
    """
    verdicts = np.zeros((len(bare.clean), len(OracleLogits._fields)), bool)
    for batch in bare.attack_all(stage, threat):
        arrays = batch.clean, batch.attacked, bare.samples.labels[batch.indices]
        verdicts[batch.indices] = bare.engine.map_batches(partial(_check_logits, oracle), *arrays)
    return dict(zip(OracleLogits._fields, verdicts.T, strict=True))


@jax.jit
def _check_logits(oracle: Oracle, clean: Array, attacked: Array, labels: Array) -> Array:
    with use_precision(Precision.FLOAT32):
        all_logits = accelerated(oracle.consult)(clean, attacked)
    return jnp.stack([margin(logits, labels) > 0 for logits in all_logits], 1)
