"""Flushing, moving, deleting, linking and locking, on Windows and on mounted drives too."""

import errno
import gc
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from filelock import FileLock

# What a mounted drive answers for something that it cannot do.
UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EXDEV, errno.ENOLCK, errno.EPERM)
# Windows' codes for a file that another program has open, or a folder that has one. A virus scanner opens each new one.
HELD = (5, 32, 33, 145)
PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)  # seconds


def _patiently(operation: Callable[..., object], *paths: Path) -> None:
    for pause in (*PAUSES, None):
        try:
            operation(*paths)
            return
        except OSError as error:
            if pause is None or getattr(error, "winerror", None) not in HELD:
                raise
            gc.collect()  # this process may be the holder, through an object in a reference cycle
            time.sleep(pause)


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (*UNSUPPORTED, errno.EACCES):
            raise


def sync(path: Path) -> None:
    """Windows opens no folder, and flushes a file only for a writer. One that we may not write is not new."""
    with _where_supported():
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def move(path: Path, to: Path) -> None:
    """It replaces a file or an empty folder. Where it has to copy, checksums show a copy that was cut short."""
    if to.is_dir():
        _patiently(os.rmdir, to)
    try:
        _patiently(os.replace, path, to)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        shutil.move(path, to, copy_function=shutil.copyfile)


def delete(path: Path) -> None:
    if os.path.lexists(path):
        _patiently(shutil.rmtree if path.is_dir() and not path.is_symlink() else os.unlink, path)


def share(original: Path, path: Path) -> None:
    """Gives a file that never changes a second name. Where the disk cannot link the two, it makes a copy."""
    try:
        os.link(original, path)
    except OSError:
        shutil.copyfile(original, path)


def lock(path: Path) -> FileLock:
    """The lock that guards writing `path`. The system releases it when its holder dies.

    For a drive that has no locks it is on this machine's own disk. A file that stood for one would outlive a kill.
    """
    locks = path.parent / ".locks"
    locks.mkdir(parents=True, exist_ok=True)
    if _has_locks(locks.resolve()):
        return FileLock(locks / path.name, thread_local=False)
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
    return FileLock(Path(tempfile.gettempdir(), f"stillhouse-{name}.lock"), thread_local=False)


@cache
def _has_locks(folder: Path) -> bool:
    try:
        with FileLock(folder / ".trial", timeout=0, fallback_to_soft=False):
            return True
    except OSError as error:  # also if another process is trying it
        return error.errno not in UNSUPPORTED
