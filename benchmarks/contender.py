"""What runs in each side's own process: one prepared workload, timed on request."""

import ctypes
import gc
import re
import resource
import time
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from anf_jax.runtime.allocator import keep_freed_memory

RETRIES, TOLERATED_PAGES_A_SECOND = 4, 10_000
_timed: Any = None


class Timing(NamedTuple):
    seconds: float
    answer: Any
    peak_gb: float


def start(side: str, as_library: bool) -> None:
    keep_freed_memory()
    import_module(f"benchmarks.{side}_work").start(as_library)


def prepare(side: str, *arguments: Any) -> None:
    global _timed
    _timed = None
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    _timed = import_module(f"benchmarks.{side}_work").prepare(*arguments)


def run_warm(side: str) -> Timing:
    """A call during which the heap grew is made again: a long job pays for those pages once."""
    for _ in range(RETRIES):
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        timing = run(side)
        fresh_pages = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
        if fresh_pages < TOLERATED_PAGES_A_SECOND * timing.seconds:
            break
    return timing


def run(side: str) -> Timing:
    began = time.perf_counter()
    answer = _timed()
    seconds = time.perf_counter() - began
    on_device = import_module(f"benchmarks.{side}_work").device_peak()
    on_host = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return Timing(seconds, answer, (on_device or int(on_host[1]) * 1024) / 1e9)


def ask(side: str, name: str, *arguments: Any) -> Any:
    return getattr(import_module(f"benchmarks.{side}_work"), name)(*arguments)
