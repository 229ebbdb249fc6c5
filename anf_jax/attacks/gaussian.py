"""Gaussian noise: a corruption that never looks at the model."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from anf_jax.attacks.protocol import Attack, Model, Probe, Task


@dataclass(frozen=True)
class Gaussian(Attack):
    """One draw of deviation `sigma` a pixel; without one, of the radius's own size."""

    sigma: float | None = None
    restarts: int = 1

    steps = 1
    last_iterate = True
    uses_gradients = False

    def passes(self, classes: int) -> tuple[int, int]:
        return 0, 0

    def start(self, task: Task) -> Array:
        ball = task.ball
        shape = ball.center.shape[1:]
        noise = jax.vmap(lambda key: jax.random.normal(key, shape))(task.start_keys())
        sigma = ball.radius if self.sigma is None else self.sigma
        return ball.project(ball.center + sigma * noise)

    def step(self, model: Model, task: Task, state: Array, step: Array) -> tuple[Array, Probe]:
        return state, Probe(state, jnp.full(len(state), jnp.inf))
