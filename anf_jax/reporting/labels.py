"""Naming runs by what differs between them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from anf_jax.config.parsing import OPTIONS
from anf_jax.reporting.run import Run
from anf_jax.reporting.tables import Table
from anf_jax.reporting.wording import listing

FIRST_LAYER = tuple(f"model.first_layer.{name}" for name in ("kernel", "filters", "pool"))
TELLING = ("model.backbone", "train.objective", *FIRST_LAYER, "data.source", "model.weights")
ALL_NAMED_UP_TO = 3  # Of more differences, a label has only those that it needs.
DATA_SETS = {"cifar10": "CIFAR-10", "cifar100": "CIFAR-100", "imagenet2012": "ImageNet"}
NETWORKS = {
    r"resnet(\d+)": r"ResNet-\1",
    r"vgg(\d+)": r"VGG-\1",
    r"wrn(\d+)[_-](\d+)": r"WRN-\1-\2",
    r"efficientnet[_-]b(\d)": r"EfficientNet-B\1",
}


def labelled(runs: Sequence[Run]) -> list[Run]:
    """A second run with the same recipe and seed is no further evidence, so it stands apart."""
    copies, keys = Counter[tuple[str, int]](), []
    for run in runs:
        keys.append((run.recipe, copies[run.recipe, run.seed]))
        copies[run.recipe, run.seed] += 1
    families = list(dict.fromkeys(keys))
    firsts = [runs[keys.index(family)] for family in families]
    named = _telling([run.fields for run in firsts if not run.model])
    mixed = any(run.model for run in runs)
    labels = [run.model or _label(run, named, mixed) for run in firsts]
    labels = [
        label if labels.count(label) == 1 else f"{label} ({run.name})"
        for label, run in zip(labels, firsts, strict=True)
    ]
    numbers = map(families.index, keys)
    return [replace(run, label=labels[n], family=n) for run, n in zip(runs, numbers, strict=True)]


def network_name(run: Run) -> str:
    name = run.model or str(run.fields.get("model.backbone", run.name))
    for pattern, spelling in NETWORKS.items():
        if not run.model and (match := re.fullmatch(pattern, name)):
            return match.expand(spelling)
    return name


def description(run: Run) -> str:
    """The network and its training, in a sentence."""
    fields = run.fields
    if run.model or not fields:
        return f"{network_name(run)} was trained elsewhere."
    kernel, filters, pool = (fields[name] for name in FIRST_LAYER)
    words = network_name(run)
    if kernel:
        words += f" whose first layer has {filters} filters of {kernel} x {kernel}"
        words += f" and a {pool} x {pool} max-pool" if pool > 1 else ""
    weights = PurePath(fields.get("model.weights", "")).name
    if "train.epochs" not in fields:
        return f"{words}, with the weights of {weights or 'another network'}."
    epochs, objective = fields["train.epochs"], fields["train.objective"]
    words += f", trained on {data_name(fields['data.source'])} for {epochs} epoch"
    words += "s" * (epochs > 1) + f" from {weights}" * bool(weights)
    attack = "" if objective == "standard" else f" at {fields['train.eps']}"
    return f"{words} with the {objective} objective{attack}."


def subtitle(runs: Sequence[Run]) -> str:
    """The one network in full, or what differs between several."""
    ours = [run for run in runs if not run.model]
    if len({run.family for run in runs}) == 1:
        return description(ours[0]) if ours else ""
    names = _differing([run.fields for run in ours])
    if len(names) > ALL_NAMED_UP_TO:
        return f"The recipes differ in {len(names)} config fields, which are listed under Methods."
    return f"The recipes differ in {listing(names)}." if names else ""


def recipes_table(runs: Sequence[Run]) -> Table:
    """Every field that differs, since a label names only a few."""
    ours = list({run.family: run for run in runs if not run.model}.values())
    rows = [
        [name, run.label, _value(run.fields[name])]
        for name in _differing([run.fields for run in ours])
        for run in ours
        if name in run.fields
    ]
    return Table("What differs between the recipes", ["Field", "Model", "Value"], rows, keys=2)


def data_name(source: str) -> str:
    name = PurePath(source).name or source
    return DATA_SETS.get(name, name)


def _differing(recipes: Sequence[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys([*TELLING, *(name for fields in recipes for name in fields)])
    return [n for n in names if len({fields[n] for fields in recipes if n in fields}) > 1]


def _telling(recipes: Sequence[Mapping[str, Any]]) -> list[str]:
    def distinct(names: list[str]) -> int:
        return len({tuple(fields.get(name) for name in names) for fields in recipes})

    differing = _differing(recipes)
    chosen = [n for n in differing if len(differing) <= ALL_NAMED_UP_TO or n in TELLING[:5]]
    for name in differing:
        if distinct([*chosen, name]) > distinct(chosen):
            chosen.append(name)
    return chosen


def _label(run: Run, named: Sequence[str], among_others: bool) -> str:
    words = [_phrase(n, run.fields[n]) for n in named if n in run.fields and n != TELLING[0]]
    with_network = among_others or TELLING[0] in named or not words
    return ", ".join([network_name(run)] * with_network + words)


def _phrase(name: str, value: Any) -> str:
    if name == "train.objective":
        return f"{value} training"
    if name == "data.source":
        return f"trained on {data_name(value)}"
    if name == "model.weights":
        return f"from {PurePath(value).name}" if value else "from scratch"
    short = name.rpartition(".")[2]
    unique = sum(other.endswith(f".{short}") for other in OPTIONS) == 1
    return f"{re.sub('[._]', ' ', short if unique else name)} {_value(value)}"


def _value(value: Any) -> str:
    return "default" if value in (None, "") else str(value)
