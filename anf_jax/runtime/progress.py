"""The package's log, and progress bars that show only where that log is being read."""

import logging
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("anf_jax")


def progress(items: Iterable[Any] | None, name: str, total: int, **options: Any) -> tqdm:
    hidden = None if log.isEnabledFor(logging.INFO) else True
    return tqdm(items, name, total, leave=False, disable=hidden, delay=1, smoothing=0, **options)
