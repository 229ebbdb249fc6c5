"""The Square attack (Andriushchenko et al., 2020): random search that needs no gradient.

Every image draws its own windows and signs, so its verdict does not depend on its neighbours.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from anf_jax.attacks.losses import margin
from anf_jax.attacks.protocol import Attack, Model, Probe, Task
from anf_jax.attacks.threat import TINY, fold_in, select

FIRST_AREA = 0.8
AREA_HALVES_AFTER = np.array([10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000])


class State(NamedTuple):
    x: Array
    margin: Array


@dataclass(frozen=True)
class Square(Attack):
    """`steps` queries. `rescale` fits the window schedule to them; AutoAttack leaves it off."""

    steps: int = 5000
    restarts: int = 1
    rescale: bool = False

    uses_gradients = False

    @property
    def length(self) -> int:
        return self.steps + 1

    @property
    def program(self) -> "Square":
        return Square()

    def numbers(self) -> np.ndarray:
        return np.array(10_000 / self.steps if self.rescale else 1, np.float32)

    def passes(self, classes: int) -> tuple[int, int]:
        return 1, 0

    def start(self, task: Task) -> State:
        ball = task.ball
        draw = _stripes if ball.norm == "linf" else partial(_tiles, ball.norm)
        delta = jax.vmap(partial(draw, ball.center.shape[1:]))(task.start_keys())
        delta = delta if ball.norm == "l1" else ball.radius * ball.unit(delta)
        x = ball.project(ball.center + delta)
        return State(x, jnp.full(len(x), jnp.inf))

    def step(self, model: Model, task: Task, state: State, step: Array) -> tuple[State, Probe]:
        ball, keys = task.ball, task.keys_at(step)
        query = (step - 1) * task.numbers
        area = FIRST_AREA / 2.0 ** (query[:, None] > AREA_HALVES_AFTER[None]).sum(1)
        change = _propose_linf if ball.norm == "linf" else partial(_propose_mass, ball.norm)
        propose = jax.vmap(change, (0, 0, 0, None))
        proposal = ball.project(
            ball.center + propose(state.x - ball.center, area, keys, ball.radius)
        )
        x = select(step == 0, state.x, proposal)
        tried = State(x, margin(model(x, fold_in(keys, 0)), task.labels))
        return select(tried.margin < state.margin, tried, state), Probe(*tried)


def _signs(key: Array, shape: tuple[int, ...]) -> Array:
    return jax.random.rademacher(key, shape, jnp.float32)


def _stripes(shape: tuple[int, ...], key: Array) -> Array:
    return jnp.broadcast_to(_signs(key, (1, *shape[1:])), shape)


def _window(shape: tuple[int, ...], side: Array, corner: Array) -> tuple[Array, Array, Array]:
    """Rows and columns counted from a window's corner, given in [0, 1)^2, and what lies inside."""
    rows, columns = (
        jnp.arange(extent) - (share * (extent - side + 1)).astype(jnp.int32)
        for extent, share in zip(shape[:2], corner, strict=True)
    )
    rows, columns = rows[:, None, None], columns[None, :, None]
    return rows, columns, (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)


def _side(shape: tuple[int, ...], area: Array) -> Array:
    return jnp.rint(jnp.sqrt(area * shape[0] * shape[1])).astype(jnp.int32)


def _propose_linf(delta: Array, area: Array, key: Array, radius: Array | float) -> Array:
    side = jnp.clip(_side(delta.shape, area), 1, min(delta.shape[:2]))
    draws = jax.random.uniform(key, (2 + delta.shape[2],))
    *_, inside = _window(delta.shape, side, draws[:2])
    return jnp.where(inside, jnp.where(draws[None, None, 2:] < 0.5, -radius, radius), delta)


def _propose_mass(norm: str, delta: Array, area: Array, key: Array, radius: Array | float) -> Array:
    """Move the perturbation's mass from one window into a fresh pattern in another."""
    side = jnp.minimum(jnp.maximum(_side(delta.shape, area), 3) | 1, min(delta.shape[:2]))
    draws, channels = jax.random.uniform(key, (5 + delta.shape[2],)), delta.shape[2]
    rows, columns, filled = _window(delta.shape, side, draws[:2])
    *_, emptied = _window(delta.shape, side, draws[2:4])
    pattern = partial(_pattern, side=side, largest=max(delta.shape[:2]), norm=norm)
    fresh = jnp.where(draws[4] < 0.5, pattern(rows, columns), pattern(columns, rows))

    fresh = jnp.where(draws[None, None, 5:] < 0.5, -fresh, fresh)
    fresh = _unit_channels(fresh + _unit_channels(delta * filled, norm), norm)
    mass = jnp.abs if norm == "l1" else jnp.square
    spare = jnp.maximum(mass(radius) - mass(delta).sum(), 0) / channels
    freed = mass(delta * (filled | emptied)).sum((0, 1), keepdims=True)
    if norm == "l1":  # Too much mass, on purpose: projecting it makes the perturbation sparse.
        return jnp.where(filled, fresh * (spare + freed) * channels, delta * ~emptied)
    delta = jnp.where(filled, fresh * jnp.sqrt(spare + freed), delta * ~emptied)
    return radius * delta / (TINY + jnp.sqrt(jnp.square(delta).sum()))


def _tiles(norm: str, shape: tuple[int, ...], key: Array) -> Array:
    """A centred grid of patterns, each turned and signed at random."""
    side = max(min(shape[:2]) // 5, 1)
    counts = (shape[0] // side, shape[1] // side)
    turn_key, sign_key = jax.random.split(key)
    cells = jnp.arange(side)
    pattern = _pattern(cells[:, None, None], cells[None, :, None], jnp.asarray(side), side, norm)
    turned = jax.random.bernoulli(turn_key, shape=(*counts, 1, 1, 1))
    tiles = jnp.where(turned, pattern.swapaxes(0, 1)[None, None], pattern[None, None])
    tiles = (tiles * _signs(sign_key, (*counts, 1, 1, shape[2]))).swapaxes(1, 2)
    grid = tiles.reshape(counts[0] * side, counts[1] * side, shape[2])
    spare = [extent % side for extent in shape[:2]]
    return jnp.pad(grid, [*((rest // 2, rest - rest // 2) for rest in spare), (0, 0)])


def _pattern(rows: Array, columns: Array, side: Array, largest: int, norm: str = "l2") -> Array:
    """A unit-norm square of a positive bump above a negative one, and zero outside it."""
    rings = 1 / np.arange(1, largest + 2) ** (4 if norm == "l1" else 2)
    partial_sums = jnp.asarray(np.cumsum([0, *rings]), jnp.float32)

    def bump(rows: Array, height: Array) -> Array:
        ring = jnp.maximum(jnp.abs(rows - height // 2), jnp.abs(columns - side // 2))
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < side)
        return _unit_channels(
            jnp.where(inside, partial_sums[side // 2 + 1] - partial_sums[ring], 0), norm
        )

    half = side // 2
    return _unit_channels(bump(rows, half) - bump(rows - half, side - half), norm)


def _unit_channels(x: Array, norm: str) -> Array:
    if norm == "l1":
        return x / (TINY + jnp.abs(x).sum((0, 1), keepdims=True))
    return x / (TINY + jnp.sqrt(jnp.square(x).sum((0, 1), keepdims=True)))
