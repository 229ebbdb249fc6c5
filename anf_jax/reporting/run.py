"""A run as the report sees it: plain values, read from its workdir."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anf_jax.evaluation.records import Record
from anf_jax.reporting.papers import Claim


@dataclass(frozen=True)
class Analysis:
    """`images` is a digest of those that it was made from."""

    arrays: Mapping[str, np.ndarray]
    settings: Mapping[str, Any]
    images: str
    defense: str = "none"

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]


@dataclass(frozen=True)
class Run:
    """Runs of one `recipe` differ only in their seed. `claim` takes a defence and a checkpoint.

    `fields` are those of the config that decided the weights, and `model` names a model that is
    not ours. Runs of one `framing` scale and crop images alike. `labelled` fills in the last two:
    a `family` is a recipe's seeds, each once, and its number fixes their colour in every plot.
    """

    name: str
    recipe: str
    seed: int
    command: str
    class_names: Sequence[str]
    records: Sequence[Record]
    history: Sequence[Mapping[str, float]] = ()
    analyses: Mapping[str, Analysis] = field(default_factory=dict)
    claim: Callable[[str, str], Claim | None] = lambda defense, checkpoint: None
    fields: Mapping[str, Any] = field(default_factory=dict)
    model: str = ""
    framing: str = ""
    label: str = ""
    family: int = 0
