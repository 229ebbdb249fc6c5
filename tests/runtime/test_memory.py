import os

import jax
import pytest

from anf_jax.runtime import memory
from anf_jax.runtime.process import PREALLOCATE_VARIABLE


@pytest.mark.parametrize(
    ("has_torch", "user_value", "expected"),
    [(True, None, "false"), (True, "true", "true"), (False, None, None)],
)
def test_jax_starts_without_preallocation_beside_pytorch(
    has_torch, user_value, expected, monkeypatch
):
    values = []
    monkeypatch.setattr(os, "environ", {PREALLOCATE_VARIABLE: user_value} if user_value else {})
    monkeypatch.setattr(memory, "find_spec", lambda name: has_torch)
    monkeypatch.setattr(jax, "devices", lambda: values.append(os.environ.get(PREALLOCATE_VARIABLE)))
    memory.initialize_backend.__wrapped__()
    assert values == [expected] and os.environ.get(PREALLOCATE_VARIABLE) == user_value


def test_only_running_out_of_memory_halves_the_batch():
    assert memory.halve_batch_size(9, ValueError("INTERNAL: CUDA out of memory.")) == 4
    with pytest.raises(KeyError):
        memory.halve_batch_size(9, KeyError("memory"))
