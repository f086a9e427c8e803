"""Files with one line per step. They keep growing, so we recognise our own by their format, not by a checksum."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

FIRST_COLUMNS = (
    "step",
    "loss",
    "loss_ema",
    "grad_norm",
    "grad_mean",
    "grad_std",
    "grad_dead_pct",
    "loss_delta_pct",
    "step_ms",
)
NUMBER = rb"(-?(\d+\.?\d*(e[-+]?\d+)?|nan|inf))?"
Row = dict[str, Any]
Parse = Callable[[bytes], Row | None]  # None for a line that is not as we write them


def parse_json(line: bytes) -> Row | None:
    try:
        row = json.loads(line) if line.startswith(b'{"step": ') and line.endswith(b"}\n") else {}
    except (ValueError, RecursionError):
        return None
    is_step = all(isinstance(row.get(name), int | float) for name in FIRST_COLUMNS)
    is_validation = len(row) > 1 and all(name.startswith("val") for name in list(row)[1:])
    return row if isinstance(row.get("step"), int) and (is_step or is_validation) else None


def csv_parser(columns: Sequence[str]) -> Parse:
    """A parser for the lines of a CSV with these columns. The header gets step -inf, so that it is never cut."""
    header = ",".join(columns).encode() + b"\n"
    pattern = re.compile(rb"(-?\d+)(,%s){%d}\n" % (NUMBER, len(columns) - 1))

    def parse(line: bytes) -> Row | None:
        if line == header:
            return {"step": -math.inf}
        found = pattern.fullmatch(line)
        return {"step": int(found[1])} if found else None

    return parse


def size_through(path: Path, step: float, parse: Parse) -> int | None:
    """The file's size in bytes without the lines after `step`, or None if anyone else has written to it."""
    if not os.path.lexists(path):
        return 0
    if not path.is_file():
        return None
    size = position = 0
    with path.open("rb") as file:
        for line in file:
            row = parse(line)
            if row is None:
                # A kill can leave our last line unfinished, or filled with zero bytes.
                starts_like_ours = line.strip(b"\0")[:1] in b"{0123456789"
                torn = position > 0 and not line.endswith(b"\n") and starts_like_ours
                return size if torn else None
            position += len(line)
            if row["step"] <= step:
                size = position
    return size


def cut_after(path: Path, step: float, parse: Parse) -> Path | None:
    """Drops the lines after `step`. If anyone else has written to the file, moves it aside and returns its new path."""
    if not os.path.lexists(path):
        return None
    from stillhouse.files import ownership  # here, so that importing TrainMonitor loads nothing but torch and NumPy

    size = size_through(path, step, parse)
    if size is None:
        return ownership.keep_aside(path)
    ownership.cut_back(path, size)
    return None


def append_csv(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    with path.open("a", newline="") as file:
        if file.tell() == 0:
            file.write(",".join(columns) + "\n")
        file.writelines(",".join(str(row.get(name, "")) for name in columns) + "\n" for row in rows)


def append_json(path: Path, rows: Iterable[Row]) -> None:
    with path.open("a", newline="") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def read_rows(path: Path, parse: Parse = parse_json) -> Iterator[Row]:
    """The valid rows of a record, which another process may be writing."""
    if path.is_file():
        with path.open("rb") as file:
            yield from filter(None, map(parse, file))
