from dataclasses import replace
from unittest.mock import Mock

import jax.numpy as jnp
import pytest

from anf_jax.runtime.cluster import ALONE
from anf_jax.training.checkpoints import CheckpointQueue
from anf_jax.training.step import TrainState


@pytest.mark.parametrize(
    ("min_seconds", "scores", "expected_steps"),
    [
        (0, [0.1, 0.5, 0.2, 0.3], [1, 2, 3, 4]),
        (3600, [0.1, 0.2, 0.5, 0.4, 0.3], [1, 3, 5]),
        (3600, [0.1, 0.5, 0.5, 0.2], [1, 3, 4]),
        (3600, [0.1, 0.2, 0.3], [1, 3]),
        (3600, [None, None, None], [1, 3]),
    ],
)
def test_the_queue_writes_the_first_the_best_and_the_latest(min_seconds, scores, expected_steps):
    checkpoints, history, saved = Mock(), [], []
    checkpoints.save = lambda step, weights, history, *_: saved.append(
        (step, float(weights), len(history))
    )
    queue = CheckpointQueue(checkpoints, min_seconds, ALONE)
    for step, score in enumerate(scores, 1):
        state = replace(TrainState(*[None] * 6), step=jnp.int32(step), variables=jnp.float32(step))
        history.append({"epoch": step})
        queue.add(state, history, score)
        state.variables.delete()  # As the next step does.
    queue.close()
    assert saved == [(step, step, step) for step in expected_steps]
