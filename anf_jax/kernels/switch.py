"""The one switch: trace a function, and put our kernels in place of its plain operations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from anf_jax.kernels.convolution import convolve
from anf_jax.kernels.depthwise import depthwise_conv2d
from anf_jax.kernels.first_layer import Formulation
from anf_jax.kernels.first_layer_tuning import (
    are_kernels_enabled,
    intercept_first_layer,
    select_formulation,
)
from anf_jax.kernels.pooling import LARGEST_POOL, pool
from anf_jax.layers.first_layer import ANF
from anf_jax.layers.normalization import BatchNorm
from anf_jax.runtime.platform import platform
from anf_jax.runtime.precision import get_precision
from anf_jax.tracing.relu import apply_relu, is_relu
from anf_jax.tracing.rewriting import Replacement, rewritten


class Formulations(NamedTuple):
    """The first layer's formulation in each mode."""

    training: Formulation
    inference: Formulation


# Parts of JAX's cache keys, so that a function traced with our kernels is never taken for plain.
_is_enabled = jax.make_user_context(default_value=False)
_fixed_formulations = jax.make_user_context(default_value=None)


def accelerated(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, with faster formulations of its layers.

    On a CPU it replaces convolutions and pools. On a GPU it replaces the `ANF` layer, and folds
    our backbones' BatchNorm into their convolutions in inference mode. `evaluate` and `train` do
    this themselves. Use it for loops of your own, inside `jax.grad` and `jax.jit`. The result has
    no forward-mode gradient.

    Args:
      function: Any JAX function of arrays or pytrees of them.

    Example:
      gradient = jax.jit(jax.grad(lambda x: anf_jax.accelerated(model)(x)[:, 0].sum()))
    """
    if not are_kernels_enabled():
        return function

    @wraps(function, updated=())
    def call(*arguments: Any) -> Any:
        with (
            _is_enabled(True),
            intercept_first_layer(_get_formulation),
            nn.intercept_methods(_fold_batch_norm),
        ):
            traced, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
        rule = _kernel_for if platform().is_cpu else _replace_relu
        results = jax.core.eval_jaxpr(rewritten(traced.jaxpr, rule), traced.consts)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


@contextmanager
def enable_kernels(formulations: Formulations | None = None) -> Iterator[None]:
    """Within this, our own networks use the kernels. `formulations` overrides the timed choice."""
    with _is_enabled(True), _fixed_formulations(formulations):
        yield


def accelerate_if_enabled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a part that its caller may differentiate, as a defence does its network."""
    return accelerated(function) if _is_enabled.value else function


def _get_formulation(layer: ANF, images: Array, train: bool) -> Formulation:
    if fixed := _fixed_formulations.value:
        return fixed.training if train else fixed.inference
    return select_formulation(layer, images.shape[1:], train, get_precision())


def _fold_batch_norm(method: Any, arguments: Any, options: Any, context: Any) -> Any:
    """Scale the kernel instead of its output, so that cuDNN can fuse the bias and the ReLU."""
    norm = context.module
    if type(norm) is BatchNorm and context.method_name == "normalize_convolution":
        convolution, kernel, train, bias = arguments
        if not train and not platform().is_cpu:
            gain, shift = norm.affine(None, 0, bias)
            output = convolution(kernel * gain)
            return output + shift.astype(output.dtype)
    return method(*arguments, **options)


def _replace_relu(operation: JaxprEqn, _: Sequence[JaxprEqn]) -> Replacement:
    return (apply_relu, operation.invars) if is_relu(operation) else None


def _kernel_for(operation: JaxprEqn, _: Sequence[JaxprEqn]) -> Replacement:
    name, about = operation.primitive.name, operation.params
    inputs: Any = operation.invars
    if name not in ("conv_general_dilated", "reduce_window_max") or inputs[0].aval.ndim != 4:
        return None
    dilations = (about[key] for key in about if key.endswith("_dilation"))
    ordinary = all(set(dilation) == {1} for dilation in dilations)
    types = {variable.aval.dtype for variable in inputs + operation.outvars}
    if not ordinary or types not in ({jnp.dtype("float32")}, {jnp.dtype("bfloat16")}):
        return None
    strides, margins = tuple(about["window_strides"]), tuple(map(tuple, about["padding"]))
    if min(map(min, margins)) < 0:
        return None
    if name == "reduce_window_max":
        sizes = tuple(about["window_dimensions"])
        return (_pool(sizes, strides, margins), inputs) if max(sizes) <= LARGEST_POOL else None

    order, groups = about["dimension_numbers"], about["feature_group_count"]
    filters, channels, height, width = (inputs[1].aval.shape[axis] for axis in order.rhs_spec)
    square = height == width and len(set(strides)) == 1 and about["batch_group_count"] == 1
    if square and (groups == 1 or (groups, channels) == (filters, 1)):
        return _convolution(order, strides[0], margins, depthwise=groups > 1), inputs
    return None


@cache  # Layers of one shape are then traced once.
def _pool(sizes: Any, strides: Any, margins: Any) -> Callable[[Array], Array]:
    geometry = {axis: (sizes[axis], strides[axis], margins[axis]) for axis in (3, 2, 1, 0)}
    return jax.jit(lambda x: pool(x, {a: g for a, g in geometry.items() if g != (1, 1, (0, 0))}))


@cache
def _convolution(order: Any, stride: int, margins: Any, depthwise: bool) -> Callable[..., Array]:
    def kernel_call(x: Array, kernel: Array) -> Array:
        (n, c, h, w), (o, i, rows, columns) = order.lhs_spec, order.rhs_spec
        x, kernel = x.transpose(n, h, w, c), kernel.transpose(rows, columns, i, o)
        if depthwise:
            y = depthwise_conv2d(x, kernel.astype(jnp.float32), stride, margins)
        else:
            padding = min(map(min, margins))
            uneven = [(low - padding, high - padding) for low, high in margins]
            x = jnp.pad(x, ((0, 0), *uneven, (0, 0))) if any(map(any, uneven)) else x
            y = convolve(x, kernel.astype(jnp.float32), stride, padding)
        return jnp.moveaxis(y, (0, 3, 1, 2), order.out_spec)

    return jax.jit(kernel_call)
