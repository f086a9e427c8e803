"""Terminal output. Rank 0 speaks for the job, on stdout: `accelerate launch` hides the terminal behind stderr."""

import logging
import os
import re
import shlex
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

PLAIN_LINE_SECONDS = 15
# What a terminal would obey or cannot encode: control codes but for tab and newline, the codes that reverse the
# direction of text, and lone surrogates.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

terminal = Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 200)


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def under_launcher() -> bool:
    return bool({"ACCELERATE_MIXED_PRECISION", "LOCAL_RANK"} & os.environ.keys())


def arguments() -> str:
    """What followed the launcher in this command, for advice on how to run it again."""
    script = sys.argv[0] if sys.argv[0].endswith("/main.py") else "-m stillhouse"
    return f"{script} {shlex.join(argument for argument in sys.argv[1:] if argument != 'train')}"


def use_stderr() -> None:
    """For commands whose stdout is data."""
    terminal.stderr = True


@contextmanager
def silenced() -> Iterator[None]:
    before, terminal.quiet = terminal.quiet, True
    try:
        yield
    finally:
        terminal.quiet = before


def printable(text: str) -> str:
    """Spells out control characters, as Python writes them. Any message may quote the user's data."""
    return CONTROL.sub(lambda found: found.group().encode("unicode_escape").decode(), text)


def _printable_text(text: Text) -> Text:
    result = Text(style=text.style)
    for segment in text.render(terminal):
        result.append(printable(segment.text), segment.style)
    return result


def say(message: str | Text = "", style: str | None = None) -> None:
    if is_main():
        shown = _printable_text(message) if isinstance(message, Text) else printable(str(message))
        terminal.print(shown, style=style, soft_wrap=True)


def stream(piece: str) -> None:
    """Adds to the current line."""
    print(printable(piece), end="", flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}", "yellow")


def number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"
    return "-" if value is None else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(n_bytes: float) -> str:
    return f"{n_bytes / 2**30:.2f} GiB" if n_bytes >= 2**30 else f"{n_bytes / 2**20:.1f} MiB"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    grid = Table(box=None, header_style="bold", pad_edge=False)
    for name in header:
        grid.add_column(printable(name), overflow="fold")
    for row in rows:
        grid.add_row(*(printable(number(cell)) for cell in row))
    if is_main():
        terminal.print(grid)


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `update(done, note="")`, which draws a bar on a terminal and prints a line now and then elsewhere.

    After an update with `new_pace=True`, the time left is estimated from the later ones alone.
    """
    if is_main() and terminal.is_terminal:
        columns = (
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[note]}", markup=False),
        )
        with Progress(*columns, console=terminal, speed_estimate_period=600) as bar:
            task = bar.add_task(printable(label), total=total, completed=done, note="")

            def draw(now: int, note: str = "", new_pace: bool = False) -> None:
                (bar.reset if new_pace else bar.update)(task, completed=now, note=printable(note))

            yield draw
        return

    started = printed = time.monotonic()
    shown = done

    def update(now: int, note: str = "", new_pace: bool = False) -> None:
        nonlocal started, printed, done, shown
        if new_pace and now != total:
            started, done, shown = time.monotonic(), now, now
        if now > shown and (now == total or time.monotonic() - printed > PLAIN_LINE_SECONDS):
            printed, shown = time.monotonic(), now
            count = f"{now:,}"
            if total:
                left = (printed - started) / (now - done) * max(total - now, 0)
                count += f"/{total:,}, {timedelta(seconds=round(left))} left"
            say(f"{label}: {count}  {note}".rstrip())

    yield update


def quiet_libraries() -> None:
    """Silences warnings that the user can do nothing about. Call it before importing the libraries."""
    if os.environ.get("STILLHOUSE_DEBUG"):
        return
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
