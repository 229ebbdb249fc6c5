"""What an attack is: a start and a step over a batch whose images are each at their own step.

An attack knows nothing of networks or data sets. The engine owns the loop, so it can replace a
broken image by a fresh one without changing a shape.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from anf_jax.attacks.losses import margin
from anf_jax.attacks.threat import Ball, fold_in

# (images, one key per image) -> logits. Only a randomised model uses the keys.
Model = Callable[[Array, Array], Array]
MOST_TARGETS = 9


class Task(NamedTuple):
    """One run on each image of a batch. `targets` matter to targeted attacks only."""

    ball: Ball
    labels: Array
    targets: Array
    restart: Array
    keys: Array
    numbers: Any = None

    def keys_at(self, step: Array) -> Array:
        return fold_in(self.keys, step + 1)

    def start_keys(self) -> Array:
        return fold_in(self.keys, 0)


class Probe(NamedTuple):
    """A step's candidate images, their margins (infinite if not known), and its gradient.

    A targeted attack may add the `gap`: the lead over its target that it reached, or expects to.
    """

    images: Array
    margin: Array
    gradient: Array | None = None
    gap: Array | None = None


class Attack(ABC):
    """Subclasses are frozen dataclasses of settings. With `targets`, each restart tries each."""

    steps: int
    restarts: int = 1
    targets: int = 0
    # Whether only the last candidate counts, as in Foolbox, or the most damaging one.
    last_iterate: bool = False
    uses_gradients: ClassVar[bool] = True
    # Whether it seeks the nearest wrong image. If so, its probes give distances for margins.
    minimal: ClassVar[bool] = False

    @property
    def length(self) -> int:
        """Calls of `step` in a whole run."""
        return self.steps

    @property
    def program(self) -> "Attack":
        """Attacks with one program are compiled once. They differ only in `task.numbers`."""
        return self

    def numbers(self) -> Any:
        return None

    @abstractmethod
    def passes(self, classes: int) -> tuple[int, int]:
        """Forward and backward passes in one call of `step`."""

    @abstractmethod
    def start(self, task: Task) -> Any:
        """The state before any pass: a pytree of (N, ...) arrays."""

    @abstractmethod
    def step(self, model: Model, task: Task, state: Any, step: Array) -> tuple[Any, Probe]: ...


def measure(
    model: Model, loss: Callable[[Array], Array], task: Task, x: Array, step: Array, draws: int = 1
) -> tuple[Array, Probe]:
    """The loss, margin and loss gradient at x, averaged over `draws` of a randomised model."""

    def once(draw: Array | int) -> tuple[Array, Array, Array]:
        keys = fold_in(task.keys_at(step), draw)
        logits, pull_back = jax.vjp(lambda x: model(x, keys), x)
        (gradient,) = pull_back(jax.grad(lambda logits: loss(logits).sum())(logits))
        return loss(logits), margin(logits, task.labels), gradient

    if draws == 1:
        losses, margins, gradient = once(0)
    else:
        losses, margins, gradient = (values.mean(0) for values in lax.map(once, jnp.arange(draws)))
    return losses, Probe(x, margins, gradient)
