"""The precisions at which a model is run."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

import jax


class Precision(StrEnum):
    """Both reduced precisions have 10 mantissa bits. TF32 keeps float32's range at half the speed.

    A device without TF32 computes it as float32.
    """

    FLOAT16 = "float16"
    TF32 = "tf32"
    FLOAT32 = "float32"


# A user context is part of JAX's cache keys, so a trace is never reused at another precision.
_precision = jax.make_user_context(default_value=Precision.FLOAT32)


@contextmanager
def use_precision(precision: Precision) -> Iterator[None]:
    """Trace at `precision`, whatever the caller's `jax_default_matmul_precision` is."""
    matmul_precision = "highest" if precision is Precision.FLOAT32 else "default"
    with _precision(precision), jax.default_matmul_precision(matmul_precision):
        yield


def get_precision() -> Precision:
    """Return the precision of the current trace, for code that `autocast` cannot see into."""
    return _precision.value
