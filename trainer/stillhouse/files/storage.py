"""Durable files: atomic writes, checksums and fingerprints.

Nothing here removes or overwrites anything but our own drafts. ownership.py does the rest of that.
"""

import errno
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from stillhouse import console
from stillhouse.errors import Failure, UserError, first_line, is_write_error
from stillhouse.files import disks, stored_json
from stillhouse.files.stored_json import Inside

MANIFEST = "manifest.json"
NOTES = ".stillhouse"  # a hidden folder for what we must remember about the files beside it
PRIVATE = re.compile(rf"\..+\.(tmp|spool)|{re.escape(NOTES)}")  # the names that only we use
STAGE = re.compile(r"[a-z-]+(-[0-9a-f]{16})+(-\d+)?")  # the name of a stage's folder in cache_dir
REMEMBER_DIGESTS_FROM = 4 * 2**20


def in_order(paths: Iterable[Path]) -> list[Path]:
    """The same on every system. Windows would sort them without regard to case."""
    return sorted(paths, key=lambda path: path.parts)


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def free_fingerprint(first: str, is_taken: Callable[[str], bool], preferred: str | None = None) -> str:
    """`first`, unless an outdated folder has taken it. Then it is the next of a series that depends on `first` alone.

    `preferred` is that of a run's own data, which the run keeps.
    """
    series = [first, *(fingerprint([first, number]) for number in range(2, 100))]
    return preferred if preferred in series else next(value for value in series if not is_taken(value))


def digest(path: Path) -> str:
    """A file's SHA-256. That of a large file is remembered until the file changes, so start-up does not read it."""
    path = path.resolve()
    if path.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", path.name):
        return path.name  # the Hugging Face cache names large files by this hash
    stat = path.stat()
    # File times are coarse: a file written a moment ago could change again without their moving.
    if any(abs(time.time() - moment) < 2 for moment in (stat.st_mtime, stat.st_ctime)):
        return read_digest(path)
    return _settled_digest(path, stat.st_size, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=2**16)
def _settled_digest(path: Path, size: int, stamp: tuple[int, ...]) -> str:
    if size < REMEMBER_DIGESTS_FROM:
        return read_digest(path)
    home = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "stillhouse" / "digests"
    note = home / fingerprint([str(path), *stamp])
    with suppress(OSError):
        if len(known := note.read_text()) == 64:
            return known
    found = read_digest(path)
    with suppress(OSError):
        home.mkdir(parents=True, exist_ok=True)
        note.write_text(found)
    return found


def is_intact(path: Path, sha256: str, thorough: bool = False) -> bool:
    """Whether the file is there, and has this checksum. `thorough` reads even one that seems untouched."""
    return path.is_file() and (read_digest if thorough else digest)(path) == sha256


def read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_private(path: Path) -> bool:
    return any(PRIVATE.fullmatch(name) for name in (path.name, path.parent.name))


def remove_private(path: Path) -> None:
    assert _is_private(path), path
    disks.delete(path)


def temporary(path: Path) -> Path:
    """Where `path` is written. The name is fixed, so the next writer clears what a killed one left."""
    return path.with_name(f".{path.name}.tmp")


def unused(path: Path) -> Path:
    """`path`, with a number added if it is taken."""
    places = chain([path], (path.with_stem(f"{path.stem}-{n}") for n in count(1)))
    return next(place for place in places if not os.path.lexists(place))


def set_aside(path: Path, to: Path) -> Path:
    """Moves a file or folder that is in the way to `to`, or to a free name like it."""
    to.parent.mkdir(parents=True, exist_ok=True)
    disks.move(path, to := unused(to))
    return to


def is_free(path: Path) -> bool:
    """Whether there is nothing at `path`, or only an empty folder."""
    return not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir()))


def require_empty(folder: Path, option: str) -> None:
    if not is_free(folder):
        raise UserError(f"{option}: {folder} is not an empty folder; choose another")


