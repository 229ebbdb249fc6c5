import time

import jax
import pytest

from anf_jax.kernels import autotuning
from anf_jax.kernels.autotuning import select_fastest


@pytest.fixture
def candidates(tmp_path, monkeypatch):
    monkeypatch.setattr(autotuning, "cache_folder", lambda: tmp_path)

    def fail_to_compile():
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED")

    return {
        "slow": lambda: lambda: time.sleep(0.02),
        "unsupported": fail_to_compile,
        "out_of_memory": lambda: fail_to_compile,
        "fast": lambda: lambda: None,
    }


def test_the_fastest_candidate_is_timed_once_for_each_condition(candidates):
    assert select_fastest(candidates, "a") == "fast"
    autotuning._selected_names.clear()  # As in another process.
    swapped = candidates | {"fast": candidates["slow"], "slow": candidates["fast"]}
    assert select_fastest(swapped, "a") == "fast"
    assert select_fastest(swapped, "b") == "slow"


def test_a_truncated_cache_entry_is_replaced(candidates, tmp_path):
    select_fastest(candidates, "a")
    (path,) = tmp_path.rglob("*.json")
    path.write_text('{"slow": 0')
    autotuning._selected_names.clear()
    assert select_fastest(candidates, "a") == "fast" and "fast" in path.read_text()
