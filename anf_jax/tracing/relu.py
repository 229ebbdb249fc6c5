"""A ReLU whose gradient reads its output, and the test that finds ReLUs in a program."""

from functools import cache

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn


@jax.custom_jvp
def apply_relu(x: Array) -> Array:
    """`jax.nn.relu`, except that nothing else reads `x`: cuDNN can fuse it into a convolution."""
    return jnp.maximum(x, 0)


@apply_relu.defjvp
def _differentiate_relu(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    output = apply_relu(*primals)
    return output, jnp.where(output > 0, tangents[0], 0)


def is_relu(equation: JaxprEqn) -> bool:
    """Match the source location, since a user's `relu` may have a gradient of its own."""
    is_call = equation.primitive.name == "custom_jvp_call"
    return is_call and _get_source_location(equation) in _find_relu_locations()


def _get_source_location(equation: JaxprEqn) -> str:
    return equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info


@cache
def _find_relu_locations() -> set[str]:
    traces = (jax.make_jaxpr(function)(0.0) for function in (jax.nn.relu, apply_relu))
    return {_get_source_location(trace.eqns[0]) for trace in traces}
