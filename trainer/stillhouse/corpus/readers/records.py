"""Sources as streams of records, with filters applied and bad records reported. Every task reads through this."""

import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from stillhouse import console
from stillhouse.corpus.readers.files import READ_ERRORS, find_files, format_of, is_streamed, open_text
from stillhouse.corpus.readers.filters import Filter
from stillhouse.corpus.readers.formats import NOT_UTF8, READERS, SURROGATE, is_unicode, read_lines
from stillhouse.corpus.readers.hub import stream_rows
from stillhouse.errors import BadRecord, UserError, first_line
from stillhouse.recipe import roles
from stillhouse.recipe.data import Data
from stillhouse.recipe.source import Source
from stillhouse.storage import digest, fingerprint

T = TypeVar("T")
PIECE = 2**15  # characters of a .txt document that are read and tokenised at once
OVERLAP = 64  # characters of the previous piece that are tokenised with a piece, as its context
SHOWN_BAD_RECORDS = 5
IMAGES = (".png", ".jpg", ".jpeg", ".webp")


@dataclass(slots=True)
class Record:
    fields: dict[str, Any]  # keys in lower case
    file: int  # index into Reader.names
    line: int
    before: str = ""  # in a later piece of a long document, the end of the piece before
    more: bool = False  # whether another piece follows


class Reader:
    """Reads the recipe's sources.

    With `documents`, a .txt file is by default one text, which is read in pieces. Without it, .txt files hold prompts.
    """

    def __init__(self, data: Data, documents: bool) -> None:
        self.sources, self.documents = data.sources, documents
        self.skip_bad = data.bad_records == "skip"
        self.files = [find_files(source) for source in self.sources]
        self.filters = [Filter(source.filter) if source.filter else None for source in self.sources]
        self.counts: Counter[str] = Counter()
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
        """A hash of the sources' content and of how it is read. For a hub data set, name and revision stand in."""
        parts = []
        for source, files in zip(self.sources, self.files, strict=True):
            content = [(format_of(file), digest(file)) for file in files] or source.path
            settings = roles.cache_settings(source, roles.TEXT if self.documents else roles.PROMPTS)
            parts.append([content, settings, self._whole_txt(source, files)])
        return fingerprint(parts)

    def where(self, record: Record) -> str:
        return f"{self.names[record.file]}:{record.line}"

    def read(self, index: int, parse: Callable[[Record, Source], T]) -> Generator[tuple[Record, T], None, None]:
        """Each record of one source that passes its filter, with what `parse` makes of it."""
        source, keep = self.sources[index], self.filters[index]
        unseen = set(keep.columns) if keep else set()
        for record in self._records(index):
            try:
                if keep:
                    unseen -= record.fields.keys()
                    if unseen and is_streamed(source):  # all its rows have the same columns, and it may never end
                        break
                    if not keep.keeps(record.fields):
                        self.counts["filtered out"] += 1
                        continue
                yield record, parse(record, source)
            except BadRecord as error:
                self.reject(record, error)
        if unseen:
            raise UserError(
                f"{source.path}: no record has the column {min(unseen)!r}, which the filter needs; "
                "quote it if it is a value"
            )

    def reject(self, record: Record, error: BadRecord) -> None:
        """Raises for a bad record, or, with data.bad_records=skip, counts it and warns about the first few."""
        message = f"{self.where(record)}: {error}"
        if not self.skip_bad:
            raise UserError(f"{message}\n(data.bad_records=skip passes over such records)") from None
        self.counts["bad records skipped"] += 1
        if self.counts["bad records skipped"] <= SHOWN_BAD_RECORDS:
            console.warn(f"skipping {message}")

    def _records(self, index: int) -> Iterator[Record]:
        source, files, first = self.sources[index], self.files[index], self._first_file[index]
        if is_streamed(source):
            yield from self._wrap(stream_rows(source), first)
            return
        whole_txt = self._whole_txt(source, files)
        for number, path in enumerate(files, first):
            try:
                if format_of(path) != ".txt" or not whole_txt:
                    yield from self._wrap(READERS[format_of(path)](path), number)
                elif self.documents:
                    yield from _pieces(path, number)
                else:
                    lines = [line for _, line in read_lines(path)]
                    problem = next((line for line in lines if isinstance(line, BadRecord)), None)
                    caption = problem or "\n".join(line for line in lines if isinstance(line, str))
                    yield from self._wrap(iter([(1, caption)]), number)
            except READ_ERRORS as error:
                raise UserError(f"{path} cannot be read: {first_line(error)}") from None

    def _wrap(self, rows: Iterator[tuple[int, object]], file: int) -> Iterator[Record]:
        for line, value in rows:
            if isinstance(value, dict):
                yield Record(lower_keys(value), file, line)
            elif isinstance(value, str | list):
                yield Record({"text" if isinstance(value, str) else "messages": value}, file, line)
            elif isinstance(value, BadRecord):
                self.reject(Record({}, file, line), value)
            else:
                self.reject(Record({}, file, line), BadRecord(f"expected an object or a text, found {value!r}"))

    def _whole_txt(self, source: Source, files: list[Path]) -> bool:
        """Whether each .txt file is one record, rather than one record per line.

        By default documents are whole files, and prompts are only if the files look like a folder of captions.
        """
        if source.txt != "auto":
            return source.txt == "files"
        if self.documents or len(files) < 2 or any(format_of(file) != ".txt" for file in files):
            return self.documents
        sample = files[:100]
        if any(file.with_suffix(suffix).exists() for file in sample for suffix in IMAGES):
            return True
        lengths = [len(list(islice(read_lines(file), 10))) for file in sample]
        return max(lengths) < 10 and lengths.count(1) > len(sample) / 2


