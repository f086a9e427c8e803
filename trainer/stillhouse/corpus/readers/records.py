"""Sources as streams of records, with filters applied and bad records reported. Every task reads through this."""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from stillhouse import console
from stillhouse.corpus.readers import meaning, text_files
from stillhouse.corpus.readers.fields import Fields
from stillhouse.corpus.readers.files import find_files, format_of, is_picture, is_streamed, naming_errors
from stillhouse.corpus.readers.filters import Filter
from stillhouse.corpus.readers.formats import ObjectWithRepeats, Remark, Rows, read_lines, read_parquet
from stillhouse.corpus.readers.headers import USUAL_COLUMNS
from stillhouse.corpus.readers.hub import stream_rows
from stillhouse.corpus.readers.json_files import read_json, read_jsonl
from stillhouse.corpus.readers.pictures import read_picture
from stillhouse.corpus.readers.tables import read_table
from stillhouse.errors import BadRecord, UserError
from stillhouse.files.storage import digest, fingerprint
from stillhouse.recipe import roles
from stillhouse.recipe.data import Data
from stillhouse.recipe.source import Source

T = TypeVar("T")
BAD_RECORDS = "(data.bad_records=skip passes over such records)"
SHOWN_BAD_RECORDS = 5
NAMED_UNREAD_KEYS = 20
SAMPLED_RECORDS = 1000
READERS: dict[str, Callable[[Path], Rows]] = {
    ".txt": read_lines,
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".json": read_json,
    ".parquet": read_parquet,
}


@dataclass(slots=True)
class Record:
    fields: Fields
    file: int  # index into Reader.names
    line: int
    before: str = ""  # in a later piece of a long document, the end of the piece before
    more: bool = False  # whether another piece follows
    # Whether a key is the only column of the record's whole file. The first call may read ahead in the file.
    is_only_column: Callable[[str], bool] = lambda name: True
    remark: str = ""  # a guess that the parser made, to be counted


class Reader:
    """Reads the recipe's sources.

    With `documents`, a .txt file is by default one text, which is read in pieces. Without it, .txt files hold prompts.
    """

    def __init__(self, data: Data, documents: bool) -> None:
        self.sources, self.documents = data.sources, documents
        self.skip_bad = data.bad_records == "skip"
        self.files = [find_files(source, with_pictures=not documents) for source in self.sources]
        self.filters = [Filter(source.filter) if source.filter else None for source in self.sources]
        self.counts: Counter[str] = Counter()
        self._unread_lines: dict[str, str] = {}  # for each key that is named in `counts`, its line there
        self.names: list[str] = []
        self._first_file = []
        for source, files in zip(self.sources, self.files, strict=True):
            self._first_file.append(len(self.names))
            self.names += [source.path] if is_streamed(source) else map(str, files)
        self._stamps = {file: _stamp(file) for files in self.files for file in files}

    def require_unchanged(self, numbers: Iterable[int] | None = None) -> None:
        """Raises if a file has changed since this reader was made.

        Call it after reading and before storing, or new content could be stored under the old content's fingerprint.

        `numbers` are indices into `names`. The default is all files.
        """
        files = self._stamps if numbers is None else (Path(self.names[number]) for number in numbers)
        for file in files:
            if file in self._stamps and _stamp(file) != self._stamps[file]:
                raise UserError(f"{file} changed while it was being read; run the command again once it is written")

    def fingerprint(self) -> str:
        return fingerprint(self.contents())

    def contents(self) -> list[object]:
        """For each source, its content and how it is read. A hub data set's name and commit stand for its content."""
        parts: list[object] = []
        for source, files in zip(self.sources, self.files, strict=True):
            content = _content(files) if files else source.path
            settings = roles.cache_settings(source, roles.TEXT if self.documents else roles.PROMPTS)
            parts.append([content, settings, text_files.are_whole(source, files, self.documents)])
        return parts

    def where(self, record: Record) -> str:
        return f"{self.names[record.file]}:{record.line}"

    def read(self, index: int, parse: Callable[[Record, Source], T]) -> Generator[tuple[Record, T], None, None]:
        """Each record of one source that passes its filter, with what `parse` makes of it."""
        source, keep = self.sources[index], self.filters[index]
        unseen = set(keep.columns) if keep else set()
        record = None
        for record in self._records(index):
            try:
                if keep:
                    unseen -= record.fields.keys()
                    if unseen and is_streamed(source):  # all its rows have the same columns, and it may never end
                        break
                    record.fields.read |= keep.columns
                    if not keep.keeps(record.fields):
                        record.fields.require_one_value_each()
                        self.counts["filtered out"] += 1
                        continue
                parsed = parse(record, source)
                record.fields.require_one_value_each()
            except BadRecord as error:
                self.reject(record, error)
                continue
            self._count_unread(record.fields)
            if record.remark:
                self.counts[record.remark] += 1
            yield record, parsed
        if unseen and record:
            raise UserError(
                f"{source.path}: no record has the column {min(unseen)!r}, which the filter needs; "
                "quote it if it is a value"
            )

    def reject(self, record: Record, error: BadRecord) -> None:
        """Raises for a bad record, or, with data.bad_records=skip, counts it and warns about the first few."""
        message = f"{self.where(record)}: {error}"
        if not self.skip_bad:
            raise UserError(f"{message}\n{BAD_RECORDS}") from None
        self.counts["bad records skipped"] += 1
        if self.counts["bad records skipped"] <= SHOWN_BAD_RECORDS:
            console.warn(f"skipping {message}")

    def _count_unread(self, fields: Fields) -> None:
        has_unnamed = False
        for name in fields.unread():
            if name not in self._unread_lines and len(self._unread_lines) < NAMED_UNREAD_KEYS:
                self._unread_lines[name] = f"records have the key {name!r:.60}, which is not read"
            if name in self._unread_lines:
                self.counts[self._unread_lines[name]] += 1
            else:
                has_unnamed = True
        if has_unnamed:
            self.counts["records have further keys that are not read"] += 1

    def _records(self, index: int) -> Iterator[Record]:
        source, files, first = self.sources[index], self.files[index], self._first_file[index]
        if is_streamed(source):  # all its rows have the same columns
            yield from self._wrap(stream_rows(source), first, lambda name: True)
            return
        whole_txt = text_files.are_whole(source, files, self.documents)
        for number, path in enumerate(files, first):
            with naming_errors(path):
                if is_picture(path):
                    yield from self._wrap(read_picture(path), number, lambda name: True)
                elif format_of(path) != ".txt":
                    is_only_column = cache(partial(_is_only_column, path, source))
                    yield from self._wrap(_rows(path, source), number, is_only_column)
                elif whole_txt and self.documents:
                    for piece in text_files.pieces(path):
                        yield Record(Fields(["text"], [piece.text]), number, piece.line, piece.before, piece.more)
                else:
                    is_guess = source.txt == "auto" and len(files) > 1
                    rows = text_files.prompts(path, whole_txt, is_guess, as_written=source.txt != "auto")
                    yield from self._wrap(rows, number, lambda name: True)

    def _wrap(self, rows: Rows, file: int, is_only_column: Callable[[str], bool]) -> Iterator[Record]:
        for line, value in rows:
            if isinstance(value, Remark):
                self.counts[value.text] += 1
            elif isinstance(value, (dict, str, list)):
                yield Record(_fields(value), file, line, is_only_column=is_only_column)
            elif isinstance(value, BadRecord):
                self.reject(Record(Fields(), file, line), value)
            else:
                found = "a missing value" if value is None else f"{value!r:.60}"
                self.reject(Record(Fields(), file, line), BadRecord(f"expected an object or a text, found {found}"))


