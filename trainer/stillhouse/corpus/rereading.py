"""Data that an earlier release may have misread is read again, once. What comes out the same keeps its fingerprint."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stillhouse import console, ownership, storage
from stillhouse.corpus.readers.files import is_streamed
from stillhouse.errors import Failure, UserError
from stillhouse.recipe.source import Source

READING = 2  # stored with all tokens and targets; raise it whenever the same sources may give other tokens
_verdicts: dict[Path, bool] = {}  # for folders that take no note, as on a read-only disk


def _note(folder: Path) -> Path:
    return folder / storage.NOTES / f"reading-{READING}.json"


def was_read_rightly(folder: Path, meta: dict[str, Any]) -> bool | None:
    """None if that has yet to be checked."""
    if meta.get("reading", 1) >= READING:
        return True
    with suppress(OSError, UserError):
        return bool(storage.read_json(_note(folder)))
    return _verdicts.get(folder.resolve())


def remember(folder: Path, is_right: bool) -> None:
    if not is_right:
        console.warn(f"an earlier release read the sources otherwise, so {folder} is not used for them")
    try:
        with storage.lock(_note(folder)):
            storage.write_json(_note(folder), is_right)
    except (OSError, Failure):
        _verdicts[folder.resolve()] = is_right


def is_on_the_hub(source: Source) -> bool:
    return is_streamed(source) and not Path(source.path).exists()


def corrected(mark: str) -> str:
    return storage.fingerprint([mark, READING])


def current_folder(
    cache_dir: Path, kind: str, mark: str, sources: list[Source], build: Callable[[Path, str], None]
) -> Path:
    """The sealed folder with today's reading. `build(folder, mark)` makes one, unless it is there."""
    folder = cache_dir / f"{kind}-{mark}"
    build(folder, mark)
    meta = storage.read_json(folder / "meta.json")
    if was_read_rightly(folder, meta):
        return folder
    if any(map(is_on_the_hub, sources)) or not os.access(cache_dir, os.W_OK):  # a stream may take days to read again
        console.warn(f"{folder} is from an earlier release, and is used unchecked; remove it to read the sources again")
        return folder
    again = cache_dir / f"{kind}-{corrected(mark)}"
    with storage.lock(cache_dir / f"reading-{mark}"):
        if was_read_rightly(folder, meta) is None:
            console.say(f"{folder} is from an earlier release, so the sources are read once more to check it")
            build(again, corrected(mark))
            is_right = _content(again) == _content(folder)
            remember(folder, is_right)
            if is_right:
                ownership.discard(again)
    if was_read_rightly(folder, meta):
        return folder
    build(again, corrected(mark))
    return again


def _content(folder: Path) -> dict[str, str]:
    files = storage.read_json(folder / storage.MANIFEST)["files"]
    return {name: entry["sha256"] for name, entry in files.items() if name.endswith((".bin", ".npy"))}
