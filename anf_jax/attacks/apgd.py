"""Auto-PGD (Croce and Hein, 2020): momentum, and a step that halves when progress stalls.

In L1 (Croce and Hein, 2021) it has no momentum, and takes sparse steps whose sparsity it adapts.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anf_jax.attacks import losses
from anf_jax.attacks.protocol import Attack, Model, Probe, Task, measure
from anf_jax.attacks.threat import Ball, length, per_image, ration, select, spread_move

MOMENTUM = 0.25
RISING_SHARE = 0.75
MOST_CHECKPOINTS = 48
LOSSES = ("ce", "dlr", "targeted dlr", "targeted margin")
SPARSER = 0.95  # A best point with under this share of the last one's pixels restarts the step.
SPARSE_DECAY = 1.5
BRIEF_STRIDE = 3  # Times the pixel range, for the steepest pixel at the first step.


class Point(NamedTuple):
    loss: Array
    x: Array
    gradient: Array


class State(NamedTuple):
    x: Array
    previous: Array
    best: Point
    step_size: Array
    halved: Array
    rises: Array
    last_loss: Array
    checkpoint_loss: Array


class SparseState(NamedTuple):
    x: Array
    best: Point
    step_size: Array
    moving: Array  # How many pixels a step moves.
    changed: Array  # How many the best point had changed at the last review.


class Numbers(NamedTuple):
    """In L1, `narrowings` are the steps that begin at twice and at once the radius."""

    loss: np.ndarray
    checkpoints: np.ndarray
    narrowings: np.ndarray
    review_every: np.ndarray
    steps: np.ndarray


@dataclass(frozen=True)
class APGD(Attack):
    """`loss` is `ce`, `dlr` or `margin`. With `targets`, the last two aim at each top rival.

    With no steps, the `margin` loss only estimates what they would reach, from one gradient.
    With `large_radii`, in L1, 30% of the steps are at three times the radius and 30% at twice.
    """

    loss: str = "ce"
    steps: int = 100
    restarts: int = 1
    targets: int = 0
    eot: int = 1
    large_radii: bool | None = None

    @property
    def length(self) -> int:
        return self.steps + (3 if self._wide_steps else 1)  # Each radius looks at its start.

    @property
    def _wide_steps(self) -> int:
        return min(math.ceil(0.3 * self.steps), self.steps // 3) if self.large_radii else 0

    @property
    def program(self) -> "APGD":
        return APGD(eot=self.eot)

    def numbers(self) -> Numbers:
        loss = f"targeted {self.loss}" if self.targets else self.loss
        steps = checkpoints(self.steps)
        padded = np.pad(np.array([0, *steps], np.int32), (0, MOST_CHECKPOINTS - len(steps)))
        wide = self._wide_steps
        narrowings = (wide + 1, 2 * wide + 2) if wide else (0, 0)
        review_every = max(int(0.04 * self.steps), 1)
        numbers = LOSSES.index(loss), padded, narrowings, review_every, self.steps
        return Numbers(*(np.array(number, np.int32) for number in numbers))

    def passes(self, classes: int) -> tuple[int, int]:
        return self.eot, self.eot

    def start(self, task: Task) -> State | SparseState:
        if task.ball.norm == "l1":
            return _sparse_start(task)
        x = task.ball.random_at(task.start_keys(), 1.0)
        zeros = jnp.zeros(len(x))
        return State(
            x=x,
            previous=x,
            best=Point(zeros, x, jnp.zeros_like(x)),
            step_size=zeros + 2 * task.ball.radius,
            halved=zeros == 0,
            rises=zeros,
            # The original compares the first step's loss with 0, which is -inf in log-odds.
            last_loss=zeros - jnp.where(task.numbers.loss == 0, jnp.inf, 0),
            checkpoint_loss=zeros,
        )

    def step(self, model: Model, task: Task, state: Any, step: Array) -> tuple[Any, Probe]:
        loss, probe = measure(model, lambda z: self._loss(z, task), task, state.x, step, self.eot)
        assert probe.gradient is not None
        ball, here = task.ball, Point(loss, state.x, probe.gradient)
        corner = ball.advance(ball.center, probe.gradient, ball.radius)
        estimating = task.numbers.checkpoints[1] == 0
        in_sight = (probe.gradient * (corner - state.x)).sum((1, 2, 3)) * estimating
        gap = jnp.where(task.numbers.loss == 3, -loss - in_sight, jnp.inf)
        if ball.norm != "l1":
            return _momentum_step(task, state, here, step), probe._replace(gap=gap)
        inside = step >= task.numbers.narrowings[1]
        margin, gap = (jnp.where(inside, value, jnp.inf) for value in (probe.margin, gap))
        state = lax.cond(_is_brief(task), _brief_step, _sparse_step, task, state, here, step)
        return state, probe._replace(margin=margin, gap=gap)

    def _loss(self, logits: Array, task: Task) -> Array:
        choices = (
            lambda: losses.log_odds(logits, task.labels),
            lambda: losses.dlr(logits, task.labels),
            lambda: losses.targeted_dlr(logits, task.labels, task.targets),
            lambda: losses.targeted_margin(logits, task.labels, task.targets),
        )
        return lax.switch(task.numbers.loss, choices)


def _momentum_step(task: Task, state: State, here: Point, step: Array) -> State:
    loss, first = here.loss, step == 0
    best = select(first | (loss > state.best.loss), here, state.best)
    rises = state.rises + (~first & (loss > state.last_loss))

    ends = task.numbers.checkpoints
    window = ((step[:, None] == ends[None, 1:]) * jnp.diff(ends).clip(0)[None]).sum(1)
    checkpoint = window > 0
    stalled = ~state.halved & (best.loss <= state.checkpoint_loss)
    halve = checkpoint & ((rises <= RISING_SHARE * window) | stalled)
    step_size = jnp.where(halve, state.step_size / 2, state.step_size)
    _, x, gradient = select(halve, best, here)

    momentum = per_image(jnp.where(first, 0, MOMENTUM), x)
    ahead = task.ball.advance(x, gradient, step_size)
    moved = x + (1 - momentum) * (ahead - x) + momentum * (x - state.previous)
    return State(
        x=task.ball.project(moved),
        previous=x,
        best=best,
        step_size=step_size,
        halved=jnp.where(checkpoint, halve, state.halved),
        rises=jnp.where(checkpoint, 0, rises),
        last_loss=jnp.where(first, state.last_loss, loss),
        checkpoint_loss=jnp.where(first | checkpoint, best.loss, state.checkpoint_loss),
    )


def _is_brief(task: Task) -> Array:
    """In L1 a random start is a few bright spikes, whose gradient says little of the image's, and
    sparsity takes dozens of steps to adapt. So the targeted margin, which is for estimates and
    short runs, starts at the image and follows the whole gradient.
    """
    return task.numbers.loss == 3


def _ball_at(task: Task, step: Array) -> Ball:
    width = 1 + (step[:, None] < task.numbers.narrowings[None]).sum(1)
    return replace(task.ball, radius=width * task.ball.radius)


def _sparse_start(task: Task) -> SparseState:
    center = task.ball.center
    noise = jax.vmap(lambda key: jax.random.normal(key, center.shape[1:]))(task.start_keys())
    x, zeros = _ball_at(task, 0 * task.restart).project(center + noise), jnp.zeros(len(center))
    x = select(_is_brief(task) & (task.restart == 0), center, x)
    return SparseState(x, Point(zeros, x, jnp.zeros_like(x)), zeros, zeros, zeros)


def _brief_step(task: Task, state: SparseState, here: Point, step: Array) -> SparseState:
    gradient = jnp.where(jnp.isfinite(here.gradient), here.gradient, 0)
    left = 1 - step / jnp.maximum(task.numbers.steps, 1)
    most = BRIEF_STRIDE * left**2 * jnp.minimum(task.ball.radius, 1)
    return state._replace(x=task.ball.project(here.x + spread_move(here.x, gradient, most)))


def _sparse_step(task: Task, state: SparseState, here: Point, step: Array) -> SparseState:
    ball, narrowings = _ball_at(task, step), task.numbers.narrowings[None]
    age = step - jnp.where(step[:, None] >= narrowings, narrowings, 0).max(1)
    first, review = age == 0, age % task.numbers.review_every == 0
    best = select(first | (here.loss > state.best.loss), here, state.best)
    changed = length(best.x != ball.center, "l1").astype(jnp.float32)
    afresh = first | review & (changed < SPARSER * state.changed)
    decayed = jnp.maximum(state.step_size / SPARSE_DECAY, ball.radius / 10)
    step_size = jnp.where(afresh, ball.radius, jnp.where(review, decayed, state.step_size))
    moving = jnp.where(review, changed / SPARSE_DECAY, state.moving)
    changed = jnp.where(review, changed, state.changed)
    # Without wide radii to find a sparse start, the original begins with a fifth of the pixels.
    cold, pixels = first & (narrowings[0, 0] == 0), ball.center[0].size
    moving, changed = jnp.where(cold, pixels / 5, moving), jnp.where(cold, pixels, changed)

    _, x, gradient = select(afresh, best, here)
    gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
    merit = jnp.abs(gradient)
    chosen = ration(lambda level: 1.0 * (merit > level), merit, jnp.maximum(jnp.ceil(moving), 1))
    moved = x + per_image(step_size, x) * ball.unit(jnp.sign(gradient) * chosen)
    narrowing = (step[:, None] + 1 == narrowings).any(1)
    x = _ball_at(task, step + 1).project(select(narrowing, best.x, moved))
    return SparseState(x, best, step_size, moving, changed)


def checkpoints(steps: int) -> list[int]:
    """The steps at which progress is reviewed. The windows between them grow shorter."""
    window, shrink, shortest = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    ends = [window]
    while ends[-1] <= steps:
        window = max(window - shrink, shortest)
        ends.append(ends[-1] + window)
    return ends[:-1]
