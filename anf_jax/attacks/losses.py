"""Per-image losses for attacks to raise, and the margin by which an image is judged."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from anf_jax.attacks.threat import TINY


def logit_of(logits: Array, classes: Array) -> Array:
    return jnp.take_along_axis(logits, classes[:, None], axis=1)[:, 0]


def rivals(logits: Array, labels: Array) -> Array:
    """The logits with the true class struck out."""
    return jnp.where(jax.nn.one_hot(labels, logits.shape[1], dtype=bool), -jnp.inf, logits)


def margin(logits: Array, labels: Array) -> Array:
    """The true logit's lead. It is positive exactly when the prediction is right and a number."""
    lead = logit_of(logits, labels) - rivals(logits, labels).max(1)
    lead = jnp.where(
        logits.argmax(1) == labels, jnp.maximum(lead, jnp.finfo(lead.dtype).tiny), lead
    )
    # A class may be masked with -inf; NaN and +inf are never right.
    return jnp.where((logits < jnp.inf).all(1) & (logits.max(1) > -jnp.inf), lead, -jnp.inf)


def cross_entropy(logits: Array, labels: Array) -> Array:
    return -logit_of(jax.nn.log_softmax(logits), labels)


def log_odds(logits: Array, labels: Array) -> Array:
    """log((1 - p) / p) of the true class: cross-entropy's order and gradient direction.

    Unlike cross-entropy, its gradient does not round to zero on a confident model.
    """
    return jax.nn.logsumexp(rivals(logits, labels), axis=1) - logit_of(logits, labels)


def targeted_margin(logits: Array, labels: Array, targets: Array) -> Array:
    return logit_of(logits, targets) - logit_of(logits, labels)


def dlr(logits: Array, labels: Array) -> Array:
    """Difference of logits ratio (Croce and Hein, 2020); with two classes, the difference."""
    difference = rivals(logits, labels).max(1) - logit_of(logits, labels)
    if logits.shape[1] < 3:
        return difference
    top, _ = lax.top_k(logits, 3)
    return difference / (top[:, 0] - top[:, 2] + TINY)


def targeted_dlr(logits: Array, labels: Array, targets: Array) -> Array:
    """The targeted ratio; with under four classes, the difference."""
    difference = targeted_margin(logits, labels, targets)
    if logits.shape[1] < 4:
        return difference
    top, _ = lax.top_k(logits, 4)
    return difference / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + TINY)
