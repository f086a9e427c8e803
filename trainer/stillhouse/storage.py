"""Durable files: atomic writes, checksums, fingerprints and locks."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from filelock import FileLock

from stillhouse import console
from stillhouse.errors import UserError

MANIFEST = "manifest.json"
REMEMBER_DIGESTS_FROM = 4 * 2**20


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def digest(path: Path) -> str:
    """A file's SHA-256. That of a large file is remembered until the file changes, so start-up does not read it."""
    path = path.resolve()
    if path.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", path.name):
        return path.name  # the Hugging Face cache names large files by this hash
    stat = path.stat()
    # File times are coarse: a file written a moment ago could change again without their moving.
    if stat.st_size < REMEMBER_DIGESTS_FROM or time.time() - stat.st_ctime < 2:
        return read_digest(path)
    home = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "stillhouse" / "digests"
    note = home / fingerprint([str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    with suppress(OSError):
        if len(known := note.read_text()) == 64:
            return known
    found = read_digest(path)
    with suppress(OSError):
        home.mkdir(parents=True, exist_ok=True)
        note.write_text(found)
    return found


def read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def temporary(path: Path) -> Path:
    """Where `path` is written. The name is fixed, so the next writer clears what a killed one left."""
    return path.with_name(f".{path.name}.tmp")


def unused(path: Path) -> Path:
    """`path`, with a number added if it is taken."""
    places = chain([path], (path.with_name(f"{path.name}-{n}") for n in count(1)))
    return next(place for place in places if not place.exists())


def require_empty(folder: Path, option: str) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{option}: {folder} is not an empty folder; choose another")


def commit(draft: Path, path: Path) -> None:
    """Syncs a finished file or folder and renames it to `path`, replacing what is there."""
    for part in (*draft.rglob("*"), draft):
        sync(part)
    if path.is_dir():
        discard(path)
    draft.replace(path)
    sync(path.parent)


def discard(folder: Path) -> None:
    """Deletes a folder so that a kill leaves no half of it under its name."""
    doomed = temporary(folder.with_name(f"{folder.name}.old"))
    remove(doomed)
    remove(folder.rename(doomed))


@contextmanager
def atomic(path: Path, folder: bool = False) -> Iterator[Path]:
    """Yields a temporary file name, or an empty folder, that becomes `path` if the block succeeds."""
    draft = temporary(path)
    remove(draft)
    (draft if folder else draft.parent).mkdir(parents=True, exist_ok=True)
    try:
        yield draft
        commit(draft, path)
    finally:
        remove(draft)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); restore it or delete it") from None


def check_version(meta: dict[str, Any], supported: int, folder: Path) -> None:
    if meta["version"] > supported:
        raise UserError(
            f"{folder} has format version {meta['version']}, and we read up to {supported}; upgrade stillhouse"
        )


def seal(folder: Path) -> None:
    """Records the size and checksum of every file in a folder."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    entries = {str(f.relative_to(folder)): {"bytes": f.stat().st_size, "sha256": read_digest(f)} for f in files}
    write_json(folder / MANIFEST, {"files": entries})


def damage(folder: Path, thorough: bool = False) -> str | None:
    """What is wrong with a sealed folder, if anything. `thorough` reads even files that seem untouched."""
    try:
        for name, entry in json.loads((folder / MANIFEST).read_bytes())["files"].items():
            path = folder / name
            if not path.is_file():
                return f"{name} is missing"
            if path.stat().st_size != entry["bytes"]:
                return f"{name} has {path.stat().st_size} bytes instead of {entry['bytes']}"
            if (read_digest if thorough else digest)(path) != entry["sha256"]:
                return f"{name} does not match its checksum"
    except (FileNotFoundError, ValueError, KeyError):
        return f"{MANIFEST} is missing or unreadable"
    return None


def lock(path: Path) -> FileLock:
    """The lock that guards writing `path`. The system releases it when its holder dies."""
    locks = path.parent / ".locks"
    locks.mkdir(parents=True, exist_ok=True)
    return FileLock(locks / path.name)


@contextmanager
def build_once(folder: Path) -> Iterator[bool]:
    """Yields whether the caller must build this sealed folder. Other ranks and jobs wait here until it has."""
    if folder.exists() and not damage(folder):
        yield False
        return
    with lock(folder):
        if folder.exists() and (problem := damage(folder)):
            console.warn(f"{folder} is damaged ({problem}); making it again")
            discard(folder)
        yield not folder.exists()


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(p for p in (path, *path.resolve().parents) if p.exists())).free
