"""Device memory: sharing it with PyTorch, and recovering when it runs out."""

import os
from functools import cache
from importlib.util import find_spec

import jax

from anf_jax.errors import InputError
from anf_jax.runtime.process import PREALLOCATE_VARIABLE
from anf_jax.runtime.progress import log

OUT_OF_MEMORY_MESSAGES = ("resource_exhausted", "out of memory", "can't allocate memory")


def is_out_of_memory(error: Exception) -> bool:
    """Match the message, since XLA wraps a PyTorch callback's error in several exception types."""
    message = str(error).lower()
    return any(text in message for text in OUT_OF_MEMORY_MESSAGES)


def halve_batch_size(batch_size: int, error: Exception) -> int:
    """Return the batch size to retry with. Raise `error` again unless memory ran out."""
    if not is_out_of_memory(error):
        raise error
    if batch_size == 1:
        raise InputError(
            "The device ran out of memory with batch_size=1. Stop other jobs on it, or use a "
            "device with more memory."
        ) from error
    log.info(f"Out of memory with batch_size={batch_size}. Continuing with {batch_size // 2}.")
    return batch_size // 2


@cache
def initialize_backend() -> None:
    """Start JAX's backend. If PyTorch is installed, JAX leaves it the GPU memory it can spare.

    By default JAX takes 75% at once. It reads the variable only while its backend starts, so the
    environment is left unchanged.
    """
    shares_memory = PREALLOCATE_VARIABLE not in os.environ and find_spec("torch")
    if shares_memory:
        os.environ[PREALLOCATE_VARIABLE] = "false"
    try:
        jax.devices()
    finally:
        if shares_memory:
            del os.environ[PREALLOCATE_VARIABLE]
