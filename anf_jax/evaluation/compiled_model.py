"""Any model, put in the one form that the engine verifies and attacks."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from anf_jax.attacks.losses import rivals
from anf_jax.attacks.stand_in import with_gradient_of
from anf_jax.defenses.test_time import Defended, LatentCompression, LatentMasking
from anf_jax.errors import InputError, cause_of
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.model_function import (
    ModelFunction,
    call_function,
    inspect_trial_batch,
    make_abstract_inputs,
    make_probe_inputs,
    translate_model_errors,
)
from anf_jax.evaluation.rounding import straight_through
from anf_jax.keys import content_key
from anf_jax.models.adapters import (
    TRIAL_BATCH,
    Adapter,
    FeatureModel,
    adapt,
    get_devices,
    get_platform,
    get_torch_device_type,
    is_torch,
)
from anf_jax.models.classifier import Classifier
from anf_jax.runtime.platform import Platform
from anf_jax.runtime.precision import Precision
from anf_jax.tracing.autocast import apply_with_loss_scaling
from anf_jax.tracing.programs import weights_of

THROUGH = "through"  # The verified logits, with the best gradient that the model offers.
BARE = "bare"  # The network without its defence, or the surrogate alone.
STRAIGHT = "straight-through"  # With the gradient of the identity wherever the model rounds.
ROUNDS = "The model rounds, floors or casts, so it was attacked with a straight-through gradient."
MASKED_LOGIT = -1e6  # Attacks see this in place of -inf.


@dataclass(frozen=True)
class CompiledModel:
    """`function` gives verdicts, and attacks search on one of the `gradient_modes`.

    `content` is what they compute, whatever the batch size or the device. With a `target_class`
    there are two logits: the best other class's, which counts as right, and that class's.
    """

    function: ModelFunction
    gradient_modes: dict[str, ModelFunction]
    image_shape: tuple[int, ...]
    output_count: int
    randomized: bool
    has_surrogate: bool
    content: Any
    notes: tuple[str, ...]
    platform: Platform
    devices: list[jax.Device]  # One for each worker.
    torch_device_type: str | None  # None for a JAX model.
    returns_probabilities: bool = False
    target_class: int | None = None

    @property
    def class_count(self) -> int:
        return self.output_count if self.target_class is None else 2

    @property
    def is_builtin(self) -> bool:
        return self.function.is_builtin

    @property
    def is_defended(self) -> bool:
        return BARE in self.gradient_modes

    @property
    def skips_nan_rows(self) -> bool:
        """A PyTorch module on a CPU does no work for them."""
        return self.torch_device_type == "cpu"

    @cached_property
    def fingerprint(self) -> str:
        content = self.content if self.is_builtin else weights_of(self.content)
        return content_key(content, self.randomized)

    def get_verifier(self, batch_size: int, device: jax.Device) -> Partial:
        """Return the whole model at full precision."""
        shape = batch_size, *self.image_shape
        return self._select_logits(self.function.prepare(Precision.FLOAT32, shape, device))

    def get_logits_function(
        self, gradient_mode: str, precision: Precision, batch_size: int, device: jax.Device
    ) -> Partial:
        """Return the outputs that a search in `gradient_mode` starts from."""
        function = self.gradient_modes[BARE] if gradient_mode == BARE else self.function
        return function.prepare(precision, (batch_size, *self.image_shape), device)

    def get_search_function(
        self, gradient_mode: str, precision: Precision, batch_size: int, device: jax.Device
    ) -> Partial:
        """Return the finite logits that an attack differentiates."""

        def prepare_logits(mode: str) -> Partial:
            shape = batch_size, *self.image_shape
            function = self.gradient_modes[mode].prepare(precision, shape, device)
            if precision is Precision.FLOAT16:
                function = Partial(apply_with_loss_scaling, function)
            return Partial(_replace_masked_logits, function)

        function = prepare_logits(gradient_mode)
        if self.has_surrogate and gradient_mode == THROUGH:
            function = Partial(_apply_bpda, function, prepare_logits(BARE))
        return self._select_logits(
            Partial(_compute_log_probabilities, function)
            if self.returns_probabilities
            else function
        )

    def require_gradient(self, batch_size: int) -> None:
        if self.is_builtin:
            return
        function = self.get_search_function(THROUGH, Precision.FLOAT32, batch_size, self.devices[0])
        try:
            jax.eval_shape(
                _compute_gradient, function, *make_abstract_inputs((batch_size, *self.image_shape))
            )
        except Exception as error:
            raise InputError(
                f"The model cannot be differentiated ({cause_of(error)}). Pass a differentiable "
                "stand-in as surrogate=, or use attacks=['square']."
            ) from error

    def _select_logits(self, function: Partial) -> Partial:
        if self.target_class is None:
            return function
        return Partial(_select_target_logits, np.int32(self.target_class), function)


def is_ours(model: Any) -> bool:
    """Our models are pytrees that hold all that they read, so they need no fresh trace."""
    defended = type(model) in (LatentCompression, LatentMasking)
    return isinstance(model.bare if defended else model, Classifier)


def views_of(model: Any) -> dict[str, Any]:
    others = {BARE: model.bare, **model.gradient_views()} if isinstance(model, Defended) else {}
    return {THROUGH: model, **others}


def adapted(model: Any, samples: Samples, randomized: bool = False) -> Any:
    """Whatever the user's model takes and gives, the result maps (N, H, W, C) pixels to logits."""
    layout, in_parts = samples.layout, isinstance(model, Defended | FeatureModel)
    if model is None or is_ours(model) or (in_parts and not hasattr(model, "state_dict")):
        return model
    example = samples.stack(np.arange(16 if samples.size < 2**14 else 2) % len(samples))
    with translate_model_errors((len(example), *layout.given)):
        return adapt(model, example, layout.restore, layout.pictures, randomized)


