"""This machine's cores, memory and cache folder, within any container's or Slurm's limits."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

MOST_CORES = 16  # Beyond this, the Python that feeds them is the limit.
CGROUP = Path("/sys/fs/cgroup")


def cpu_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1, MOST_CORES, int(os.environ.get("SLURM_CPUS_PER_TASK") or MOST_CORES)]
    with suppress(OSError, ValueError):  # A container without a limit has "max" there.
        quota, period = map(int, (CGROUP / "cpu.max").read_text().split())
        limits.append(math.ceil(quota / period))
    return min(limits)


def memory_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE") or 0):
        limits.append(megabytes << 20)
    with suppress(OSError, ValueError):
        limits.append(int((CGROUP / "memory.max").read_text()))
    return min(limits)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "anf_jax"


def in_parallel[T](function: Callable[..., T], workers: int, *items: Iterable[Any]) -> list[T]:
    """Independent calls, a thread for each worker. XLA and Pillow let go of Python's lock."""
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(function, *items))


def interleave_in_threads[T](
    iterators: list[Iterator[T]], wrapper: Callable[[Callable[[], T | None]], T | None]
) -> Iterator[T]:
    """Advance the iterators side by side, each inside `wrapper`, and yield items as they come."""
    with ThreadPoolExecutor(len(iterators)) as pool:

        def request_item(iterator: Iterator[T]) -> Future[T | None]:
            return pool.submit(wrapper, partial(next, iterator, None))

        running = {request_item(iterator): iterator for iterator in iterators}
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                iterator = running.pop(future)
                if (item := future.result()) is not None:
                    running[request_item(iterator)] = iterator
                    yield item


def largest_divisor(batch: int, most: float) -> int:
    """At least 1, however small `most` is."""
    return max(size for size in range(1, int(min(max(most, 1), batch)) + 1) if batch % size == 0)
