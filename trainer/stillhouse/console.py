"""Terminal output. Rank 0 speaks for the job, on stdout: `accelerate launch` hides the terminal behind stderr."""

import io
import json
import logging
import os
import re
import shlex
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

PLAIN_LINE_SECONDS, CELL_LINE_SECONDS = 15, 0.5
# What a terminal would obey or cannot encode: control codes but for tab and newline, the codes that reverse the
# direction of text, and lone surrogates.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# A notebook's cell is no terminal, whatever its kernel says. It takes plain text, and a return goes back in the line.
IN_A_CELL = Console().is_jupyter
terminal = Console(
    highlight=False,
    markup=False,
    emoji=False,
    width=None if sys.stdout.isatty() else 200,
    force_jupyter=False,
    force_terminal=False if IN_A_CELL else None,
)
_live_line = ""  # the progress that stands in a cell's last line


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def under_launcher() -> bool:
    return bool({"ACCELERATE_MIXED_PRECISION", "LOCAL_RANK"} & os.environ.keys())


def typed(*words: object) -> str:
    """As the user would type them, with the quotes that this system's shell needs."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join(list(map(str, words)))


def in_python(path: object) -> str:
    """A path or a name as a string in the lines of Python that we print. Windows reads `/` too."""
    return json.dumps(str(path).replace(os.sep, "/"), ensure_ascii=False)


def arguments() -> str:
    """What followed the launcher in this command, for advice on how to run it again."""
    script = [sys.argv[0]] if os.path.basename(sys.argv[0]) == "main.py" else ["-m", "stillhouse"]
    return typed(*script, *(argument for argument in sys.argv[1:] if argument != "train"))


def use_utf_8() -> None:
    """Files and pipes would get the system's code page. A terminal keeps its own, and may lack a character."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            errors = "surrogateescape" if stream is sys.stdin else "replace"
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors=errors)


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
        _write_over("")
        shown = _printable_text(message) if isinstance(message, Text) else printable(str(message))
        terminal.print(shown, style=style, soft_wrap=True)


def _write_over(line: str) -> None:
    global _live_line
    if (line or _live_line) and not terminal.quiet:
        print(f"\r{line:{len(_live_line)}}", end="" if line else "\r", file=terminal.file, flush=True)
        _live_line = line


def stream(piece: str) -> None:
    """Adds to the current line."""
    print(printable(piece), end="", flush=True)


def aside(piece: str) -> None:
    """Adds to the current line of the messages, faintly."""
    terminal.print(printable(piece), style="dim", end="", soft_wrap=True)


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
        _write_over("")
        terminal.print(grid)


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `update(done, note="")`, which draws a bar on a terminal and prints a line now and then elsewhere.

    With None for `done`, only the note changes. After an update with `new_pace=True`, the time left is estimated from
    the later ones alone.
    """
    if not (is_main() and terminal.is_terminal):
        yield _PlainProgress(label, total, done).update
        return
    # Where the line is too long, only the note gives way.
    columns = (
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
        BarColumn(10, table_column=Column(no_wrap=True)),
        MofNCompleteColumn(table_column=Column(no_wrap=True)),
        TimeRemainingColumn(table_column=Column(no_wrap=True)),
        TextColumn("{task.fields[note]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
    )
    with Progress(*columns, console=terminal, speed_estimate_period=600, expand=True) as bar:
        task = bar.add_task(printable(label), total=total, completed=done, note="")

        def draw(now: int | None, note: str = "", new_pace: bool = False) -> None:
            if new_pace:
                bar.reset(task, completed=now or 0)
            bar.update(task, completed=now, note=printable(note))

        yield draw


class _PlainProgress:
    def __init__(self, label: str, total: int | None, done: int) -> None:
        self.label, self.total = label, total
        self.first = self.done = done
        self.started = self.printed = time.monotonic()
        self.has_printed = False

    def update(self, now: int | None, note: str = "", new_pace: bool = False) -> None:
        is_last = now is not None and now == self.total != self.done
        self.done = self.done if now is None else now
        if new_pace and not is_last:
            self.started, self.first = time.monotonic(), self.done
        is_first_sign = now is None and not self.has_printed
        is_due = time.monotonic() - self.printed > (CELL_LINE_SECONDS if IN_A_CELL else PLAIN_LINE_SECONDS)
        if is_last or is_first_sign or is_due:
            self.printed, self.has_printed = time.monotonic(), True
            line = f"{self.label}: {self._count()}  {note}".rstrip()
            if IN_A_CELL and not is_last:
                _write_over(printable(line))
            else:
                say(line)

    def _count(self) -> str:
        if not self.total:
            return f"{self.done:,}"
        if self.done <= self.first:
            return f"{self.done:,}/{self.total:,}"
        left = (self.printed - self.started) / (self.done - self.first) * max(self.total - self.done, 0)
        return f"{self.done:,}/{self.total:,}, {timedelta(seconds=round(left))} left"


def quiet_libraries() -> None:
    """Silences warnings that the user can do nothing about. Call it before importing the libraries."""
    if os.environ.get("STILLHOUSE_DEBUG"):
        return
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
