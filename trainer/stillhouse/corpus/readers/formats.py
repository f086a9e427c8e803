"""What the formats' readers share, and the simple ones. Each yields (line, value), where a value may be a BadRecord."""

import json
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillhouse.corpus.readers.files import open_text
from stillhouse.errors import BadRecord, UserError, first_line

MAX_RECORD = 16 * 2**20  # characters
MAX_DEPTH = 64
TOO_LARGE = f"the record is over the limit of {MAX_RECORD // 2**20} MiB"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"
TOO_MANY_DIGITS = f"a number has over {sys.get_int_max_str_digits():,} digits; put it in quotes"
NOT_UTF8 = "the text is not valid UTF-8; save the file as UTF-8"
TOOL_KEYS = ("tools", "functions", "tool_calls", "function_call")
SURROGATE = re.compile("[\ud800-\udfff]")

Rows = Iterator[tuple[int, object]]


@dataclass(frozen=True)
class Remark:
    """Yielded in place of a record, to tell the user of a guess. It reads well after a count."""

    text: str


class ObjectWithRepeats(dict[str, Any]):
    """A JSON object in which a key appears twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    return members if len(members) == len(pairs) else ObjectWithRepeats(pairs)


def _json_constant(name: str) -> float | None:
    return None if name == "NaN" else float(name)  # Python writes a table's missing values as NaN


decoder = json.JSONDecoder(strict=False, object_pairs_hook=_json_object, parse_constant=_json_constant)


def is_unicode(text: str) -> bool:
    return text.isascii() or not SURROGATE.search(text)


def read_lines(path: Path) -> Iterator[tuple[int, str | BadRecord]]:
    """The lines that are not blank. A line over MAX_RECORD is a bad record, and is never held in memory whole."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD), ""), 1):
            if len(line) == MAX_RECORD and not line.endswith("\n"):
                yield number, BadRecord(TOO_LARGE)
                while line and not line.endswith("\n"):
                    line = file.readline(MAX_RECORD)
                continue
            line = line.lstrip("\ufeff").strip()  # files joined with `cat` have a byte-order mark inside
            if line:
                yield number, line if is_unicode(line) else BadRecord(NOT_UTF8)


def parse_json(text: str) -> object:
    """Returns the parsed value, or a BadRecord that says what is wrong with it."""
    try:
        return checked(decoder.decode(text), text)
    except RecursionError:
        return BadRecord(TOO_DEEP)
    except json.JSONDecodeError as error:
        return BadRecord(syntax_error(error))
    except ValueError:
        return BadRecord(TOO_MANY_DIGITS)


def syntax_error(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    place = repr(found) if found else "the end; is it cut short?"
    return f"not valid JSON: {error.msg.removesuffix(' at')} at {place}"


def checked(value: object, text: str) -> object:
    """Returns `value`, which was parsed from `text`, or a BadRecord if it is too deep or not valid Unicode."""
    if text.count("{") + text.count("[") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            level = [child for node in level for child in _children(node)]
        if level:
            return BadRecord(TOO_DEEP)
    if not is_unicode(text):
        return BadRecord(NOT_UTF8)
    if ("\\ud" in text or "\\uD" in text) and not is_unicode(json.dumps(value, ensure_ascii=False)):
        return BadRecord("the text has half of a surrogate pair (a cut emoji); remove it")
    return value


def _children(value: object) -> list[object]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def from_arrow(row: object) -> object:
    """A row of Parquet or of a hub data set as a record, or a BadRecord if it is too large."""
    return BadRecord(TOO_LARGE) if _characters(row) > MAX_RECORD else without_fillers(row)


def _characters(value: object) -> int:
    if isinstance(value, str):
        return len(value)
    return sum(map(_characters, _children(value))) if isinstance(value, dict | list) else 0


def without_fillers(value: object, inside: bool = False) -> object:
    """Makes NaN a null, and drops the nulls inside tools and tool calls. `inside` says that `value` is within one.

    Arrow gives every struct the keys of all the others, as nulls, which would be rendered and trained on.
    """
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, list):
        return [without_fillers(item, inside) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if item is not None or not inside}
    return {key: without_fillers(item, inside or key in TOOL_KEYS) for key, item in kept.items()}


def read_parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        yield from enumerate((from_arrow(row) for batch in batches for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: not a readable Parquet file: {first_line(error)}") from None
