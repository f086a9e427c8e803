"""JSON and JSONL files of any size.

Python's own decoder reads each record, and this module only steps over the brackets and commas between records.
ijson would refuse NaN, a line break inside a string and a trailing comma, and cannot tell a record's line.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from stillhouse.corpus.readers.files import open_text
from stillhouse.corpus.readers.formats import (
    MAX_RECORD,
    TOO_DEEP,
    TOO_LARGE,
    TOO_MANY_DIGITS,
    Remark,
    Rows,
    checked,
    decoder,
    parse_json,
    read_lines,
    syntax_error,
)
from stillhouse.corpus.readers.headers import USUAL_COLUMNS
from stillhouse.errors import BadRecord, UserError

WRAPPERS = ("data", "prompts", "records", "examples", "rows", "items")
NOT_SPACE = re.compile(r"[^\s\ufeff]")
# The start of an indented object, or of an array of records, in a file that is named .jsonl.
ORDINARY_JSON = re.compile(r"\{[ \t]*\n|\[\s*(\"|\n|\{(?!\s*\"(role|from|content|value)\"))")
MAP_OF_RECORDS = "this is an object whose values are the records; save those values as an array"
PUNCTUATION = frozenset('[]{},:"')
CHUNK = 2**16  # characters
LONGEST_TOKEN = 16  # characters of a number, a word or an escape that the buffer's end may cut


def read_jsonl(path: Path) -> Rows:
    with open_text(path) as file:
        head = file.read(4096).lstrip()
    if ORDINARY_JSON.match(head):
        yield from read_json(path)
        return
    for number, line in read_lines(path):
        if isinstance(line, BadRecord):
            yield number, line
        elif not line.startswith("```"):  # a chat model writes a fence around the lines, and often commas after them
            yield number, parse_json(line.removesuffix(","))


def read_json(path: Path) -> Rows:
    """Reads an array of records, one record, an object that wraps an array, or several of these in a row."""
    with open_text(path) as file:
        stream = _Stream(file, path)
        while first := stream.peek():
            if first == "[":
                yield from _array(stream)
            elif first == "{" and _may_wrap_records(stream):
                yield from _wrapped(stream)
            else:
                line, value = stream.value()
                yield line, BadRecord(MAP_OF_RECORDS) if _is_a_map_of_records(value) else value


def _is_a_map_of_records(value: object) -> bool:
    """Its keys are names, and each value has a column that the object itself lacks."""
    if not (isinstance(value, dict) and value and USUAL_COLUMNS.isdisjoint(map(str.lower, value))):
        return False
    return all(isinstance(record, dict) and USUAL_COLUMNS & set(map(str.lower, record)) for record in value.values())


def _array(stream: "_Stream") -> Rows:
    for _ in stream.members("]"):
        yield stream.value()


def _may_wrap_records(stream: "_Stream") -> bool:
    decoded = stream.decode(MAX_RECORD)
    if decoded is None:  # it is too large to be a record
        return True
    arrays = [name for name, value in decoded[0].items() if isinstance(value, list)]
    return sum(name.lower() in WRAPPERS for name in arrays) == 1


def _wrapped(stream: "_Stream") -> Rows:
    """The records in an object's one array. The rest of the object must keep to the limit for a record."""
    too_large = stream.error(f"{TOO_LARGE}; an object around records has one array called {' or '.join(WRAPPERS)}")
    found, start, in_array = False, stream.position, 0
    others = []
    for _ in stream.members("}"):
        name = str(stream.value()[1])
        stream.expect(":")
        if name.lower() in WRAPPERS and stream.peek() == "[":
            if found:
                raise too_large
            found, array_start = True, stream.position
            yield from _array(stream)
            in_array = stream.position - array_start
        else:
            stream.value()
            others.append(name)
        if stream.position - start - in_array > MAX_RECORD:
            raise too_large
    if not found:
        raise too_large
    if others:
        yield stream.line, Remark(f"objects around records have keys that are not read: {', '.join(others):.200}")


class _Stream:
    """A window on a file, from which JSON values are taken one at a time."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.buffer, self.at = "", 0
        self.line, self.position = 1, 0  # of `at`, in the file

    def _fill(self) -> bool:
        """Doubles what lies ahead, so that a long value is decoded only a few times."""
        more = self.file.read(max(CHUNK, len(self.buffer) - self.at))
        self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)

    def _advance(self, count: int) -> None:
        self.line += self.buffer.count("\n", self.at, self.at + count)
        self.at += count
        self.position += count

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        if (ahead := self.buffer[self.at : self.at + 1]) in PUNCTUATION:
            return ahead
        while not (found := NOT_SPACE.search(self.buffer, self.at)):
            self._advance(len(self.buffer) - self.at)
            if not self._fill():
                return ""
        self._advance(found.start() - self.at)
        return found.group()

    def expect(self, character: str) -> None:
        if self.peek() != character:
            raise self.error(f"not valid JSON: expected {character!r}; is the file cut short?")
        self._advance(1)

    def members(self, closer: str) -> Iterator[None]:
        """Enters an array or an object, and stops at each member for the caller to read it."""
        self._advance(1)
        while self.peek() != closer:
            yield
            if self.peek() != closer:
                self.expect(",")
        self._advance(1)

    def decode(self, limit: int) -> tuple[Any, int] | None:
        """The value ahead and its length, without passing it. None if it does not end within about `limit`."""
        self.peek()
        while True:
            ahead = len(self.buffer) - self.at
            near_end = len(self.buffer) - LONGEST_TOKEN
            try:
                value, end = decoder.raw_decode(self.buffer, self.at)
                length = end - self.at
                if end <= near_end or not self._fill():  # else a number may go on
                    return value, length
            except json.JSONDecodeError as error:
                problem = self.error(syntax_error(error), self.buffer.count("\n", self.at, error.pos))
                is_cut = error.msg.startswith("Unterminated") or error.pos > near_end
                if is_cut and ahead >= limit:
                    return None
                if not (is_cut and self._fill()):
                    raise problem from None
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            except UnicodeError:
                raise
            except ValueError:
                raise self.error(TOO_MANY_DIGITS) from None

    def value(self) -> tuple[int, object]:
        """Reads the next value, and returns it with the line that it starts on."""
        decoded = self.decode(MAX_RECORD + CHUNK)
        if decoded is None:
            raise self.error(TOO_LARGE)
        value, length = decoded
        line, text = self.line, self.buffer[self.at : self.at + length]
        self._advance(length)
        return line, BadRecord(TOO_LARGE) if length > MAX_RECORD else checked(value, text)

    def error(self, message: str, lines_ahead: int = 0) -> UserError:
        # Not a BadRecord: after a syntax error there is no telling where the next record starts.
        return UserError(f"{self.path}:{self.line + lines_ahead}: {message}")
