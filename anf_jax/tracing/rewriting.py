"""Replace single operations of a traced JAX function, at any depth."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

# Given an operation and those before it: a function to run in its place and its inputs, or None.
Replacement = tuple[Callable[..., Any], Sequence[Any]] | None
Rule = Callable[[JaxprEqn, Sequence[JaxprEqn]], Replacement]
# Functions with a gradient of their own are left as they are. So are branches, which hold kernels.
OPAQUE = ("custom_vjp", "custom_jvp", "cond")


def rewritten(jaxpr: Any, rule: Rule) -> Any:
    """The same object, if the rule applies nowhere."""
    if isinstance(jaxpr, ClosedJaxpr) and jaxpr.jaxpr is not jaxpr:
        inner = rewritten(jaxpr.jaxpr, rule)
        return jaxpr if inner is jaxpr.jaxpr else ClosedJaxpr(inner, jaxpr.consts)
    if not isinstance(jaxpr, Jaxpr):
        return jaxpr
    operations = [_replaced(operation, jaxpr.eqns, rule) for operation in jaxpr.eqns]
    unchanged = all(new is old for new, old in zip(operations, jaxpr.eqns, strict=True))
    return jaxpr if unchanged else jaxpr.replace(eqns=operations)


def _replaced(operation: JaxprEqn, others: Sequence[JaxprEqn], rule: Rule) -> JaxprEqn:
    if replacement := rule(operation, others):
        function, inputs = replacement
        (call,) = jax.make_jaxpr(function)(*(variable.aval for variable in inputs)).eqns
        return call.replace(invars=list(inputs), outvars=operation.outvars)
    if operation.primitive.name.startswith(OPAQUE):
        return operation
    params = {name: rewritten(value, rule) for name, value in operation.params.items()}
    unchanged = all(params[name] is value for name, value in operation.params.items())
    return operation if unchanged else operation.replace(params=params)
