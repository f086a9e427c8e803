"""CSV and TSV files."""

import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TextIO

from stillhouse.corpus.readers.fields import Fields
from stillhouse.corpus.readers.files import open_text
from stillhouse.corpus.readers.formats import MAX_RECORD, NOT_UTF8, TOO_LARGE, Remark, Rows, is_unicode
from stillhouse.corpus.readers.headers import PLURALS, USUAL_COLUMNS, TableStart, find_start
from stillhouse.errors import BadRecord, UserError
from stillhouse.recipe.source import Source

MAX_COLUMNS = 2**16
PADDED_COLUMNS = 256  # a short row gets this many columns at most, or a wide header would make every row slow
MISSING = frozenset({"NaN", "nan", "#N/A"})
AS_MISSING = "which is read as missing; quote it if it is text"
NO_QUOTES = "set `quotes: false` in the source if quotes are part of the text"


@dataclass(slots=True)
class _Row:
    line: int
    text: str  # as it is written, without the last line break
    cells: list[str]
    problem: str = ""


class _BrokenRow(UserError):
    """A row whose end cannot be found. Skipping it would drop every line that an open quote swallowed."""


def read_table(path: Path, source: Source) -> Rows:
    """Without a header, each line is one text, or else the source's `columns` names cells by their numbers."""
    csv.field_size_limit(MAX_RECORD)
    start = find_start(path, source)
    for _ in range(start.titles):
        yield 1, Remark(f"lines above the header of {path} are not read (the source's `header` decides it)")
    quoted = _has_quoting(path, start) if source.quotes == "auto" else source.quotes
    rows = _rows(path, start, quoted)
    header = next(rows, None) if start.has_header else None
    if header and start.is_guess:
        yield 1, Remark(f"line of {path}, {header.text!r:.60}, is taken as a header; if not, set `header: false`")
    names = [] if source.columns else ["text"]
    if header:
        names = _column_names(path, header, source)
    keeps_spaces = not header or f"{start.delimiter} " not in header.text  # `id, prompt` sets every cell off so

    for row in rows:
        if source.quotes == "auto" and _may_be_several(row, start.delimiter):
            yield row.line, _joined_rows(path, row, start.delimiter)
        if not is_unicode(row.text):
            yield row.line, BadRecord(NOT_UTF8)
        elif header and len(names) > 1 and row.text.lstrip("\ufeff") == header.text:  # files joined with `cat`
            yield row.line, Remark(f"repeats of the header of {path} are not read")
        elif not (header or source.columns) and start.delimiter == "\t" and len(row.cells) > 1:
            problem = f"the line has {len(row.cells)} cells; name one by its number, as in `columns: {{prompt: 1}}`"
            yield row.line, BadRecord(problem)
        elif len(names) == 1:
            yield from _record(row, names, [_whole_text(row)], start)
        elif row.problem:
            yield row.line, BadRecord(row.problem)
        else:
            cells = _with_leading_spaces(row, start.delimiter, quoted) if keeps_spaces else row.cells
            yield from _record(row, names, cells, start)


def _record(row: _Row, names: list[str], cells: list[str], start: TableStart) -> Rows:
    """One record, after any remarks on it. Empty and missing cells are None."""
    names = names or [str(number) for number in range(1, min(len(cells), MAX_COLUMNS) + 1)]
    if len(cells) > len(names) and any(map(str.strip, cells[len(names) :])):
        problem = f"{len(cells)} cells under a header of {len(names)}; quote text with {start.delimiter!r}"
        yield row.line, BadRecord(problem)
        return
    values = [cell or None for cell in cells[: len(names)]]
    for word in sorted(MISSING.intersection(cells)):
        if f'"{word}"' not in row.text:
            yield row.line, Remark(f"rows have a cell that says {word}, {AS_MISSING}")
            values = [None if value == word else value for value in values]
    values += [None] * (min(len(names), PADDED_COLUMNS) - len(values))
    yield row.line, Fields(names[: len(values)], values, decimal_comma=start.delimiter == ";")


