"""Finding a source's files and opening them as text, however they were saved."""

import glob
import gzip
import io
import json
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import takewhile
from pathlib import Path
from typing import Any, TextIO

import zstandard

from stillhouse.corpus.readers.our_files import without_ours
from stillhouse.errors import UserError, first_line
from stillhouse.files import storage
from stillhouse.recipe.source import Source

FORMATS = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
PICTURES = (".png", ".jpg", ".jpeg", ".webp")
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".zst": zstandard.open}
READ_ERRORS = (OSError, EOFError, UnicodeError, lzma.LZMAError, zstandard.ZstdError, gzip.zlib.error)  # type: ignore[attr-defined]
WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")  # what a byte-order mark is detected as
# UTF-16 is full of these if it is read as UTF-8, and has this if it is read in the wrong byte order.
LOW_CONTROLS, SWAPPED_NEWLINE = re.compile(r"[\x00-\x06\x0e]"), "\u0a00"
SUPPORTED = f"{', '.join(FORMATS)}, also as {', '.join(COMPRESSIONS)}"


def format_of(path: Path) -> str:
    """The file's suffix, less that of its compression."""
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix.lower()


def is_streamed(source: Source) -> bool:
    """Whether `datasets` reads this source: a hub id, or a local copy of a data set with a name or split."""
    path = Path(source.path)
    if path.exists():
        return path.is_dir() and bool(source.split or (source.name and (path / "README.md").exists()))
    if format_of(path) in FORMATS or path.suffix.lower() in (*COMPRESSIONS, *PICTURES):
        return False
    if re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", source.path):
        return not path.parent.exists()
    return bool(re.fullmatch(r"[\w-]+", source.path) and (source.name or source.split))


def is_on_the_hub(source: Source) -> bool:
    return is_streamed(source) and not Path(source.path).exists()


def is_available(source: Source) -> bool:
    return is_streamed(source) or Path(source.path).exists() or bool(glob.glob(source.path, recursive=True))


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in PICTURES


def find_files(source: Source, with_pictures: bool = False) -> list[Path]:
    """The source's local files, in a fixed order, and then its pictures without a caption. A hub data set has none."""
    path = Path(source.path)
    if path.is_file():
        if path.name in ("train.bin", "val.bin"):
            raise UserError(f"{path}: to train on token files, name their folder as the source")
        if format_of(path) not in FORMATS and not (with_pictures and is_picture(path)):
            raise UserError(f"{path}: cannot tell the format from the name; we read {SUPPORTED}")
        return [path]
    if not is_available(source):
        near = get_close_matches(str(path), map(str, path.parent.glob("*")), 1)
        hint = f"; did you mean {near[0]}?" if near else f" (looked from {Path.cwd()})"
        raise UserError(f"{path} does not exist{hint}")
    if not path.exists() and is_streamed(source):
        return []
    matches = [path] if path.is_dir() else [Path(match) for match in glob.glob(source.path, recursive=True)]
    found = []
    for match in matches:
        found += _walk(match) if match.is_dir() else [match]
    readable = storage.in_order({file for file in found if format_of(file) in FORMATS and file.is_file()})
    readable += _without_captions(found, readable) if with_pictures else []
    top = path if path.is_dir() else Path(*takewhile(lambda part: glob.escape(part) == part, path.parts))
    files = without_ours(readable, top)
    if readable and not files:
        raise UserError(
            f"{path} has only files that Stillhouse wrote, such as {readable[0]}; to read one, name it in full"
        )
    if not files:
        pictures = f", or pictures: {', '.join(PICTURES)}" if with_pictures else ""
        raise UserError(f"{path} holds no file that we read ({SUPPORTED}{pictures})")
    return files


def _without_captions(found: list[Path], readable: list[Path]) -> list[Path]:
    """The pictures, but for a `fox.png` that has a `fox.txt` or a `fox.png.txt` among the files that are read."""
    captioned = {file.with_suffix("") for file in readable if file.suffix.lower() == ".txt"}
    pictures = {file for file in found if is_picture(file) and file.is_file()}
    return storage.in_order(file for file in pictures if captioned.isdisjoint((file, file.with_suffix(""))))


def _walk(folder: Path) -> list[Path]:
    # glob leaves out hidden files, such as the ._ twins that macOS writes.
    return [folder / name for name in glob.glob("**", root_dir=folder, recursive=True)]


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Names the file in the errors of the libraries that open, decompress and decode it."""
    try:
        yield
    except READ_ERRORS as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}") from None


def open_text(path: Path) -> TextIO:
    """Opens a file as text, whatever its compression, encoding and newlines. Invalid UTF-8 becomes lone surrogates."""
    opener = COMPRESSIONS.get(path.suffix.lower(), open)
    with opener(path, "rb") as file:
        head = file.read(256)
    encoding = json.detect_encoding(head)
    if encoding == "utf-8" and head.count(0) > len(head) / 4:  # with no byte-order mark, it needs to start on ASCII
        encoding = json.detect_encoding(head[head.index(0) // 2 * 2 :])
    if encoding not in WITH_BOM and _is_misread(head.decode(encoding, "ignore")):
        raise UserError(f"{path}: this is not text, or is UTF-16 with no byte-order mark; save it as UTF-8")
    return io.TextIOWrapper(opener(path, "rb"), encoding, errors="surrogateescape")


def _is_misread(text: str) -> bool:
    controls = len(LOW_CONTROLS.findall(text))
    return controls > max(len(text) / 16, 2) or SWAPPED_NEWLINE in text