def _content(files: list[Path]) -> list[tuple[str, str]]:
    """Pictures count by their different prompts, so one that is drawn again with another seed changes nothing."""
    content = [(format_of(file), digest(file)) for file in files if not is_picture(file)]
    prompts = [text for file in filter(is_picture, files) for _, text in read_picture(file) if isinstance(text, str)]
    return [*content, ("pictures", fingerprint([*dict.fromkeys(prompts)]))] if prompts else content


def _rows(path: Path, source: Source) -> Rows:
    if format_of(path) in (".csv", ".tsv"):
        return read_table(path, source)
    return READERS[format_of(path)](path)


def _fields(value: dict[str, Any] | str | list[Any]) -> Fields:
    if isinstance(value, Fields):
        return value
    if isinstance(value, ObjectWithRepeats):
        return Fields([key for key, _ in value.pairs], [item for _, item in value.pairs])
    if isinstance(value, dict):
        return Fields(value, value.values())
    return Fields(["text" if isinstance(value, str) else "messages"], [value])


def _is_only_column(path: Path, source: Source, name: str) -> bool:
    """Whether the file's first records have one key each, and this is the usual one among them, or the commonest."""
    keys: Counter[str] = Counter()
    for _, value in islice(_rows(path, source), SAMPLED_RECORDS):
        if isinstance(value, dict | str):
            fields = _fields(value)
            if len(fields) > 1:
                return False
            keys.update(fields.keys())
    if usual := USUAL_COLUMNS.intersection(keys):
        return name in usual
    return keys[name] > keys.total() / 2


def _stamp(file: Path) -> tuple[int, ...]:
    """File metadata that changes with every write, even one that is then undone."""
    if not file.exists():
        return ()
    stat = file.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def lower_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {str(name).strip().lower(): value for name, value in fields.items()}


def text_of(value: object, what: str) -> str:
    if isinstance(value, str) or value is None:
        return value or ""
    is_infinite = isinstance(value, float) and not math.isfinite(value)
    if is_infinite or isinstance(value, bool) or not isinstance(value, int | float):
        raise BadRecord(f"{what} should be text, but is {str(value)[:60]}")
    return str(value)


def column(record: Record, name: str) -> object:
    if name.lower() not in record.fields:
        raise BadRecord(f"no column {name!r}; the record has {_keys(record)}")
    return record.fields[name.lower()]


def _keys(record: Record) -> str:
    return f"{', '.join(record.fields) or 'none':.300}"


def only_text(record: Record, source: Source, usual: tuple[str, ...]) -> str:
    """The record's one text: from the column that the recipe names, a usual one, or the file's only one."""
    name = source.columns.get("text") or source.columns.get("prompt")
    if not name:
        name = _text_column(record, usual)
        meaning.refuse_other_meanings(record.fields, name, is_prompt="prompt" in usual)
    return text_of(column(record, name), repr(name))


def _text_column(record: Record, usual: tuple[str, ...]) -> str:
    present = [name for name in usual if name in record.fields]
    for name in present:
        if record.fields[name]:
            if name != present[0]:
                record.remark = f"records have an empty {present[0]!r}, so their {name!r} is read; `columns` decides it"
            return name
    if present:
        return present[0]
    if len(record.fields) == 1:
        (name,) = record.fields
        if name == "text":
            return name
        if isinstance(record.fields[name], str | None) and record.is_only_column(name):
            record.remark = f"records are read from their only key, {name!r:.60}"
            return name
    raise BadRecord(
        f"no column called {' or '.join(usual)}; the record has {_keys(record)}. Name one in the source, as in "
        f"`columns: {{{usual[0]}: NAME}}`, or set `header: false` there for a table that has no header"
    )