def compile_model(
    model: Any, shape: tuple[int, ...], randomized: bool = False, surrogate: Any = None
) -> CompiledModel:
    """Prepare an adapted model. `shape` is a batch's that it accepts."""
    is_builtin, notes = is_ours(model) and surrogate is None, getattr(model, "notes", ())
    randomized |= isinstance(model, Adapter) and model.randomized
    models = views_of(model) | ({} if surrogate is None else {BARE: surrogate})
    # A PyTorch module decides where the work runs, even if it is only the surrogate.
    anchor = surrogate if is_torch(surrogate) and not is_torch(model) else model
    devices = get_devices(anchor)
    with jax.default_device(devices[0]), translate_model_errors(shape):
        if isinstance(model, Adapter) and surrogate is None:
            find = partial(straight_through, model)
            smooth = (
                model.straight_through() if model.in_torch else inspect_trial_batch(find, shape)
            )
            if smooth:
                models[STRAIGHT], notes = smooth, (*notes, ROUNDS)
        functions = {
            name: ModelFunction.from_model(item, shape, randomized, is_builtin)
            for name, item in models.items()
        }
        verified = functions[THROUGH]
        checked = [verified] if is_builtin else functions.values()
        prepared = (item.prepare(Precision.FLOAT32, shape, devices[0]) for item in checked)
        output_shapes = {
            jax.eval_shape(call_function, item, *make_abstract_inputs(shape)).shape
            for item in prepared
        }
    output = output_shapes.pop()
    if output_shapes or len(output) != 2 or output[0] != shape[0] or output[1] < 2:
        raise InputError(
            f"For images of shape {shape} the model returned {output}. It, and any surrogate, "
            "must return (N, classes) logits with at least two classes."
        )
    content = {name: function.content for name, function in functions.items()}
    if STRAIGHT in functions and not _has_gradient(verified, shape, devices[0]):
        functions[THROUGH] = functions.pop(STRAIGHT)  # The true gradient is of no use at all.
    return CompiledModel(
        function=verified,
        gradient_modes=functions,
        image_shape=shape[1:],
        output_count=output[1],
        randomized=randomized,
        has_surrogate=surrogate is not None,
        content=model if is_builtin else content,
        notes=notes,
        platform=get_platform(anchor),
        devices=devices,
        torch_device_type=get_torch_device_type(model),
    )


def _has_gradient(function: ModelFunction, shape: tuple[int, ...], device: jax.Device) -> bool:
    model = Partial(_replace_masked_logits, function.prepare(Precision.FLOAT32, shape, device))
    with jax.default_device(device):
        gradient = jax.jit(jax.grad(lambda x, keys: model(x, keys)[:, 0].sum()))(
            *make_probe_inputs(shape)
        )
    return bool(gradient.any())


def model_fingerprint(model: Any, image_shape: tuple[int, ...]) -> tuple[str, int]:
    """A digest of what a model computes, and its number of classes."""
    compiled = compile_model(model, (TRIAL_BATCH, *image_shape))
    return compiled.fingerprint, compiled.class_count


def _compute_gradient(model: Partial, images: Array, keys: Array) -> Array:
    return jax.grad(lambda x: model(x, keys).sum())(images)


def _replace_masked_logits(model: Partial, images: Array, keys: Array) -> Array:
    logits = model(images, keys)
    return jnp.where(logits == -jnp.inf, MASKED_LOGIT, logits)


def _apply_bpda(model: Partial, surrogate: Partial, images: Array, keys: Array) -> Array:
    return with_gradient_of(model(lax.stop_gradient(images), keys), surrogate(images, keys))


def _select_target_logits(target_class: Array, model: Partial, images: Array, keys: Array) -> Array:
    logits = model(images, keys)
    others = rivals(logits, jnp.full(len(logits), target_class)).max(1)
    return jnp.stack([others, logits[:, target_class]], 1)


def _compute_log_probabilities(model: Partial, images: Array, keys: Array) -> Array:
    return jnp.log(jnp.maximum(model(images, keys), jnp.finfo(jnp.float32).tiny))
