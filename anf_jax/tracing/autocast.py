"""Automatic float16 for any JAX function, and the loss scaling that its gradient needs.

Convolutions and matrix products run in float16. So do the cheap operations between them, so that
activations are stored in float16. Everything else, such as a sum or an exponential, gets float32.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.tree_util import Partial

from anf_jax.tracing.relu import apply_relu, is_relu

PRODUCTS = ("conv_general_dilated", "dot_general")
# These run in float16 if their full-size operands already have that type.
TYPE_PRESERVING = (
    *("add", "add_any", "sub", "mul", "neg", "max", "min", "select_n", "reduce_window_max"),
    *("pad", "concatenate", "slice", "dynamic_slice", "reshape", "squeeze", "transpose", "rev"),
    *("broadcast_in_dim", "copy", "stop_gradient"),
)
# Their bodies are converted, and their operands and results stay float32.
CONTROL_FLOW = ("scan", "while")
# The largest entry of each image's cotangent: the middle of float16's range, on a log scale.
LOSS_SCALE = 2.0**8
# A scaled gradient whose largest entry is below this has lost its small entries to underflow.
MIN_SCALED_GRADIENT = 2.0**-6


def autocast(function: Callable[..., Array]) -> Callable[..., Array]:
    """Return `function` with its arithmetic in float16, and its result in the original type."""

    def call_in_float16(*arguments: Any) -> Array:
        traced = jax.make_jaxpr(lambda: function(*arguments))()
        return _evaluate_with_original_types(traced.jaxpr, traced.consts)[0]

    return call_in_float16


def _evaluate_with_original_types(jaxpr: Jaxpr, consts: Sequence[Any], *inputs: Any) -> list[Any]:
    return _restore_types(_evaluate_jaxpr(jaxpr, consts, inputs), jaxpr.outvars)


def _evaluate_jaxpr(jaxpr: Jaxpr, consts: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """Interpret `jaxpr`. A variable that it declares as float32 may hold a float16 value."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

    def read_value(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        outputs = _evaluate_equation(equation, list(map(read_value, equation.invars)))
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read_value, jaxpr.outvars))


def _evaluate_equation(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        return _evaluate_jaxpr(params["jaxpr"].jaxpr, params["jaxpr"].consts, operands)
    if is_relu(equation):
        return [apply_relu(*operands)]
    if name in CONTROL_FLOW:
        params = {key: _convert_body(value) for key, value in params.items()}
    elif equation.outvars and _is_float32(equation.outvars[0]):
        output: Any = equation.outvars[0]
        if name == "convert_element_type" and _is_float16(operands[0]):
            return operands
        if name in PRODUCTS and all(map(_is_float32, equation.invars)):
            # A matrix may be the logits, whose differences need more than 10 bits.
            output_type = jnp.dtype("float32" if output.aval.ndim <= 2 else "float16")
            params = params | {"preferred_element_type": output_type, "precision": None}
            return _bind_primitive(equation, _cast_to_float16(operands, equation.invars), params)
        if name in TYPE_PRESERVING and _has_float16_operands(equation, operands):
            return _bind_primitive(equation, _cast_to_float16(operands, equation.invars), params)
    return _bind_primitive(equation, _restore_types(operands, equation.invars), params)


def _convert_body(parameter: Any) -> Any:
    if not isinstance(parameter, ClosedJaxpr):
        return parameter
    body = partial(_evaluate_with_original_types, parameter.jaxpr, parameter.consts)
    return jax.make_jaxpr(body)(*parameter.in_avals)


def _has_float16_operands(equation: JaxprEqn, operands: list[Any]) -> bool:
    """Smaller operands, such as a bias or a padding value, follow the type of the largest."""
    pairs: Iterable[tuple[Any, Any]] = zip(equation.invars, operands, strict=True)
    floats = [(variable.aval, value) for variable, value in pairs if _is_float32(variable)]
    largest_size = max((aval.size for aval, _ in floats), default=0)
    largest = [value for aval, value in floats if aval.size == largest_size]
    return bool(largest) and all(map(_is_float16, largest))


def _bind_primitive(equation: JaxprEqn, operands: list[Any], params: dict[str, Any]) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*operands, **primitive.get_bind_params(params))
    return outputs if primitive.multiple_results else [outputs]


def _cast_to_float16(values: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
    return [
        lax.convert_element_type(value, jnp.float16) if _is_float32(variable) else value
        for value, variable in zip(values, variables, strict=True)
    ]


def _restore_types(values: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
    return [
        value.astype(jnp.float32) if _is_float16(value) and _is_float32(variable) else value
        for value, variable in zip(values, variables, strict=True)
    ]


def _is_float32(variable: Any) -> bool:
    return getattr(variable.aval, "dtype", None) == jnp.float32


def _is_float16(value: Any) -> bool:
    return getattr(value, "dtype", None) == jnp.float16


@jax.custom_vjp
def apply_with_loss_scaling(model: Partial, images: Array, keys: Array) -> Array:
    """Return `model(images, keys)`, whose backward pass is scaled for each image separately.

    An image whose gradient underflows gets an all-zero one, which the engine detects.
    """
    return model(images, keys)


def _run_forward(model: Partial, images: Array, keys: Array) -> tuple[Array, Any]:
    return jax.vjp(lambda x: model(x, keys), images)


def _run_scaled_backward(pull_back: Any, cotangent: Array) -> tuple[None, Array, None]:
    peak = jnp.abs(cotangent).max(1, keepdims=True)
    (gradient,) = pull_back(LOSS_SCALE * (cotangent / jnp.where(peak > 0, peak, 1)))
    underflows = jnp.abs(gradient).max((1, 2, 3), keepdims=True) < MIN_SCALED_GRADIENT
    return None, jnp.where(underflows, 0, gradient / LOSS_SCALE * peak[:, :, None, None]), None


apply_with_loss_scaling.defvjp(_run_forward, _run_scaled_backward)