def sync_all(draft: Path) -> None:
    for part in (*draft.rglob("*"), draft):
        disks.sync(part)


def commit(draft: Path, path: Path) -> None:
    """Syncs a finished file or folder, and renames it to `path`, which must be free."""
    if not (is_free(path) or _is_private(path)):
        raise UserError(f"{path} is in the way; move it, and run the command again")
    sync_all(draft)
    disks.move(draft, path)
    disks.sync(path.parent)


@contextmanager
def drafting(path: Path, folder: bool = False) -> Iterator[Path]:
    """Yields a temporary file name, or an empty folder, beside `path`. A full disk's error gets `path` in it."""
    draft = temporary(path)
    try:
        remove_private(draft)
        (draft if folder else draft.parent).mkdir(parents=True, exist_ok=True)
        yield draft
    except Exception as error:
        if not is_write_error(error) or _is_private(path.parent):  # a draft around this one has the better name
            raise
        unrelated = isinstance(error, OSError) and error.errno not in (None, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        hint = "" if unrelated else " (is the disk full?)"
        raise Failure(f"writing {path} failed{hint}: {first_line(error)}") from None
    finally:
        with suppress(OSError):
            remove_private(draft)


@contextmanager
def atomic(path: Path, folder: bool = False) -> Iterator[Path]:
    """Yields a draft that becomes `path` if the block succeeds."""
    with drafting(path, folder) as draft:
        yield draft
        commit(draft, path)


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as draft:
        draft.write_bytes(json_bytes(value))


def read_json(path: Path, kind: Any = Any, newest: int | None = None) -> Any:
    """Refuses content that is not of the type `kind`, or is of a format version after `newest`."""
    return stored_json.parse(path.read_bytes(), kind, path, newest)


class Checksum(TypedDict):
    bytes: int
    sha256: str


class Manifest(TypedDict):
    files: dict[Inside, Checksum]


def read_manifest(path: Path) -> dict[str, Checksum] | None:
    """The files that it lists, or None if it is missing or damaged."""
    with suppress(OSError, UserError):
        return read_json(path, Manifest)["files"]
    return None


def manifest_entry(file: Path) -> Checksum:
    return {"bytes": file.stat().st_size, "sha256": read_digest(file)}


def seal(folder: Path, manifest: str = MANIFEST) -> None:
    """Records the size and checksum of every file in a folder."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    entries = {file.relative_to(folder).as_posix(): manifest_entry(file) for file in files}
    write_json(folder / manifest, {"files": entries})


def damage(folder: Path, thorough: bool = False) -> str | None:
    """What is wrong with a sealed folder, if anything. `thorough` reads even files that seem untouched."""
    listed = read_manifest(folder / MANIFEST)
    if not listed:
        return f"{MANIFEST} is missing or unreadable"
    for name, entry in listed.items():
        path = folder / name
        if not path.is_file():
            return f"{name} is missing"
        if path.stat().st_size != entry["bytes"]:
            return f"{name} has {path.stat().st_size} bytes instead of {entry['bytes']}"
        if not is_intact(path, entry["sha256"], thorough):
            return f"{name} does not match its checksum"
    return None


def build_once(folder: Path, write: Callable[[Path], None]) -> bool:
    """Has `write` fill an empty draft, which is sealed and becomes `folder`. Returns False if that was there already.

    Other ranks and jobs wait here until it is.
    """
    if folder.exists() and not damage(folder):
        return False
    with disks.lock(folder):
        if folder.exists() and (problem := damage(folder)):
            aside = set_aside(folder, folder.with_name(f"damaged-{folder.name}"))
            console.warn(f"{folder} is damaged ({problem}); moved it to {aside}, and making it again")
        if folder.exists():
            return False
        with atomic(folder, folder=True) as draft:
            write(draft)
            seal(draft)
    return True


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(p for p in (path, *path.resolve().parents) if p.exists())).free
