"""A straight-through gradient for a JAX model that rounds or casts (Athalye et al., 2018)."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from anf_jax.attacks.stand_in import with_gradient_of
from anf_jax.models.adapters import Adapter
from anf_jax.tracing.rewriting import Replacement, rewritten

ROUNDINGS = ("round", "floor", "ceil")
CAST = "convert_element_type"


def straight_through(model: Adapter, shape: tuple[int, ...]) -> Callable[..., Array] | None:
    """None unless the rounding lies between the images and the logits."""

    def smooth(images: Array, *key: Array) -> Array:
        traced = jax.make_jaxpr(lambda *inputs: model(*inputs))(images, *key)
        return jax.core.eval_jaxpr(rewritten(traced.jaxpr, _rule), traced.consts, images, *key)[0]

    inputs = jax.ShapeDtypeStruct(shape, jnp.float32), *[jax.random.key(0)] * model.randomized
    jaxpr = jax.make_jaxpr(lambda *inputs: model(*inputs))(*inputs).jaxpr
    from_images = {jaxpr.invars[0]}
    for operation in jaxpr.eqns:
        if any(not isinstance(v, Literal) and v in from_images for v in operation.invars):
            from_images.update(operation.outvars)
    touched = [step for step in jaxpr.eqns if from_images.issuperset(step.outvars)]
    on_the_way = jaxpr.replace(eqns=touched)
    return None if rewritten(on_the_way, _rule) is on_the_way else smooth


def _rule(operation: JaxprEqn, others: Sequence[JaxprEqn]) -> Replacement:
    def run(x: Array) -> Array:
        return operation.primitive.bind(x, **operation.params)

    if operation.primitive.name in ROUNDINGS:
        return jax.jit(
            lambda x: with_gradient_of(run(jax.lax.stop_gradient(x)), x)
        ), operation.invars
    if operation.primitive.name == CAST and _is(jnp.floating, operation.outvars[0]):
        (integers,) = operation.invars
        casts = (step for step in others if step.primitive.name == CAST)
        source = next((step.invars[0] for step in casts if step.outvars[0] is integers), None)
        if source is not None and _is(jnp.integer, integers) and _is(jnp.floating, source):
            passed = jax.jit(lambda n, x: with_gradient_of(run(n), x.astype(run(n).dtype)))
            return passed, [integers, source]
    return None


def _is(kind: Any, variable: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, kind)
