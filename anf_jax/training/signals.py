"""Holding back SIGTERM and Ctrl-C until the training state is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

HELD = (signal.SIGTERM, signal.SIGINT)


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """Collects signals; the first takes its course at the end. A second Ctrl-C acts at once."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()

    def hold(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    handlers = {number: signal.signal(number, hold) for number in HELD if in_main_thread}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if received:
        signal.raise_signal(received[0])
        raise SystemExit(128 + received[0])  # The handler returned, but the training is unfinished.
