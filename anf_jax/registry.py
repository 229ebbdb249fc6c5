"""The one way in which a backbone, objective, attack or defence gets its name."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from anf_jax.errors import InputError, require_known

HOMES = {
    "backbone": "models.backbones",
    "objective": "training.objectives",
    "attack": "evaluation.suites",
    "defense": "defenses.test_time",
}
# By kind and name, each part that a user added, and the file that added it.
ADDED: dict[tuple[str, str], tuple[Any, str]] = {}


class Registry[T](dict[str, T]):
    """The parts of one kind that ship with the package. `get_part` also finds the user's."""

    def __init__(self, kind: str, parts: Mapping[str, T]) -> None:
        super().__init__(parts)
        self.kind = kind

    def get_part(self, name: str) -> T:
        parts = self | {own: part for (kind, own), (part, _) in ADDED.items() if kind == self.kind}
        require_known(self.kind, name, parts)
        return parts[name]


def register(kind: str, name: str, part: Any) -> None:
    """Give a part of your own a name that configs and `evaluate` can use.

    Args:
      kind: `backbone`, `objective`, `attack` or `defense`.
      name: Letters, digits, `-` and `_`. It must not be the name of one of our parts.
      part: A Linen module, an objective function, an `Attack`, or a function that makes a defence.

    Example:
      anf_jax.register("backbone", "plain", Plain(blocks=(2, 2), strides=(1, 2), width=16))
    """
    require_known("kind of part", kind, HOMES)
    ours = getattr(import_module(f"anf_jax.{HOMES[kind]}"), f"{kind.upper()}S")
    if name in ours or not name.replace("-", "_").isidentifier():
        raise InputError(f"{name!r} is taken or not a plain word. Give your {kind} another name.")
    ADDED[kind, name] = part, inspect.stack(0)[1].filename