def _stamp(file: Path) -> tuple[int, ...]:
    """File metadata that changes with every write, even one that is then undone."""
    if not file.exists():
        return ()
    stat = file.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def lower_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {str(name).strip().lower(): value for name, value in fields.items()}


def _pieces(path: Path, number: int) -> Iterator[Record]:
    """Reads a document of any size in pieces, cut between a word and a space, where tokenizers split anyway."""
    with open_text(path) as file:
        text, before, line = file.read(PIECE), "", 1
        while text:
            following = file.read(PIECE)
            boundary = None
            if following:  # failing a space between two words, the end of any word will do
                boundary = re.match(r"(?s).*\w(?= \w)", text) or re.match(r"(?s).*\w(?=\W)", text)
            cut = boundary.end() if boundary else len(text)
            piece, text = text[:cut], text[cut:] + following
            if not is_unicode(piece):
                line += SURROGATE.split(piece, 1)[0].count("\n")
                raise UserError(f"{path}:{line}: {NOT_UTF8}")
            yield Record({"text": piece}, number, line, before, more=bool(text))
            before, line = piece[-OVERLAP:], line + piece.count("\n")


def text_of(value: object, what: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRecord(f"{what} should be text, but is {str(value)[:60]}")
    return str(value)


def column(record: Record, name: str) -> object:
    if name.lower() not in record.fields:
        raise BadRecord(f"no column {name!r}; the record has {', '.join(record.fields) or 'none'}")
    return record.fields[name.lower()]


def only_text(record: Record, source: Source, usual: tuple[str, ...]) -> str:
    """The record's one text: from the column that the recipe names, a usual one, or the only one."""
    name = source.columns.get("text") or source.columns.get("prompt")
    if not name:
        present = [name for name in usual if name in record.fields]
        for candidate in present:
            if record.fields[candidate]:
                name = candidate
                break
        else:
            name = present[0] if present else None
    if not name and len(record.fields) == 1:
        (name,) = record.fields
    if name is None:
        raise BadRecord(
            f"no column called {' or '.join(usual)}; the record has {', '.join(record.fields) or 'none'}. "
            f"Name one in the source, as in `columns: {{{usual[0]}: NAME}}`"
        )
    return text_of(column(record, name), repr(name))
