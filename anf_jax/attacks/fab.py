"""FAB (Croce and Hein, 2020): walk along the linearised decision boundary towards the image.

It seeks the smallest perturbation, so its iterates leave the ball; only those inside count.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from anf_jax.attacks.losses import logit_of, margin, targeted_margin
from anf_jax.attacks.protocol import Attack, Model, Probe, Task, measure
from anf_jax.attacks.threat import DUAL, TINY, greedy_move, length, per_image, select

LARGEST_BIAS = 0.1  # alpha_max
OVERSHOOT = 1.05  # eta
PULL_BACK = 0.9  # beta


@dataclass(frozen=True)
class FAB(Attack):
    """With `targets` it aims at each top rival; without, at the nearest of all the boundaries."""

    steps: int = 100
    restarts: int = 1
    targets: int = 0

    def passes(self, classes: int) -> tuple[int, int]:
        return 2, 1 if self.targets else classes - 1

    def start(self, task: Task) -> Array:
        return select(
            task.restart > 0, task.ball.random_at(task.start_keys(), 0.5), task.ball.center
        )

    def step(self, model: Model, task: Task, state: Array, step: Array) -> tuple[Array, Probe]:
        x, clean, norm = state, task.ball.center, task.ball.norm
        gap, gradient = self._boundary(model, task, x, step)
        normal = jnp.where(jnp.isfinite(gradient), gradient, 0)
        gap_at_clean = gap + (normal * (clean - x)).sum((1, 2, 3))
        from_here = move_to_plane(x, normal, gap, norm)
        from_clean = move_to_plane(clean, normal, gap_at_clean, norm)

        near, far = (jnp.maximum(length(move, norm), 1e-8) for move in (from_here, from_clean))
        bias = per_image(jnp.minimum(near / (near + far), LARGEST_BIAS), x)
        x = (1 - bias) * (x + OVERSHOOT * from_here) + bias * (clean + OVERSHOOT * from_clean)
        x = jnp.clip(x, 0, 1)

        margins = margin(model(x, task.keys_at(step)), task.labels)
        inside = length(x - clean, norm) <= task.ball.radius
        probe = Probe(x, jnp.where(inside, margins, jnp.inf), gradient)
        return select(margins <= 0, clean + PULL_BACK * (x - clean), x), probe

    def _boundary(self, model: Model, task: Task, x: Array, step: Array) -> tuple[Array, Array]:
        """A rival's lead over the true class, and its gradient."""
        if self.targets:
            gap, probe = measure(
                model, lambda z: targeted_margin(z, task.labels, task.targets), task, x, step
            )
            assert probe.gradient is not None
            return gap, probe.gradient

        logits, pull_back = jax.vjp(lambda x: model(x, task.keys_at(step)), x)
        classes = logits.shape[1]

        def keep_nearest(offset: Array, nearest: tuple[Array, ...]) -> tuple[Array, ...]:
            rival = (task.labels + offset) % classes
            gap = logit_of(logits, rival) - logit_of(logits, task.labels)
            (normal,) = pull_back(
                jax.nn.one_hot(rival, classes) - jax.nn.one_hot(task.labels, classes)
            )
            distance = jnp.abs(gap) / (TINY + length(normal, DUAL[task.ball.norm]))
            return select((offset == 1) | (distance < nearest[0]), (distance, gap, normal), nearest)

        zeros = jnp.zeros(len(x))
        _, gap, normal = lax.fori_loop(1, classes, keep_nearest, (zeros, zeros, jnp.zeros_like(x)))
        return gap, normal


def move_to_plane(x: Array, normal: Array, gap: Array, norm: str) -> Array:
    """The shortest move d with gap + normal . d = 0 that stays in [0, 1], or the nearest corner.

    Each pixel moves at its own rate until it meets the box, so the gap closed is a concave,
    piecewise-linear function of the time moved. Newton's method finds its root exactly in a few
    rounds, where the original sorts the pixels. In L1 the steepest pixels go all the way instead.
    """
    if norm == "l1":
        return greedy_move(x, -per_image(jnp.sign(gap), x) * normal, jnp.abs(gap), jnp.abs(normal))
    scale = jnp.maximum(length(normal, "linf"), jnp.finfo(x.dtype).tiny)
    normal = (normal * per_image(jnp.sign(gap) / scale, normal)).reshape(len(x), -1)
    gap, pixels = jnp.abs(gap) / scale, x.reshape(len(x), -1)
    weight = jnp.abs(normal)
    room = jnp.where(normal > 0, pixels, 1 - pixels)
    rate = jnp.sign(weight) if norm == "linf" else weight

    def improve(times: tuple[Array, Array]) -> tuple[Array, Array]:
        time, _ = times
        free = time[:, None] * rate < room
        closed = jnp.where(free, 0, weight * room).sum(1)
        slope = jnp.where(free, weight * rate, 0).sum(1)
        return jnp.where(slope > 0, jnp.maximum(time, (gap - closed) / slope), time), time

    zeros = jnp.zeros(len(x))
    time, _ = lax.while_loop(lambda times: (times[0] > times[1]).any(), improve, (zeros, zeros - 1))
    return (-jnp.sign(normal) * jnp.fmin(time[:, None] * rate, room)).reshape(x.shape)
