"""Flax variables to and from PyTorch state dicts, stored as safetensors."""

import json
import re
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError
from safetensors.numpy import save_file

from anf_jax.errors import InputError
from anf_jax.models.body import Body, Renaming
from anf_jax.models.classifier import Classifier
from anf_jax.models.network import Network, Variables, variable_shapes
from anf_jax.models.weights import CARD_KEY, CARD_VERSION, Weights
from anf_jax.runtime.progress import log

# Applied to a Flax path such as body.layer1_0.conv1.bn.scale, before and after the body's own.
FIRST_RULES = (
    (r"^first\.", "conv1."),
    (r"^body\.", ""),
    (r"^layer(\d+)_", r"layer\1."),
    (r"^head\.", "fc."),
)
LAST_RULES = (
    (r"conv(\d)\.bn\.", r"bn\1."),
    (r"\.(kernel|scale)$", ".weight"),
    (r"\.(mean|var)$", r".running_\1"),
)
# DataParallel's and torch.compile's prefixes, and the spellings of most CIFAR code.
SYNONYMS = ((r"^((module|_orig_mod)\.)+", ""), (r"^linear\.", "fc."), (r"shortcut", "downsample"))
TORCH_AXES = {0: (), 1: (0,), 2: (1, 0), 3: (2, 1, 0), 4: (3, 2, 0, 1)}
FAMILIES = ("ResNet", "WideResNet", "VGG", "EfficientNet")
MATCH_THE_MODEL = (
    "If it is one of our backbones, set the model's fields to match it. Load any other network in "
    "your own make_model(), and pass --model=FILE.py:make_model."
)


def fitted(
    weights: Weights, network: Network, image_shape: tuple[int, ...], to_train: bool = False
) -> Variables:
    """Every tensor must be there, fit, and be used.

    For training, the head and the first layer are left out where they do not fit, and so is what
    reads a first layer of another width. They then start anew.
    """
    _require_same_settings(weights, network, to_train)
    tensors = {_rename(name, SYNONYMS): tensor for name, tensor in weights.tensors.items()}
    tensors = {name: t for name, t in tensors.items() if not name.endswith("num_batches_tracked")}
    wanted = flatten_dict(variable_shapes(network, image_shape))
    names = {path: _torch_name(path, network.body) for path in wanted}
    shapes = {path: tuple(w.shape[a] for a in TORCH_AXES[w.ndim]) for path, w in wanted.items()}
    misfits = [p for p in wanted if getattr(tensors.get(names[p]), "shape", None) != shapes[p]]

    def module_of(path: tuple[str, ...]) -> tuple[str, ...]:
        return path[1:2] if path[1] != "body" else path[1:4] if len(path) > 4 else path[1:3]

    renewed = {module_of(path) for path in misfits}
    first_block = min((path[2] for path in wanted if path[1] == "body"), key=_depth, default="")
    may_be_new = {"head", "first", *([first_block] if ("first",) in renewed else [])}
    for path in misfits:
        if not (to_train and may_be_new & set(path[1:3])):
            found = tensors.get(names[path])
            problem = "is missing" if found is None else f"has shape {found.shape}"
            raise InputError(
                f"In {weights.name}, the tensor {names[path]} {problem}, but this model and data "
                f"need {shapes[path]}. {MATCH_THE_MODEL}"
            )
    if extra := tensors.keys() - names.values():
        raise InputError(
            f"{weights.name} has {min(extra)}, which this model lacks. {MATCH_THE_MODEL}"
        )
    if new := [names[path] for path in wanted if module_of(path) in renewed]:
        log.info(f"These tensors are new, and the rest are from {weights.name}: {', '.join(new)}.")
    return unflatten_dict(
        {
            path: np.ascontiguousarray(
                tensors[names[path]].transpose(np.argsort(TORCH_AXES[w.ndim]))
            )
            for path, w in wanted.items()
            if module_of(path) not in renewed
        }
    )


def _depth(block: str) -> list[int]:
    numbers = [int(number) for number in re.findall(r"\d+", block)]
    return numbers if len(numbers) == 2 else [10**6]


def _require_same_settings(weights: Weights, network: Network, to_train: bool) -> None:
    """Strides, paddings and normalisation leave no trace in the tensors' shapes."""
    ours = (
        flatten_dict(json.loads(json.dumps(describe(network))), sep=".") if weights.network else {}
    )
    for field, value in flatten_dict(weights.network, sep=".").items():
        if ours.get(field, value) != value and not (to_train and field.startswith("first_layer")):
            raise InputError(
                f"{weights.name} was exported with model.{field} {value}, but the config gives "
                f"{ours[field]}. Use the config that it was trained with."
            )


def describe(network: Network) -> dict[str, Any]:
    """The architecture in plain values, from which `anf_jax.pytorch` builds its twin."""
    if type(body := network.body).__name__ not in FAMILIES or not network.first_layer.kernel:
        raise InputError("Only our own backbones have a PyTorch twin. Keep this one's workdir.")
    settings = (field.name for field in fields(body) if field.name not in ("parent", "name", "fan"))
    return {
        "family": type(body).__name__,
        **{name: getattr(body, name) for name in settings},
        "first_layer": asdict(network.first_layer),
        "mean": network.mean,
        "std": network.std,
    }


def to_state_dict(network: Network, variables: Variables) -> dict[str, np.ndarray]:
    """torchvision's and timm's names, and PyTorch's axis order."""
    return {
        _torch_name(path, network.body): np.asarray(value).transpose(TORCH_AXES[value.ndim]).copy()
        for path, value in flatten_dict(variables).items()
    }


def write_weights(file: Path, model: Classifier, config: dict[str, Any] | None = None) -> None:
    assert model.framing is not None
    network, variables = model.network, model.variables
    card = {
        "format_version": CARD_VERSION,
        "model": describe(network),
        "image_shape": model.framing.shape,
        "imagenet_crops": model.framing.imagenet,
        "resize": model.framing.resize and asdict(model.framing.resize),
        "white": model.framing.white,
        "class_names": model.class_names,
        "config": config or {},
    }
    try:
        save_file(to_state_dict(network, variables), file, {CARD_KEY: json.dumps(card)})
    except SafetensorError as error:
        raise InputError(f"Cannot write {file} ({error}). Choose another --output.") from error


def _torch_name(path: tuple[str, ...], body: Body) -> str:
    return _rename(".".join(path[1:]), FIRST_RULES + body.torch_names + LAST_RULES)


def _rename(name: str, rules: Renaming) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
