"""One streaming reader per file format. Each yields (line, value), with a BadRecord as the value of a bad record."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Literal, TextIO

from stillhouse.corpus.readers.files import open_text
from stillhouse.errors import BadRecord, UserError, first_line

MAX_RECORD = 16 * 2**20  # characters
MAX_DEPTH = 64
TOO_LARGE = f"the record is over the limit of {MAX_RECORD // 2**20} MiB"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"
NOT_UTF8 = "the text is not valid UTF-8; save the file as UTF-8"
WRAPPERS = ("data", "prompts", "records", "examples", "rows", "items")
USUAL_COLUMNS = {"prompt", "text", "caption", "messages", "conversations", "instruction", "question"}
TOOL_KEYS = ("tools", "functions", "tool_calls", "function_call")
SURROGATE = re.compile("[\ud800-\udfff]")
NOT_SPACE = re.compile(r"[^\s\ufeff]")
# The start of an indented object, or of an array of records, in a file that is named .jsonl.
ORDINARY_JSON = re.compile(r"\{[ \t]*\n|\[\s*(\"|\n|\{(?!\s*\"(role|from|content|value)\"))")

Rows = Iterator[tuple[int, object]]
_decoder = json.JSONDecoder(strict=False)


def is_unicode(text: str) -> bool:
    return text.isascii() or not SURROGATE.search(text)


def _lines(file: TextIO) -> Iterator[tuple[int, str | BadRecord]]:
    """The lines that are not blank. A line over MAX_RECORD is a bad record, and is never held in memory whole."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD), ""), 1):
        if len(line) == MAX_RECORD and not line.endswith("\n"):
            yield number, BadRecord(TOO_LARGE)
            while line and not line.endswith("\n"):
                line = file.readline(MAX_RECORD)
            continue
        line = line.lstrip("\ufeff").strip()  # files joined with `cat` have a byte-order mark inside
        if line:
            yield number, line


def read_lines(path: Path) -> Iterator[tuple[int, str | BadRecord]]:
    with open_text(path) as file:
        for number, line in _lines(file):
            if isinstance(line, str) and not is_unicode(line):
                yield number, BadRecord(NOT_UTF8)
            else:
                yield number, line


def read_jsonl(path: Path) -> Rows:
    with open_text(path) as file:
        head = file.read(4096).lstrip()
    if ORDINARY_JSON.match(head):
        yield from read_json(path)
        return
    with open_text(path) as file:
        for number, line in _lines(file):
            yield number, line if isinstance(line, BadRecord) else parse_json(line)


def parse_json(text: str) -> object:
    """Returns the parsed value, or a BadRecord that says what is wrong with it."""
    try:
        return _checked(_decoder.decode(text), text)
    except RecursionError:
        return BadRecord(TOO_DEEP)
    except ValueError as error:
        reason = re.sub(r"line 1 |[(]char .*", "", str(error)).strip()
        return BadRecord(f"not valid JSON: {reason}")


def _checked(value: object, text: str) -> object:
    """Returns `value`, which was parsed from `text`, or a BadRecord if it is too deep or not valid Unicode."""
    if text.count("{") + text.count("[") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            level = [
                child
                for node in level
                if isinstance(node, dict | list)
                for child in (node.values() if isinstance(node, dict) else node)
            ]
        if level:
            return BadRecord(TOO_DEEP)
    if not is_unicode(text):
        return BadRecord(NOT_UTF8)
    if ("\\ud" in text or "\\uD" in text) and not is_unicode(json.dumps(value, ensure_ascii=False)):
        return BadRecord("the text has half of a surrogate pair (a cut emoji); remove it")
    return value


