"""A .txt file: a list of prompts, one caption, or a document of any length."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from stillhouse.corpus.readers.files import format_of, is_picture, naming_errors, open_text
from stillhouse.corpus.readers.formats import (
    MAX_RECORD,
    NOT_UTF8,
    SURROGATE,
    TOO_LARGE,
    Remark,
    Rows,
    is_unicode,
    read_lines,
)
from stillhouse.corpus.readers.pictures import in_parameters
from stillhouse.errors import BadRecord, UserError
from stillhouse.recipe.source import Source

PIECE = 2**15  # characters of a document that are read and tokenised at once
OVERLAP = 64  # characters of the previous piece that are tokenised with a piece, as its context
SAMPLED_FILES = 100
LINES_OF_A_LIST = 10
SAMPLING_OPTIONS = re.compile(r" --(w \d+ --h|d|l) \d")  # a size, a seed or a guidance scale
WITH_OPTIONS = (
    "the prompt ends in options such as --w or --d, as in a trainer's list of sample prompts; "
    "remove them and any # comments, or set `txt: lines` in the source to read each line as it is"
)
IMAGES = "png apng jpg jpeg jpe jfif jxl jp2 webp avif heic heif bmp gif tif tiff tga exr hdr psd svg ppm pgm dng ico"
VIDEOS = "mp4 m4v mov mkv webm avi wmv flv mpg mpeg mts m2ts ogv 3gp"
SOUNDS = "wav mp3 flac ogg opus m4a aac"
MEDIA = {f".{suffix}" for suffix in f"{IMAGES} {VIDEOS} {SOUNDS}".split()}


@dataclass(frozen=True)
class Piece:
    text: str
    line: int
    before: str  # the end of the piece before
    more: bool  # whether another piece follows


def are_whole(source: Source, files: list[Path], documents: bool) -> bool:
    """Whether each .txt file is one record, rather than one record per line.

    By default documents are whole files, and prompts are only if the files look like a folder of captions.
    """
    if source.txt != "auto":
        return source.txt == "files"
    texts = [file for file in files if format_of(file) == ".txt"]
    if documents or Path(source.path).is_file():
        return documents
    if _have_media_beside_them(texts):
        return True
    if len(texts) < 2 or texts != [file for file in files if not is_picture(file)]:
        return False
    lengths = [_count_lines(file) for file in texts[:SAMPLED_FILES]]
    return max(lengths) < LINES_OF_A_LIST and lengths.count(1) > len(lengths) / 2


def _have_media_beside_them(texts: list[Path]) -> bool:
    """Whether there is a `fox.png` for some `fox.txt` or `fox.png.txt`."""
    captioned = {text.with_suffix("") for text in texts}
    for folder in {text.parent for text in texts}:
        for file in folder.iterdir():
            if file.suffix.lower() in MEDIA and (file in captioned or file.with_suffix("") in captioned):
                return True
    return False


def _count_lines(path: Path) -> int:
    with naming_errors(path):
        return len(list(islice(read_lines(path), LINES_OF_A_LIST)))


def prompts(path: Path, whole: bool, is_guess: bool, as_written: bool) -> Rows:
    """The file as one record, or each line as one. A guess is told where the other reading would differ."""
    if whole:
        caption = _caption(path)
        if isinstance(caption, str) and (found := in_parameters(caption)):  # it was saved beside the picture
            yield from enumerate(found, 1)
            return
        if is_guess and isinstance(caption, str) and "\n" in caption:
            yield 1, Remark(".txt files of several lines are each read as one prompt; `txt: lines` would split them")
        yield 1, caption
        return
    for count, (line, text) in enumerate(read_lines(path), 1):
        if is_guess and count == 2:
            yield line, Remark(".txt files are read as one prompt a line; `txt: files` would keep each whole")
        has_options = not as_written and isinstance(text, str) and " --" in text and SAMPLING_OPTIONS.search(text)
        yield line, BadRecord(WITH_OPTIONS) if has_options else text


def _caption(path: Path) -> str | BadRecord:
    with open_text(path) as file:
        text = file.read(MAX_RECORD + 1)
    if len(text) > MAX_RECORD:
        return BadRecord(TOO_LARGE)
    return text.strip() if is_unicode(text) else BadRecord(NOT_UTF8)


def pieces(path: Path) -> Iterator[Piece]:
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
            yield Piece(piece, line, before, more=bool(text))
            before, line = piece[-OVERLAP:], line + piece.count("\n")
