"""Choose between formulations of one computation by timing them once, and cache the choice."""

import json
import math
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

import anf_jax
from anf_jax.keys import content_key
from anf_jax.runtime.host import cache_folder, in_parallel
from anf_jax.runtime.progress import log

TIMED_ROUND_COUNT = 3
CALLS_PER_ROUND = 4
# Compiles a candidate, and returns a call that runs it on sample data.
Candidate = Callable[[], Callable[[], Any]]

_selected_names: dict[Path, str] = {}
_timing_lock = threading.Lock()


def select_fastest(candidates: Mapping[str, Candidate], conditions: Any) -> str:
    """Return the name of the fastest candidate under `conditions`, such as shapes and precision.

    The choice is cached on disk for this kind of device and these library versions. Candidates run
    in threads of their own, so this may be called while JAX is tracing.
    """
    versions = jax.__version__, anf_jax.__version__
    key = content_key(conditions, list(candidates), jax.local_devices()[0].device_kind, versions)
    path = cache_folder() / "autotuning" / f"{key}.json"
    with _timing_lock:
        if path not in _selected_names:
            seconds = _read_timings(path)
            if seconds.keys() != candidates.keys():
                seconds = _time_candidates(candidates)
                _write_timings(path, seconds)
            _selected_names[path] = min(seconds, key=seconds.__getitem__)
    return _selected_names[path]


def _time_candidates(candidates: Mapping[str, Candidate]) -> dict[str, float]:
    """Compile them all in parallel, and then time one at a time. A failure has infinite time."""

    def compile_candidate(name: str) -> Callable[[], Any] | None:
        try:
            return candidates[name]()
        except jax.errors.JaxRuntimeError as error:
            log.debug(f"The formulation {name} failed to compile: {error}")
            return None

    calls = in_parallel(compile_candidate, len(candidates), candidates)
    return dict(zip(candidates, in_parallel(_time_call, 1, calls), strict=True))


def _time_call(call: Callable[[], Any] | None) -> float:
    seconds = math.inf
    if call is None:
        return seconds
    with suppress(jax.errors.JaxRuntimeError):  # Such as running out of memory.
        for _ in range(TIMED_ROUND_COUNT):
            start_time = time.perf_counter()
            jax.block_until_ready([call() for _ in range(CALLS_PER_ROUND)])
            seconds = min(seconds, (time.perf_counter() - start_time) / CALLS_PER_ROUND)
    return seconds


def _read_timings(path: Path) -> dict[str, float]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}


def _write_timings(path: Path, seconds: dict[str, float]) -> None:
    with suppress(OSError):  # Without a writable cache, the next process times them again.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(seconds, file)
        Path(file.name).replace(path)
