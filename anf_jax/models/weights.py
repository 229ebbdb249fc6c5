"""Where weights come from, and what each source says about the network that they belong to."""

import json
import pickle
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from anf_jax.config.parsing import Fields
from anf_jax.data.decoding import Framing, Resize
from anf_jax.errors import InputError, cause_of, require_known
from anf_jax.models.hub import HUB_PREFIX, hub_file, timm_preprocessing

PRETRAINED, PRETRAINED_FOLDER = "pretrained:", Path(__file__).parent / "pretrained"
CARD_KEY, CARD_VERSION = "anf_jax", 1
HEAD = r"^((module|_orig_mod)\.)*(fc|classifier|linear)\."
PICKLED = (".pt", ".pth", ".bin", ".ckpt", ".th")
# The timm architectures that we also have, with their first layers: kernel, filters, pool, padding.
TIMM_STEMS = {
    **dict.fromkeys(("resnet18", "resnet34", "resnet50"), (7, 64, 3, 3)),
    **dict.fromkeys(("efficientnet_b0", "efficientnet_b1", "efficientnet_b2"), (3, 32, 1, 1)),
    "efficientnet_b3": (3, 40, 1, 1),
}


@dataclass(frozen=True)
class Weights:
    """A PyTorch state dict, with whatever its source states. The rest is empty.

    `fields` are config fields. `network` is the description in one of our own exports.
    """

    name: str
    tensors: dict[str, np.ndarray]
    fields: Fields = field(default_factory=dict)
    network: dict[str, Any] = field(default_factory=dict)
    class_names: tuple[str, ...] = ()
    framing: Framing | None = None

    @property
    def classes(self) -> int | None:
        heads = (t for name, t in self.tensors.items() if re.search(HEAD + "bias", name))
        return next((head.size for head in heads), None)

    def without_head(self) -> dict[str, np.ndarray]:
        return {name: t for name, t in self.tensors.items() if not re.search(HEAD, name)}


def pretrained_names() -> list[str]:
    return sorted(file.stem for file in PRETRAINED_FOLDER.glob("*.safetensors"))


def read_weights(name: str) -> Weights:
    """From a file, `pretrained:NAME`, or `hf://owner/model`."""
    if name.startswith(HUB_PREFIX):
        stated = _from_timm(name, hub_file(name, "config.json"))
        return Weights(name, _read_file(name, hub_file(name, "model.safetensors"))[0], **stated)
    file = Path(name)
    if name.startswith(PRETRAINED):
        require_known("pretrained model", name.removeprefix(PRETRAINED), pretrained_names())
        file = PRETRAINED_FOLDER / f"{name.removeprefix(PRETRAINED)}.safetensors"
    tensors, card = _read_file(name, file)
    if card.get("format_version", CARD_VERSION) > CARD_VERSION:
        raise InputError(f"{name} is from a newer anf_jax. Upgrade to read it.")
    if not card:
        beside = file.with_name("config.json")
        is_timm = beside.is_file() and b'"pretrained_cfg"' in beside.read_bytes()
        return Weights(name, tensors, **(_from_timm(name, beside) if is_timm else {}))
    resize = Resize(**card["resize"]) if card.get("resize") else None
    crops = card.get("imagenet_crops", False)
    framing = Framing(tuple(card["image_shape"]), crops, resize, card.get("white"))
    described = card.get("config", {}), card["model"], tuple(card["class_names"]), framing
    return Weights(name, tensors, *described)


def _read_file(name: str, file: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    if file.suffix.lower() in PICKLED:
        return _read_pickled(name, file), {}
    try:
        with safe_open(file, "flax") as stored:
            card = json.loads((stored.metadata() or {}).get(CARD_KEY, "{}"))
            return {k: np.asarray(stored.get_tensor(k), np.float32) for k in stored.keys()}, card  # noqa: SIM118
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"{name} is not a readable safetensors file ({error}). Give such a file, a .pt state "
            "dict, a workdir, pretrained:NAME or hf://owner/model."
        ) from error


def _read_pickled(name: str, file: Path) -> dict[str, np.ndarray]:
    try:
        import torch

        stored = torch.load(file, map_location="cpu", weights_only=True)  # This runs no code.
        wrappers = ("state_dict", "model_state_dict", "model", "net")
        stored = next(
            (stored[key] for key in wrappers if isinstance(stored.get(key), dict)), stored
        )
        return {key: tensor.float().numpy(force=True) for key, tensor in stored.items()}
    except ImportError:
        raise InputError(f"Reading {name} needs PyTorch. Run: pip install torch") from None
    except (OSError, EOFError, RuntimeError, AttributeError, KeyError, pickle.PickleError) as error:
        cause = "it asks to run code" if isinstance(error, pickle.PickleError) else cause_of(error)
        raise InputError(
            f"{name} is not a plain state dict ({cause}). Save one with "
            "torch.save(model.state_dict(), path)."
        ) from error


def _from_timm(name: str, config: Path) -> dict[str, Any]:
    stated = json.loads(config.read_bytes())
    architecture = stated.get("architecture") or stated.get("model_type")
    if "pretrained_cfg" not in stated or architecture not in TIMM_STEMS or stated.get("model_args"):
        raise InputError(
            f"{name} is a {architecture} that none of our backbones equals. To attack it as it is, "
            "use --mode=eval with --model=hf://owner/model, or --model=FILE.py:make_model."
        )
    framing, mean, std = timm_preprocessing(stated["pretrained_cfg"])
    first = dict(
        zip(("kernel", "filters", "pool", "padding"), TIMM_STEMS[architecture], strict=True)
    )
    first |= {"stride": 2, "same": False, "pool_stride": 2, "pool_padding": 1}
    model = {"backbone": architecture, "mean": mean, "std": std, "shortcut": "projection"}
    model |= {"width": None, "blocks": "", "strides": ""}
    model |= {f"first_layer.{part}": value for part, value in first.items()}
    fields = {f"model.{part}": value for part, value in model.items()}
    return {
        "fields": fields,
        "class_names": tuple(stated.get("label_names", ())),
        "framing": framing,
    }
