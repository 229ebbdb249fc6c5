"""One function of a model, traced at each precision and batch size that the engine asks for."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from anf_jax.errors import InputError, cause_of
from anf_jax.kernels.first_layer_tuning import are_kernels_enabled
from anf_jax.kernels.switch import accelerated
from anf_jax.models.adapters import TRIAL_BATCH
from anf_jax.runtime.memory import is_out_of_memory
from anf_jax.runtime.platform import platform
from anf_jax.runtime.precision import Precision, use_precision
from anf_jax.tracing.autocast import autocast
from anf_jax.tracing.programs import program_key, traced

_tracing_lock = threading.Lock()  # A user's model need not be thread-safe.


@dataclass(frozen=True)
class _AtPrecision:
    precision: Precision

    def __call__(self, model: Partial, images: Array, keys: Array) -> Array:
        with use_precision(self.precision):
            function = accelerated(model)
            if self.precision is Precision.FLOAT16:
                function = autocast(function)
            return function(images, keys)


@dataclass
class ModelFunction:
    """A function from (images, a key per image) to logits, prepared on demand.

    A built-in model is a pytree that holds all that it reads. Any other is traced for each
    precision and batch shape, and has a `program_key` unless it calls back to Python.
    """

    function: Partial
    is_builtin: bool
    program_key: str | None = None
    content: Any = None  # What it computes, whatever the batch size or the device.
    _prepared: dict[Any, Partial] = field(default_factory=dict)

    @classmethod
    def from_model(
        cls, model: Any, shape: tuple[int, ...], randomized: bool, is_builtin: bool
    ) -> "ModelFunction":
        function = Partial(_apply_randomized if randomized else _apply_deterministic, model)
        key, content = (None, None) if is_builtin else _compute_identity(function, shape)
        return cls(function, is_builtin, program_key=key, content=content)

    def prepare(self, precision: Precision, shape: tuple[int, ...], device: jax.Device) -> Partial:
        """Return it at `precision`, as a pytree whose leaves are its weights on `device`."""
        with _tracing_lock:
            if (key := (precision, shape, device)) not in self._prepared:
                with jax.default_device(device), translate_model_errors(shape):
                    self._prepared[key] = jax.device_put(self._trace(precision, shape), device)
            return self._prepared[key]

    def _trace(self, precision: Precision, shape: tuple[int, ...]) -> Partial:
        function = Partial(_AtPrecision(precision), self.function)
        if self.is_builtin:
            return function
        conditions = precision, shape, platform().is_cpu, are_kernels_enabled()
        key = self.program_key and (self.program_key, *conditions)
        return traced(function, key, *make_abstract_inputs(shape))


def inspect_trial_batch(inspect: Callable[[tuple[int, ...]], Any], shape: tuple[int, ...]) -> Any:
    try:
        return inspect((TRIAL_BATCH, *shape[1:]))
    except Exception:  # The model may take one batch size only.
        return inspect(shape)


def make_probe_inputs(shape: tuple[int, ...]) -> tuple[Array, Array]:
    image = np.random.RandomState(0).random(shape[1:]).astype(np.float32)
    return jnp.broadcast_to(image, shape), jnp.broadcast_to(jax.random.key(0), shape[:1])


def _compute_identity(model: Partial, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """A key for the model's program, if it has no callback; and that program with its weights."""

    def there_and_back(images: Array, keys: Array) -> Any:
        logits, pull_back = jax.vjp(lambda x: model(x, keys), images)
        return logits, pull_back(logits)

    def trace(shape: tuple[int, ...]) -> Any:
        with suppress(Exception):  # A hand-written gradient is part of the program.
            return jax.make_jaxpr(there_and_back)(*make_abstract_inputs(shape))
        return jax.make_jaxpr(lambda *inputs: model(*inputs))(*make_abstract_inputs(shape))

    closed = inspect_trial_batch(trace, shape)
    key, has_callback = program_key(closed.jaxpr)
    if not has_callback:
        return key, [key, closed.consts]
    # What a callback does is known only by its answer.
    answer = model(*make_probe_inputs((closed.in_avals[0].shape[0], *shape[1:])))[0]
    return None, [key, closed.consts, [f"{logit:.3g}" for logit in np.ravel(answer)]]


@contextmanager
def translate_model_errors(shape: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"The model failed on float32 images of shape {shape} ({cause_of(error)}). It must be "
            "a PyTorch module, or a JAX function from such a batch to logits, in inference mode, "
            "as module.bind(variables) is in Linen. With randomized=True it also takes a key."
        ) from error


def make_abstract_inputs(shape: tuple[int, ...]) -> tuple[jax.ShapeDtypeStruct, ...]:
    keys = jax.ShapeDtypeStruct(shape[:1], jax.random.key(0).dtype)
    return jax.ShapeDtypeStruct(shape, jnp.float32), keys


@jax.jit
def call_function(function: Partial, images: Array, keys: Array) -> Array:
    return function(images, keys)


def _apply_deterministic(model: Callable[[Array], Array], images: Array, keys: Array) -> Array:
    return model(images).astype(jnp.float32)


def _apply_randomized(model: Callable[[Array, Array], Array], images: Array, keys: Array) -> Array:
    """Each image is a batch of its own, so its noise depends on its key alone."""

    def alone(image: Array, key: Array) -> Array:
        return _apply_deterministic(lambda x: model(x, key), image[None], key)[0]

    return jax.vmap(alone)(images, keys)
