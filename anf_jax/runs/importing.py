"""Weights and models that come from elsewhere: opening them, and fitting settings to them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from anf_jax.config.files import call_in_file
from anf_jax.config.parsing import changed, fields_of, parse
from anf_jax.config.settings import Settings
from anf_jax.errors import InputError
from anf_jax.models.classifier import Classifier
from anf_jax.models.hub import HUB_PREFIX, hub_model
from anf_jax.models.torch_weights import fitted, to_state_dict
from anf_jax.models.weights import PICKLED, PRETRAINED, Weights, read_weights
from anf_jax.runs.assembly import build_network
from anf_jax.runs.restoring import restore
from anf_jax.runs.workdir import Workdir
from anf_jax.runtime.progress import log


def is_weights(name: Any) -> bool:
    """Whether `--model` names weights for one of our networks, and not a model of its own."""
    suffixes = (".safetensors", *PICKLED)
    return isinstance(name, str) and (name.startswith(PRETRAINED) or name.endswith(suffixes))


def open_model(name: str) -> Any:
    """`hf://owner/model`, or `file.py:function`, which runs that file."""
    if name.startswith(HUB_PREFIX):
        return hub_model(name)
    file, _, function = name.rpartition(":") if ".py:" in name else (name, "", "make_model")
    if not (file.endswith(".py") and Path(file).expanduser().is_file()):
        raise InputError(
            f"There is no model {name}. Give FILE.py:FUNCTION, hf://owner/model or "
            "pretrained:NAME; for a run of your own, give --workdir alone."
        )
    model = call_in_file(Path(file).expanduser(), function)
    if not callable(model):
        raise InputError(f"{function}() in {file} must return a JAX function or a PyTorch module.")
    return model


def open_weights(name: str) -> Weights:
    """As `read_weights`, or the first checkpoint that another workdir evaluates."""
    if not Path(name).is_dir():
        return read_weights(name)
    settings, _ = (workdir := Workdir(name)).describe()
    model, _ = restore(workdir, settings.eval.checkpoint[0])
    tensors = to_state_dict(model.network, model.variables)
    return Weights(name, tensors, fields_of(settings), {}, model.class_names, model.framing)


def with_weights(
    settings: Settings, training: bool, workdir: Workdir | None = None
) -> tuple[Settings, Weights | None]:
    """The network becomes the one that the source states. Training keeps its own first layer."""
    if not settings.model.weights:
        return settings, None
    weights = open_weights(settings.model.weights)
    if workdir and workdir.holds_run():
        stored, origin = workdir.describe()
        if replace(stored.model, weights="") == replace(settings.model, weights=""):
            # A run keeps the network, the classes and the crop that it began with.
            names = origin.class_names if len(origin.class_names) == weights.classes else ()
            kept = weights.class_names or names
            return settings, replace(weights, class_names=kept, framing=origin.framing(stored))
    if not (weights.fields or weights.network or (settings.model.mean and settings.model.std)):
        raise InputError(
            f"{weights.name} does not say how its input was normalised. Set model.mean and "
            "model.std, as in --config.model.mean=0.5 --config.model.std=0.5; for none, 0 and 1."
        )
    own = ("model.weights", *["model.first_layer."] * training)
    stated = {n: v for n, v in weights.fields.items() if n.startswith("model.")}
    adopted = changed(settings, {n: v for n, v in stated.items() if not n.startswith(own)})
    before, now = fields_of(settings), fields_of(adopted)
    if taken := [f"{name}={value}" for name, value in now.items() if value != before[name]]:
        log.info(f"Took from {weights.name}: {', '.join(taken)}.")
    return adopted, weights


def classifier_in(name: str) -> tuple[Classifier, Settings]:
    """One of our exports, which needs no config."""
    weights = read_weights(name)
    if not (weights.fields and weights.framing and weights.class_names):
        raise InputError(
            f"{name} does not say which network it is for. Give it as --config.model.weights with "
            "a --config, or load it in your own make_model() and pass --model=FILE.py:make_model."
        )
    settings, shape = parse(weights.fields), weights.framing.shape
    network = build_network(settings.model, shape, len(weights.class_names))
    variables = jax.device_put(fitted(weights, network, shape))
    model = Classifier(network, variables, weights.class_names, weights.framing)
    return model, replace(settings, model=replace(settings.model, weights=name))
