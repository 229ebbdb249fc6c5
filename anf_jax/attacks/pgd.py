"""Projected gradient descent (Madry et al., 2018), and FGSM as its one-step case."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from anf_jax.attacks.losses import cross_entropy, log_odds
from anf_jax.attacks.protocol import Attack, Model, Probe, Task, measure
from anf_jax.attacks.threat import Ball


@dataclass(frozen=True)
class PGD(Attack):
    """Steps of `step_share` radii, or of `step_size`. With `last_iterate` it is Foolbox's.

    With `anneal` the step falls linearly to zero: a constant one circles the optimum.
    """

    steps: int = 40
    step_share: float = 0.25
    anneal: bool = False
    random_start: bool = True
    last_iterate: bool = False
    restarts: int = 1
    eot: int = 1
    step_size: float | None = None

    @property
    def length(self) -> int:
        # Keeping the best iterate takes one more pass, to see the last.
        return self.steps + (not self.last_iterate)

    def passes(self, classes: int) -> tuple[int, int]:
        return self.eot, self.eot

    def start(self, task: Task) -> Array:
        return task.ball.random_inside(task.start_keys()) if self.random_start else task.ball.center

    def step(self, model: Model, task: Task, state: Array, step: Array) -> tuple[Array, Probe]:
        _, probe = measure(model, lambda z: self.loss(z, task.labels), task, state, step, self.eot)
        assert probe.gradient is not None
        share = self.step_share * (1 - step / self.steps if self.anneal else 1)
        size = share * task.ball.radius if self.step_size is None else self.step_size
        moved = task.ball.advance(state, probe.gradient, size)
        return moved, probe._replace(images=moved) if self.last_iterate else probe

    def loss(self, outputs: Array, labels: Array) -> Array:
        return (cross_entropy if self.last_iterate else log_odds)(outputs, labels)


FGSM = PGD(steps=1, step_share=1.0, random_start=False, last_iterate=True)


class _OnAnyLoss(PGD):
    def loss(self, outputs: Array, labels: Array) -> Array:
        return outputs[:, 0]


def ascend(
    loss: Callable[[Array], Array], start: Array, ball: Ball, steps: int, step_size: float
) -> Array:
    """Run PGD to its end on any per-image loss, as training and the counter-attack do.

    Returns the path, (steps + 1, N, H, W, C), cut from the gradient.
    """
    start, ball = lax.stop_gradient((start, ball))
    attack, zeros = _OnAnyLoss(steps, step_size=step_size), jnp.zeros(len(start), jnp.int32)
    task = Task(ball, zeros, zeros, zeros, jnp.broadcast_to(jax.random.key(0), zeros.shape))

    def step(x: Array, _: None) -> tuple[Array, Array]:
        return attack.step(lambda x, keys: loss(x)[:, None], task, x, zeros)[0], x

    end, path = lax.scan(step, start, length=steps)
    return lax.stop_gradient(jnp.concatenate([path, end[None]]))
