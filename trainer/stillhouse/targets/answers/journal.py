"""A server's replies, each of which is appended to a file as it arrives."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock

from stillhouse.files import disks, storage
from stillhouse.targets.answers.server import Completion

FILE = "replies.jsonl"
Completions = dict[str, Completion]  # by their requests' fingerprints


def read(folder: Path, keys: Collection[str]) -> Completions:
    """A line that a kill cut short, or that has changed since, is passed over."""
    found: Completions = {}
    with suppress(FileNotFoundError), (folder / FILE).open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError, RecursionError):
                key, completion, checksum = json.loads(line)
                if key in keys and checksum == storage.fingerprint([key, completion]):
                    found.setdefault(key, Completion.model_validate(completion))
    return found


@contextmanager
def appending(folder: Path) -> Iterator[Callable[[str, Completion], None]]:
    """Yields a function that stores one reply, which any thread may call."""
    folder.mkdir(parents=True, exist_ok=True)
    one_at_a_time = Lock()
    with (folder / FILE).open("ab") as file:

        def add(key: str, completion: Completion) -> None:
            content = completion.model_dump(exclude_none=True)
            line = json.dumps([key, content, storage.fingerprint([key, content])])
            with one_at_a_time:
                file.write(f"\n{line}".encode())  # the break comes first, in case the last line is unfinished
                file.flush()

        yield add
    disks.sync(folder / FILE)
