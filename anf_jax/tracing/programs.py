"""A user's function as a program and its weights, traced afresh so that nothing is ever stale."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.tree_util import Partial

from anf_jax.keys import content_key

_serial = count()


@dataclass(frozen=True)
class Program:
    """Programs with one key do the same arithmetic, so JAX compiles only the first of them."""

    key: Any
    jaxpr: Jaxpr = field(compare=False)

    def __call__(self, weights: list[Array], *arguments: Array) -> Array:
        return jax.core.eval_jaxpr(self.jaxpr, weights, *arguments)[0]


def traced(function: Callable[..., Array], key: Any, *arguments: Any) -> Partial:
    """Without a key, the program is shared with no other."""
    closed = jax.make_jaxpr(lambda *arguments: function(*arguments))(*arguments)
    program = Program(key or next(_serial), closed.jaxpr)
    return Partial(program, [jnp.asarray(weight) for weight in closed.consts])


def program_key(jaxpr: Jaxpr) -> tuple[str, bool]:
    """A digest of the operations, and whether they hide some in a callback to Python."""
    names: dict[Any, int] = {}
    seen: dict[int, str] = {}
    primitives: set[str] = set()

    def operations(item: Jaxpr) -> str:
        if id(item) not in seen:
            primitives.update(step.primitive.name for step in item.eqns)
            steps = [
                (step.primitive.name, step.invars, step.outvars, list(step.params.values()))
                for step in item.eqns
            ]
            parts = [item.constvars, item.invars, steps, item.outvars]
            seen[id(item)] = content_key(listing(parts))
        return seen[id(item)]

    def listing(item: Any) -> Any:
        if isinstance(item, Literal):
            return np.asarray(item.val)
        if isinstance(item, ClosedJaxpr):  # An inner function's weights are compiled into it.
            return [operations(item.jaxpr), weights_of(item.consts)]
        if isinstance(item, Jaxpr):
            return operations(item)
        if isinstance(item, tuple | list):
            return [listing(part) for part in item]
        if hasattr(item, "aval"):
            return [names.setdefault(item, len(names)), str(item.aval)]
        return None if " at 0x" in (text := str(item)) or "Wrapped function" in text else text

    return operations(jaxpr), any("callback" in name for name in primitives)


def weights_of(tree: Any) -> list[np.ndarray]:
    def bits(leaf: Any) -> np.ndarray:
        is_key = jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    return [bits(leaf) for leaf in jax.tree.leaves(tree)]
