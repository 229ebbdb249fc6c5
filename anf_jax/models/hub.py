"""Image classifiers from Hugging Face, with the preprocessing that their source states."""

import json
import math
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from anf_jax.data.decoding import Framing, Picture, Resize
from anf_jax.errors import InputError, cause_of

HUB_PREFIX = "hf://"
OWN_FILE = "Build the model in a file of your own, and pass --model=FILE.py:make_model."


class Preprocessing(NamedTuple):
    framing: Framing
    mean: tuple[float, ...]
    std: tuple[float, ...]


def hub_file(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download  # Slow to import.

    try:
        return Path(hf_hub_download(name.removeprefix(HUB_PREFIX), file))
    except Exception as error:  # The hub's client raises many unrelated types.
        raise InputError(
            f"Could not fetch {file} of {name} ({cause_of(error)}). Check the name and the network."
        ) from error


def timm_preprocessing(stated: dict[str, Any]) -> Preprocessing:
    """From the `pretrained_cfg` in a timm model's `config.json`."""
    channels, height, width = stated["input_size"]
    scaled: Any = tuple(
        math.floor(side / stated.get("crop_pct", 0.875)) for side in (height, width)
    )
    mode = stated.get("crop_mode", "center")
    if mode != "squash" and (mode != "center" or height != width):
        raise InputError(f"timm's {mode} crop to {height} x {width} is not supported. {OWN_FILE}")
    resize = Resize(scaled if mode == "squash" else scaled[0], stated["interpolation"])
    framing = Framing((height, width, channels), resize=resize)
    return Preprocessing(framing, tuple(stated["mean"]), tuple(stated["std"]))


def hub_model(name: str) -> Any:
    """A PyTorch module from pixels to logits, with `class_names`, `framing` and `preprocess`.

    It is on the GPU if PyTorch has one, and takes pixels from any device.
    """
    stated = json.loads(hub_file(name, "config.json").read_bytes())
    library = "timm" if "pretrained_cfg" in stated else "transformers"
    try:
        import_module("torch"), import_module(library)
    except ImportError:
        raise InputError(f"{name} needs {library}. Run: pip install torch {library}") from None
    import torch

    from anf_jax.models.torch_bridge import Normalised

    try:
        load = _from_timm if library == "timm" else _from_transformers
        module, (framing, mean, std), names = load(name.removeprefix(HUB_PREFIX), stated)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{library} cannot load {name} as an image classifier ({cause_of(error)}). {OWN_FILE}"
        ) from error
    model = Normalised(module, mean, std, framing, names).eval().requires_grad_(False)
    # A checkpoint in 16 bits would round the pixels by as much as a small radius.
    return model.to("cuda" if torch.cuda.is_available() else "cpu", torch.float32)


def _from_timm(name: str, stated: dict[str, Any]) -> tuple[Any, Preprocessing, tuple[str, ...]]:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset

    module = timm.create_model(f"hf-hub:{name}", pretrained=True)
    if not module.num_classes:
        raise InputError(f"{name} has no classification head. Choose a fine-tuned model.")
    names = stated.get("label_names") or ()
    if not names and (subset := infer_imagenet_subset(module)):
        names = ImageNetInfo(subset).label_descriptions()
    return module, timm_preprocessing(stated["pretrained_cfg"]), tuple(names)


def _from_transformers(name: str, _: Any) -> tuple[Any, Preprocessing, tuple[str, ...]]:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    safe: Any = {"trust_remote_code": False}
    module, loading = AutoModelForImageClassification.from_pretrained(
        name, output_loading_info=True, **safe
    )
    if missing := [key for key in loading["missing_keys"] if "num_batches_tracked" not in key]:
        raise InputError(f"{name} has no {min(missing)}. Choose a model with a trained classifier.")
    processor = AutoImageProcessor.from_pretrained(name, **safe)
    labels = module.config.id2label
    return module, _checked_against(processor), tuple(labels[n] for n in range(len(labels)))


def _checked_against(processor: Any) -> Preprocessing:
    """Processors describe themselves in many ways, so our reading is tried on a picture."""
    stated, coarse = processor.to_dict(), np.random.RandomState(0).randint(0, 256, (30, 40, 3))
    picture = Image.fromarray(coarse.astype(np.uint8)).resize((640, 480), Image.Resampling.BICUBIC)
    theirs = np.asarray(processor(picture, return_tensors="np")["pixel_values"][0])
    theirs, size = theirs.transpose(1, 2, 0), stated["size"]
    normalises = stated.get("do_normalize", True)
    mean, std = (stated["image_mean"], stated["image_std"]) if normalises else ((0.0,), (1.0,))
    side = size.get("shortest_edge") or size["height"]
    sizes = (size.get("height") or side, size.get("width") or side), side
    for scaled in (*sizes, int(side / (stated.get("crop_pct") or 1)), int(side * 256 / 224)):
        resize = Resize(scaled, Image.Resampling(int(stated["resample"])).name.lower(), True)
        framing = Framing(theirs.shape, resize=resize)
        ours = framing.centre(Picture("", np.asarray(picture))) / 255
        if np.abs(ours - (theirs * std + mean)).mean() < 1 / 255:
            return Preprocessing(framing, tuple(mean), tuple(std))
    raise InputError(f"{type(processor).__name__}'s preprocessing is not supported. {OWN_FILE}")
