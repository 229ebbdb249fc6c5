"""Keep freed memory in the process, where glibc would return it to the kernel after every step."""

import ctypes
import platform
from pathlib import Path

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = 1, -1, -4, -8
TOLERATED_GROWTH, CALM_STEPS = 1.2, 30
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_keeping = False


def keep_freed_memory() -> None:
    """Spare each CPU step the page faults of mapping its scratch memory afresh.

    Threads keep the arena that they first used, so this works best before JAX starts its own.
    """
    global _keeping
    if _GLIBC:
        _keeping = True
        _GLIBC.mallopt(M_MXFAST, 0)  # Unmerged slivers would keep large blocks from being reused.
        _GLIBC.mallopt(M_MMAP_MAX, 0)
        _GLIBC.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        _GLIBC.mallopt(M_ARENA_MAX, 1)


class MemoryWatch:
    """Kept blocks fragment and pile up. This hands them back whenever the process has grown."""

    def __init__(self) -> None:
        self._steady: int | None = 0  # So the first step returns what compiling it used.
        self._tolerance, self._steps_since_trim = TOLERATED_GROWTH, CALM_STEPS

    def after_step(self) -> None:
        if not (_GLIBC and _keeping):
            return
        resident = int(Path("/proc/self/statm").read_text().split()[1])
        self._steps_since_trim += 1
        if self._steady is None:
            self._steady = resident
        elif resident > self._tolerance * self._steady:
            # Scratch that alternates between two places would be faulted in afresh at every step.
            if self._steps_since_trim < CALM_STEPS:
                self._tolerance *= TOLERATED_GROWTH
            _GLIBC.malloc_trim(0)
            self._steady, self._steps_since_trim = None, 0
