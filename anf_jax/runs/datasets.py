"""A config's data, opened to fit a run, a model or some weights."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from anf_jax.config.settings import Data
from anf_jax.data.dataset import Dataset, Split, hold_out
from anf_jax.data.decoding import Framing
from anf_jax.data.sources import open_dataset
from anf_jax.data.splits import Wanted
from anf_jax.errors import InputError
from anf_jax.models.weights import Weights
from anf_jax.runtime.progress import log

NUMERALS: dict[str, Any] = {"by-value": "value", "by-text": "text"}


def open_data(
    data: Data,
    names: tuple[str, ...] = (),
    framing: Framing | None = None,
    outputs: int | None = None,
    *,
    announce: bool = True,
    download: bool = True,
) -> Dataset:
    """`names`, `framing` and `outputs` are a model's. What is not given comes from the data."""
    if data.classes and data.classes not in NUMERALS:
        listed = _listed_classes(Path(data.classes))
        if (count := len(names) or outputs or len(listed)) != len(listed):
            raise InputError(
                f"{data.classes} lists {len(listed)} classes, but the model has {count}. "
                "Give it one line for each."
            )
        names = listed
    own, numerals = framing or Framing(()), NUMERALS.get(data.classes, "")
    crops = data.imagenet_crops or own.imagenet
    wanted = Wanted(
        data.image_size, crops, own.shape, names, outputs, numerals, own.resize, own.white
    )
    dataset = open_dataset(data.source, data.tfds_dir, wanted, download)
    if announce:
        log.info(dataset.description())
    return dataset


def data_for_weights(data: Data, weights: Weights | None, **options: Any) -> Dataset:
    if not weights:
        return open_data(data, **options)
    framing = weights.framing
    if framing and data.image_size not in (None, framing.shape[0]):
        framing = None
    return open_data(data, weights.class_names, framing, weights.classes, **options)


def training_data(
    data: Data, weights: Weights | None, **options: Any
) -> tuple[Dataset, Weights | None]:
    """Weights for other classes than the data's lose their head."""
    if weights and not data.classes:
        headless = replace(weights, class_names=(), tensors=weights.without_head())
        own = data_for_weights(data, headless, **options | {"announce": False}).class_names
        unnamed = not weights.class_names or all(map(str.isdecimal, own))
        if not (set(own) <= set(weights.class_names) or (unnamed and len(own) == weights.classes)):
            weights = headless
    return data_for_weights(data, weights, **options), weights


def _listed_classes(file: Path) -> tuple[str, ...]:
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot read data.classes={file} ({error}). It must be UTF-8 text, a class a line."
        ) from error
    # ImageNet's list follows each WordNet id with a description.
    names = [re.sub(r"^(n\d{8})\s.*", r"\1", line.strip()) for line in lines if line.strip()]
    if len(set(names)) < max(len(names), 2):
        raise InputError(f"{file} must name two or more classes, each once, one on each line.")
    return tuple(names)


def training_images(data: Data, dataset: Dataset) -> tuple[Split, Split]:
    """Those trained on, and those held out to choose a checkpoint."""
    if dataset.train is None:
        raise InputError(f"{data.source} has no training split. Add a folder or files named train.")
    training, held_out = hold_out(dataset.train, data.validation_samples)
    return training.first(data.train_samples), held_out