class _JsonStream:
    """Reads JSON values one at a time from a file that may not fit in memory."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.buffer, self.at, self.line = "", 0, 1

    def _fill(self) -> bool:
        more = self.file.read(max(2**16, len(self.buffer) - self.at))
        self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)

    def advance(self, count: int) -> None:
        self.line += self.buffer.count("\n", self.at, self.at + count)
        self.at += count

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (found := NOT_SPACE.search(self.buffer, self.at)):
            self.advance(len(self.buffer) - self.at)
            if not self._fill():
                return ""
        self.advance(found.start() - self.at)
        return found.group()

    def value(self) -> tuple[int, object]:
        """Reads the next value, and returns it with the line that it starts on."""
        while True:
            try:
                value, end = _decoder.raw_decode(self.buffer, self.at)
                break
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                ahead = self.buffer.count("\n", self.at, error.pos)
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if cut_short and len(self.buffer) - self.at > MAX_RECORD:
                    raise self.error(TOO_LARGE) from None
                if not (cut_short and self._fill()):
                    raise self.error(f"not valid JSON: {error.msg}", ahead) from None
        line, text = self.line, self.buffer[self.at : end]
        self.advance(len(text))
        return line, BadRecord(TOO_LARGE) if len(text) > MAX_RECORD else _checked(value, text)

    def array(self) -> Rows:
        self.advance(1)
        while self.peek() != "]":
            yield self.value()
            if self.peek() == ",":
                self.advance(1)
            elif self.peek() != "]":
                raise self.error("not valid JSON: expected a comma or ]; is the file cut short?")
        self.advance(1)

    def error(self, message: str, lines_ahead: int = 0) -> UserError:
        # Not a BadRecord: after a syntax error there is no telling where the next record starts.
        return UserError(f"{self.path}:{self.line + lines_ahead}: {message}")


def read_json(path: Path) -> Rows:
    """Reads an array of records, one record, an object that wraps an array, or several of these in a row."""
    with open_text(path) as file:
        stream = _JsonStream(file, path)
        while first := stream.peek():
            if first == "[":
                yield from stream.array()
                continue
            line, value = stream.value()
            fields = value if isinstance(value, dict) else {}
            inner = [item for key, item in fields.items() if key.lower() in WRAPPERS and isinstance(item, list)]
            records = inner[0] if len(inner) == 1 else [value]
            yield from ((line, record) for record in records)


def _find_header(path: Path) -> tuple[int, str]:
    """The header's line and the delimiter. A title or comments may come before a header that has a usual column."""
    with open_text(path) as file:
        lines = enumerate(iter(lambda: file.readline(MAX_RECORD), ""), 1)
        filled = ((number, line) for number, line in lines if line.strip(" ,;\t\n"))
        top = list(islice(filled, 10)) or [(1, "")]
    hint = re.fullmatch(r'"?sep=(.)"?\n', top[0][1])  # Excel can name the delimiter on a first line of its own
    if hint and len(top) > 1:
        top = top[1:]
    number, line = top[0]
    is_title = line.startswith("#") or not re.search(r"[^,;\t][,;\t]+[^,;\t\n]", line)
    if is_title:
        number, line = next((pair for pair in top if _has_usual_column(pair[1])), top[0])
    if hint:
        return number, hint[1]
    delimiters = "\t,;" if ".tsv" in path.name.lower() else ",;\t"  # the first wins a tie
    unquoted = re.sub(r'"[^"]*"', "", line)
    return number, max(delimiters, key=unquoted.count)


def _has_usual_column(line: str) -> bool:
    cells = {cell.strip('" \n').lower() for cell in re.split("[,;\t]", line)}
    return bool(USUAL_COLUMNS & cells)


def read_table(path: Path) -> Rows:
    """CSV or TSV. The header decides between commas, semicolons and tabs."""
    csv.field_size_limit(MAX_RECORD)
    header_line, delimiter = _find_header(path)
    # Many TSV files use no quoting, so a quote there is text. We know them by the errors that parsing quotes gives.
    quoted = delimiter != "\t" or not any(isinstance(row, BadRecord) for _, row in _rows(path, delimiter, True))

    header: list[str] = []
    for line, row in _rows(path, delimiter, quoted):
        if line < header_line or row == ["```"]:
            continue
        if isinstance(row, BadRecord):
            yield line, row
        elif not header:
            header = row
            if len(row) == 1 and len(row[0].split()) > 3:
                yield line, BadRecord("this reads like a text, not a header; put a line that says `text` above it")
        elif not is_unicode("".join(row)):
            yield line, BadRecord(NOT_UTF8)
        elif len(header) == 1:
            yield line, {header[0]: delimiter.join(row)}
        elif any(row[len(header) :]):
            yield line, BadRecord(f"{len(row)} cells under a header of {len(header)}; quote text with {delimiter!r}")
        else:
            cells = chain((cell or None for cell in row), [None] * len(header))  # empty and missing cells are None
            yield line, dict(zip(header, cells, strict=False))


def _rows(path: Path, delimiter: str, quoted: bool) -> Iterator[tuple[int, list[str] | BadRecord]]:
    with open_text(path) as file:
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(file, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=delimiter != "\t")
        while True:
            line = reader.line_num + 1
            try:
                row = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" not in str(error) and reader.line_num == line:
                    yield line, BadRecord(f'not valid CSV: {error}; a quote inside a quoted cell is written ""')
                    continue
                # Skipping this would drop every line that the open quote swallowed.
                problem = TOO_LARGE if "field limit" in str(error) else "a quote opens here and is not closed properly"
                if delimiter != "\t" or not quoted:
                    raise UserError(f"{path}:{line}: {problem}") from None
                yield line, BadRecord(problem)
                continue
            if any(cell.strip() for cell in row):
                yield line, row


def without_fillers(value: object, inside: bool = False) -> object:
    """Drops the nulls inside tools and tool calls. `inside` says that `value` is within one.

    Arrow gives every struct the keys of all the others, as nulls, which would be rendered and trained on.
    """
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
        yield from enumerate((without_fillers(row) for batch in batches for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: not a readable Parquet file: {first_line(error)}") from None


READERS = {
    ".txt": read_lines,
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
}
