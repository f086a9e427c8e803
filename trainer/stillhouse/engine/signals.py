"""Turning SIGTERM and SIGINT into a request to stop after the step."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event


@contextmanager
def stop_requests() -> Iterator[Event]:
    """Repeats are ignored: one Ctrl-C arrives twice, from the terminal and from the launcher."""
    requested = Event()
    before = {number: signal.signal(number, lambda *_: requested.set()) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
