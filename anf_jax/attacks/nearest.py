"""The nearest image of a rival class: projected ascent in a ball whose radius tracks the boundary.

Like FMN (Pintor et al., 2021) it adapts the radius as it climbs, but by Newton's method: the lead
falls with the radius at the rate of the gradient's dual norm.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from anf_jax.attacks.losses import targeted_margin
from anf_jax.attacks.protocol import Attack, Model, Probe, Task, measure
from anf_jax.attacks.threat import DUAL, Ball, length, per_image, room, select, spread_move

OVERSHOOT = 0.02  # Of a step, so that the iterates settle just beyond the boundary.
LEEWAY = 10  # The radius changes by at most this many steps, and at most twofold.
BLIND_START = 1 / 64  # Of the largest radius, where there is no gradient to estimate one.
MEMORY = 0.9
L1_STRIDE = 0.4


class State(NamedTuple):
    x: Array
    radius: Array
    power: Array  # Each pixel's recent squared gradient.
    noise: Array


@dataclass(frozen=True)
class Nearest(Attack):
    """Steps fall from `first_share` to `last_share` of the radius, along a cosine.

    Its `gap` is the radius at which it ended. Restarts after the first set off at random.
    """

    steps: int = 100
    restarts: int = 1
    targets: int = 1
    first_share: float = 5.0
    last_share: float = 0.005

    minimal = True

    @property
    def program(self) -> "Nearest":
        return Nearest()

    def numbers(self) -> np.ndarray:
        return np.array([self.steps, self.first_share, self.last_share], np.float32)

    def passes(self, classes: int) -> tuple[int, int]:
        return 1, 1

    def start(self, task: Task) -> State:
        clean = task.ball.center
        noise = task.ball.noise(task.start_keys())
        return State(clean, jnp.zeros(len(clean)), jnp.zeros_like(clean), noise)

    def step(self, model: Model, task: Task, state: State, step: Array) -> tuple[State, Probe]:
        ball, x, first = task.ball, state.x, step == 0
        loss, probe = measure(
            model, lambda z: targeted_margin(z, task.labels, task.targets), task, x, step
        )
        assert probe.gradient is not None
        gradient = jnp.where(jnp.isfinite(probe.gradient), probe.gradient, 0)
        slope = length(gradient * (room(x, gradient) > 0), DUAL[ball.norm])
        steps, first_share, last_share = task.numbers
        ahead = (1 + jnp.cos(jnp.pi * jnp.minimum(step / (steps - 2), 1))) / 2
        share = last_share + (first_share - last_share) * ahead**2

        wrong, informed = probe.margin <= 0, (slope > 0) & jnp.isfinite(loss)
        to_go = jnp.where(informed, -loss / slope, jnp.where(wrong, -jnp.inf, jnp.inf))
        leeway = 1 + jnp.minimum(LEEWAY * share, 1)
        radius = state.radius * (1 + OVERSHOOT * share) + to_go
        radius = jnp.clip(radius, state.radius / leeway, state.radius * leeway)
        radius = jnp.where(first, jnp.where(informed, to_go, BLIND_START * ball.radius), radius)
        ball = replace(ball, radius=jnp.clip(radius, 1e-7 * ball.radius, ball.radius))

        lost = ~gradient.any((1, 2, 3)) & (first | ~wrong) | first & (task.restart > 0)
        gradient = replace(ball, norm="l2").unit(select(lost, state.noise, gradient))
        power = select(first, gradient**2, MEMORY * state.power + (1 - MEMORY) * gradient**2)
        stretch = jnp.where(first, 0, ball.radius / state.radius)
        x = ball.center + per_image(stretch, x) * (x - ball.center)
        x = ball.project(x + per_image(share, x) * _stride(ball, state.x, gradient, power))

        distance = jnp.where(wrong, length(state.x - ball.center, ball.norm), jnp.inf)
        gap = jnp.where(step == steps - 1, ball.radius, jnp.inf)
        noise = jnp.roll(state.noise.reshape(len(x), -1), 1, 1)  # As good as a new draw.
        state = State(x, jnp.asarray(ball.radius), power, noise.reshape(x.shape))
        return state, probe._replace(margin=distance, gap=gap)


def _stride(ball: Ball, x: Array, gradient: Array, power: Array) -> Array:
    """A step of one radius. It keeps the gradient's proportions, to settle in a ReLU's crease."""
    radius = per_image(jnp.asarray(ball.radius), x)
    if ball.norm == "linf":
        return radius * gradient / jnp.sqrt(jnp.where(power > 0, power, 1))
    if ball.norm == "l2":
        return radius * ball.unit(gradient * (room(x, gradient) > 0))
    return spread_move(x, gradient, L1_STRIDE * jnp.minimum(ball.radius, 1))
