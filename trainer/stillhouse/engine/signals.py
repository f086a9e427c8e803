"""Turning SIGTERM and SIGINT into a request to stop after the step."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread

from stillhouse import console

received: list[int] = []  # the signals that training has put off until it has saved


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a test of whether to stop. A launcher that died without passing the signal on counts as a request.

    Repeats are ignored: one Ctrl-C arrives twice, from the terminal and from the launcher.
    """
    earlier, parent = len(received), os.getppid()
    numbers = (signal.SIGTERM, signal.SIGINT) if current_thread() is main_thread() else ()  # only it can have handlers
    before = {number: signal.signal(number, lambda got, _: received.append(got)) for number in numbers}
    try:
        yield lambda: len(received) > earlier or (console.under_launcher() and os.getppid() != parent)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
