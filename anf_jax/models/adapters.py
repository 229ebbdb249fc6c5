"""Other people's models, in JAX or PyTorch, as functions from (N, H, W, C) pixels to logits."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array

from anf_jax.errors import InputError
from anf_jax.models.outputs import logits_in, two_classes
from anf_jax.runtime.memory import initialize_backend
from anf_jax.runtime.platform import Platform, platform

Function = Callable[..., Any]
TRIAL_BATCH = 2  # Every inspection of a model uses this size, so that they share one trace.
# Inlined while tracing, a model's weights stay arguments. In newer JAX, True inlines later.
INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def is_torch(model: Any) -> bool:
    """A PyTorch module, a method of one, or a model of ours that is built on them."""
    return _get_torch_device(model) is not None


def get_torch_device_type(model: Any) -> str | None:
    """Return `cpu`, `cuda` or the like, or None for a JAX model."""
    device = _get_torch_device(model)
    return None if device is None else device.type


def get_platform(model: Any) -> Platform:
    """Return the settings for the device that does the model's arithmetic."""
    return platform(get_torch_device_type(model))


def get_devices(model: Any) -> list[jax.Device]:
    """Return a JAX device for each worker that runs the model.

    A PyTorch module has one worker, on its own GPU if JAX can use that, and otherwise on the CPU,
    whose cores PyTorch shares a batch among.
    """
    if (torch_device := _get_torch_device(model)) is None:
        return platform().workers()
    initialize_backend()
    gpus = jax.local_devices() if torch_device.type == "cuda" else []
    same_gpu = [
        d for d in gpus if d.platform == "gpu" and d.local_hardware_id == torch_device.index
    ]
    return same_gpu or jax.local_devices(backend="cpu")[:1]


def _get_torch_device(model: Any) -> Any:
    torch, owner = sys.modules.get("torch"), getattr(model, "__self__", model)
    if torch and isinstance(owner, torch.nn.Module):
        from anf_jax.models.torch_bridge import get_example_tensor  # PyTorch is optional.

        return get_example_tensor(owner).device
    inner = getattr(model, "bare", model)
    if isinstance(inner, Adapter | FeatureModel) and inner.in_torch:
        bridge: Any = inner.function if isinstance(inner, Adapter) else inner._features
        return bridge.device
    return None


def _bridged(function: Any, pictures: bool) -> Any:
    from anf_jax.models.torch_bridge import TorchFunction  # PyTorch is optional.

    initialize_backend()
    return TorchFunction(function, pictures)


def _traced_once(function: Function) -> Function:
    """For each shape. The cache is this wrapper's, so a later evaluation sees a changed model."""
    return jax.jit(lambda *inputs: logits_in(function(*inputs)), inline=INLINE)


@jax.tree_util.register_static
class FeatureModel:
    """Any model, given in two parts, so that mPSNR and the masking paper's defences can use it.

    Args:
      features: From images to the penultimate (N, D) features. A JAX function takes (N, H, W, C)
        pixels, and a PyTorch module takes (N, C, H, W).
      head: From those features to logits, in the same framework.

    Example:
      model = anf_jax.FeatureModel(module.backbone, module.fc)
      report = anf_jax.evaluate(anf_jax.defend(model, "lc-cca"), images, labels, eps=8 / 255)
    """

    def __init__(self, features: Function, head: Function) -> None:
        self.in_torch = is_torch(features) or is_torch(head)
        self._features = _bridged(features, pictures=True) if self.in_torch else features
        self.logits = _bridged(head, pictures=False) if self.in_torch else head

    def __call__(self, images: Array) -> Array:
        return self.logits(self.features(images))

    def features(self, images: Array) -> Array:
        features = self._features(images)
        if features.ndim != 2:
            raise InputError(f"The features have shape {features.shape}. Pool them to (N, D).")
        return features

    def taps(self, images: Array) -> tuple[Array, ...]:
        return (self.features(images),)


@dataclass(frozen=True)
class Adapter:
    """`prepare` puts a batch in the layout that `function` takes. `single` says what a lone output
    is: `logit` or `probability`.
    """

    function: Any
    prepare: Function
    in_torch: bool = False
    randomized: bool = False
    single: str = ""

    def __call__(self, images: Array, *key: Array) -> Array:
        output = logits_in(self.function(self.prepare(images), *key))
        return two_classes(output, self.single == "probability") if self.single else output

    @property
    def notes(self) -> tuple[str, ...]:
        note = f"The model has one output, which was read as the {self.single} of class 1."
        return (note,) if self.single else ()

    def straight_through(self) -> "Adapter | None":
        """For a PyTorch module that rounds: the same, with the gradient of the identity there."""
        if not (self.in_torch and self.function.rounds):
            return None
        bridge = self.function
        return replace(self, function=type(bridge)(bridge.function, bridge.pictures, True))


def adapt(
    model: Any, example: np.ndarray, prepare: Function, pictures: bool, randomized: bool
) -> Adapter:
    """`example` has some (H, W, C) images, and `prepare` restores the layout that they came in."""
    if isinstance(model, Adapter):
        return model
    randomized |= getattr(model, "randomized", False) is True
    if in_torch := is_torch(model):
        model, prepare = _bridged(model, pictures), (lambda x: x) if pictures else prepare
        model.output_shape(prepare(example).shape[1:])
        randomized |= model.is_random
    adapter = Adapter(model if in_torch else _traced_once(model), prepare, in_torch, randomized)
    key = [jax.random.key(0)] * randomized
    try:
        output = jax.eval_shape(lambda x: adapter(x, *key), example[:TRIAL_BATCH])
    except Exception:  # It may take one batch size only. If none, the next trace says why.
        return adapter
    if getattr(output, "shape", ()) not in ((TRIAL_BATCH,), (TRIAL_BATCH, 1)):
        return adapter
    # A logit leaves [0, 1] on some input, or the model could never choose class 0.
    extremes = np.random.RandomState(0).normal(0, 100, example.shape).astype(np.float32)
    inputs = jax.device_put([example, extremes, -extremes], get_devices(adapter)[0])
    scores = np.ravel([adapter(x, *key) for x in inputs])
    bounded = not ((scores < 0) | (scores > 1)).any()
    return replace(adapter, single="probability" if bounded else "logit")
