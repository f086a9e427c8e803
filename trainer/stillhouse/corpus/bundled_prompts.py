"""The image prompts that come with Stillhouse: those to train on, and a test set with a file for each kind."""

import json
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from stillhouse.files import bundled, storage

FOLDER = bundled.ROOT / "data/image_prompts"


class Prompt(NamedTuple):
    text: str
    file: int  # index into `file_names()`
    line: int


@cache
def file_names() -> list[str]:
    """As messages and caches show them, wherever Stillhouse is installed."""
    return sorted(file.relative_to(FOLDER.parent).as_posix() for file in FOLDER.glob("*/*.jsonl"))


def read(part: str) -> Iterator[Prompt]:
    """`part` is train or test."""
    for number, name in enumerate(file_names()):
        if (path := FOLDER.parent / name).parent.name == part:
            for line, record in enumerate(path.read_bytes().splitlines(), 1):
                yield Prompt(json.loads(record)["prompt"], number, line)


@cache
def fingerprint() -> str:
    """Of the texts, since git may change a file's line endings."""
    return storage.fingerprint([file_names(), *read("train"), *read("test")])
