"""Turning SIGTERM and SIGINT into a request to stop after the step."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, current_thread, main_thread

from stillhouse import console


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a test of whether to stop. A launcher that died without passing the signal on counts as a request.

    Repeats are ignored: one Ctrl-C arrives twice, from the terminal and from the launcher.
    """
    requested, parent = Event(), os.getppid()
    numbers = (signal.SIGTERM, signal.SIGINT) if current_thread() is main_thread() else ()  # only it can have handlers
    before = {number: signal.signal(number, lambda *_: requested.set()) for number in numbers}
    try:
        yield lambda: requested.is_set() or (console.under_launcher() and os.getppid() != parent)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
