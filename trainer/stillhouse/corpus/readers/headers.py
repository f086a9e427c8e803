"""Where a table's header is, and what divides its cells. A file that leaves this in doubt is refused."""

import re
from dataclasses import dataclass
from pathlib import Path

from stillhouse.corpus.readers.files import open_text
from stillhouse.corpus.readers.formats import MAX_RECORD, TOO_LARGE
from stillhouse.errors import UserError
from stillhouse.recipe.source import Source

USUAL_COLUMNS = {"prompt", "text", "caption", "content", "messages", "conversations", "instruction", "question"}
PLURALS = {
    f"{name}s": name for name in ("prompt", "text", "caption", "instruction", "completion", "output", "response")
}
LABELS = USUAL_COLUMNS | PLURALS.keys() | {"description", "descriptions", "sentence", "sentences", "title", "query"}
SAMPLE_LINES = 20
MOST_TITLES = 9
SAMPLE_WIDTH = 2**16  # characters of a line
COMMENTS = ("#", "```")


@dataclass(frozen=True)
class TableStart:
    delimiter: str
    first_line: int  # the header's, or without one the first record's
    has_header: bool = True
    titles: int = 0  # lines with text above the header
    is_guess: bool = False  # whether the header could also be a record


@dataclass(frozen=True)
class _Line:
    number: int
    text: str
    delimiter: str  # if this line were the header

    def cells(self, delimiter: str | None = None) -> list[str]:
        delimiter = delimiter or self.delimiter
        masked = re.sub(r'"[^"]*"', lambda quoted: quoted.group().replace(delimiter, " "), self.text)
        return [cell.strip('" \t').lower() for cell in masked.split(delimiter)]


def find_start(path: Path, source: Source) -> TableStart:
    lines = _sample(path, source.header if isinstance(source.header, int) else 0)
    if not lines and source.header not in ("auto", 0, 1):
        raise UserError(f"{path}: the source has `header: {source.header}`, but the file ends before that line")
    if not lines:
        return TableStart(",", 1)
    first = lines[0]
    if source.header != "auto":
        return TableStart(first.delimiter, first.number, has_header=bool(source.header))

    named = {name.strip().lower() for name in source.columns.values()}
    for names in (named, USUAL_COLUMNS, set(PLURALS)):
        places = range(min(len(lines), MOST_TITLES + 1))
        index = next((i for i in places if _can_be_header(lines, i, names)), None)
        if index is None:
            continue
        if names is named or not _reads_like_a_prompt(lines, index, names):
            return TableStart(lines[index].delimiter, lines[index].number, titles=index)
        if index == 0 or not _is_named_like_a_column(first):
            raise _doubt(path, lines[index])
    is_one_column = len(first.cells()) == 1
    if is_one_column and not _is_label(first, lines[1:]):
        raise _doubt(path, first)
    return TableStart(first.delimiter, first.number, is_guess=is_one_column)


def _sample(path: Path, start: int) -> list[_Line]:
    """The first lines that have text, from line `start` on."""
    delimiters = "\t,;" if ".tsv" in path.name.lower() else ",;\t"  # the first wins a tie
    lines: list[_Line] = []
    with open_text(path) as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_RECORD), ""), 1):
            if len(text) == MAX_RECORD and not text.endswith("\n"):
                raise UserError(f"{path}:{number}: {TOO_LARGE}")
            hint = re.fullmatch(r'"?sep=(.)"?\n', text)  # Excel can name the delimiter on a first line of its own
            if hint and not lines:
                delimiters = hint[1]
            elif number >= start and text.strip(" ,;\t\n"):
                text = text[:SAMPLE_WIDTH].rstrip("\n")
                unquoted = re.sub(r'"[^"]*"', "", text)
                lines.append(_Line(number, text, max(delimiters, key=unquoted.count)))
            if len(lines) == SAMPLE_LINES:
                break
    return lines


def _can_be_header(lines: list[_Line], index: int, names: set[str]) -> bool:
    """Whether this line has one of the names, and the file begins with it or with a title.

    A comment gives way to a header below it.
    """
    line, top = lines[index], lines[0]
    if names.isdisjoint(line.cells()):
        return False
    is_comment = line.text.startswith("#") and line.cells()[0] != "#"  # `#` alone heads a column of numbers
    if is_comment and any(names.intersection(other.cells()) for other in lines[index + 1 :]):
        return False
    if index == 0 or top.text.startswith(COMMENTS):
        return True
    delimiter = line.delimiter if len(line.cells()) > 1 else top.delimiter
    return sum(map(bool, top.cells(delimiter))) == 1


def _reads_like_a_prompt(lines: list[_Line], index: int, names: set[str]) -> bool:
    """Whether the usual name may be a word of a prompt in a list with no header, as in `neon sign, text, logo`."""
    line, below = lines[index], lines[index + 1 :]
    cells = line.cells()
    follows_a_text = index > 0 and not lines[index - 1].text.startswith(COMMENTS)
    if len(cells) == 1:
        is_amid_texts = follows_a_text and index > 1 and lines[index - 1].number == line.number - 1
        return is_amid_texts and cells[0] not in ("prompt", "prompts")
    is_like_prose = line.delimiter == "," and ", " in line.text and "prompt" not in cells and cells[0] not in names
    return is_like_prose and (follows_a_text or any(len(row.cells(",")) < len(cells) for row in below))


def _is_named_like_a_column(line: _Line) -> bool:
    """Such as `description` or `Image prompt`."""
    name, *others = line.cells()
    words = name.split()
    return not others and 0 < len(words) <= 3 and words[-1] in LABELS


def _is_label(first: _Line, below: list[_Line]) -> bool:
    """Whether a lone cell is more like a column's name than like the texts below it."""
    (name,) = first.cells()
    if _is_named_like_a_column(first) or (name.isidentifier() and "_" in name):
        return True
    if " " in name:
        return False
    phrases = sum(" " in line.text.strip() for line in below)
    if name.isascii() and phrases > len(below) / 2:
        return True
    return bool(below) and len(name) <= 12 and all(len(line.text) >= 2 * len(name) for line in below)


def _doubt(path: Path, line: _Line) -> UserError:
    return UserError(
        f"{path}:{line.number}: {line.text!r:.60} reads like a text, not a header. In the source, set "
        f"`header: false` if the table has none, or `header: {line.number}` if this is it"
    )