def _column_names(path: Path, header: _Row, source: Source) -> list[str]:
    if header.problem or len(header.cells) > MAX_COLUMNS:
        raise UserError(f"{path}:{header.line}: {header.problem or f'over the limit of {MAX_COLUMNS:,} columns'}")
    names = [cell.strip().lower() or f"column {number}" for number, cell in enumerate(header.cells, 1)]
    if source.columns or USUAL_COLUMNS.intersection(names):
        return names
    in_filter = (source.filter or "").lower()
    return [name if name in in_filter else PLURALS.get(name, name) for name in names]


def _whole_text(row: _Row) -> str:
    """In a table of one column, a delimiter is part of the text, and so are quotes that do not enclose all of it."""
    is_enclosed = len(row.cells) == 1 and row.text.lstrip().startswith('"')
    return row.cells[0] if is_enclosed else row.text


def _with_leading_spaces(row: _Row, delimiter: str, quoted: bool) -> list[str]:
    """The csv module sees the quote in `1, "a, b"` only if it skips spaces, but then it drops indentation too."""
    if not row.text.startswith(" ") and f"{delimiter} " not in row.text:
        return row.cells
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    spaced = next(csv.reader(io.StringIO(row.text), delimiter=delimiter, quoting=quoting))
    if len(spaced) != len(row.cells):
        return row.cells
    return [kept if kept.lstrip(" ") == cell else cell for kept, cell in zip(spaced, row.cells, strict=True)]


def _may_be_several(row: _Row, delimiter: str) -> bool:
    """Whether a row spans lines that would each be a row like it, if its quotes were only text."""
    if "\n" not in row.text:
        return False
    lines = [line for line in row.text.split("\n") if line]
    if any(line.count(delimiter) != len(row.cells) - 1 for line in lines):
        return False
    is_numbered = row.cells[0].isdigit()
    return not is_numbered or all(line.partition(delimiter)[0].isdigit() for line in lines)


def _joined_rows(path: Path, row: _Row, delimiter: str) -> Remark:
    """Commas and line breaks are common inside a cell, so they get a remark. Tabs are not, so there we stop."""
    if delimiter == "\t" and len(row.cells) > 1:
        raise UserError(
            f"{path}:{row.line}: a quote joins this line to the next, though each looks like a row; "
            f"{NO_QUOTES}, or `quotes: true` if they enclose cells"
        )
    return Remark(f"rows of {path} are joined by quotes from lines that each look like a row; {NO_QUOTES}")


def _has_quoting(path: Path, start: TableStart) -> bool:
    """Many TSV files use none, so a quote there is text. We know them by the errors that parsing quotes gives."""
    try:
        return start.delimiter != "\t" or not any(row.problem for row in _rows(path, start, quoted=True))
    except _BrokenRow:
        return False


def _rows(path: Path, start: TableStart, quoted: bool) -> Iterator[_Row]:
    """The rows that have text, from the layout's first line on."""
    with open_text(path) as file:
        lines = _Lines(file)
        for _ in range(start.first_line - 1):
            file.readline(MAX_RECORD)
        reader = csv.reader(
            lines,
            delimiter=start.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=start.delimiter != "\t",
        )
        while True:
            line = start.first_line + reader.line_num
            try:
                cells = next(reader)
            except StopIteration:
                return
            except BadRecord as error:
                raise _BrokenRow(f"{path}:{line}: {error}") from None
            except csv.Error as error:
                text = lines.take()
                if "\n" in text:
                    problem = f"a quote opens here and is not closed properly; {NO_QUOTES}"
                    raise _BrokenRow(f"{path}:{line}: {problem}") from None
                yield _Row(
                    line, text, [], f'not valid CSV: {error}; write a quote in a quoted cell as "", or {NO_QUOTES}'
                )
                continue
            text = lines.take()
            if any(map(str.strip, cells)) and text != "```":
                yield _Row(line, text, cells)


class _Lines:
    """Hands a file's lines to the csv module, keeping those of the current row and holding them to the limit."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.row = io.StringIO()

    def __iter__(self) -> Iterator[str]:
        while line := self.file.readline(MAX_RECORD + 1):
            self.row.write(line)
            if self.row.tell() > MAX_RECORD:
                raise BadRecord(TOO_LARGE)
            yield line

    def take(self) -> str:
        text, self.row = self.row.getvalue(), io.StringIO()
        return text.removesuffix("\n")
