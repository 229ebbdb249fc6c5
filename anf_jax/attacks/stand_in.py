"""True values forwards, another function's gradient backwards (BPDA; Athalye et al., 2018)."""

from jax import Array, lax


def with_gradient_of(value: Array, stand_in: Array) -> Array:
    """Exactly `value`, differentiated as if it were `stand_in`."""
    return lax.stop_gradient(value) + (stand_in - lax.stop_gradient(stand_in))
