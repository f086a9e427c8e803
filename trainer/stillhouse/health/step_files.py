"""Files with one line per step, which a resume cuts back to its checkpoint without reading them through."""

import json
import os
import re
from collections.abc import Iterator, Sequence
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
STEP = re.compile(rb'(?:\{"step": )?(\d+),.*\n')
BLOCK = 2**16


def lines_backwards(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        position, rest = file.seek(0, os.SEEK_END), b""
        while position:
            count = min(BLOCK, position)
            position = file.seek(position - count)
            rest, *lines = (file.read(count) + rest).splitlines(keepends=True)
            yield from reversed(lines)
        if rest:
            yield rest


def cut_after(path: Path, step: int) -> None:
    """Drops the lines of later steps, and a last line that a kill tore."""
    if path.exists():
        size = path.stat().st_size
        for line in lines_backwards(path):
            if (found := STEP.fullmatch(line)) and int(found[1]) <= step:
                break
            size -= len(line)
        os.truncate(path, size)


def append_csv(path: Path, columns: Sequence[str], row: dict[str, Any]) -> None:
    with path.open("a", newline="") as file:
        if file.tell() == 0:
            file.write(",".join(columns) + "\n")
        file.write(",".join(str(row.get(name, "")) for name in columns) + "\n")


def append_json(path: Path, step: int, row: dict[str, Any]) -> None:
    with path.open("a", newline="") as file:
        file.write(json.dumps({"step": step} | row) + "\n")


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The whole lines of a JSON-lines file, which another process may be writing."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if STEP.fullmatch(line))
