"""The files of a cache that is being written. A shard counts once a record with its checksum stands beside it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.targets.schema import ShardRecord

Record = dict[str, Any]  # a shard's `name`, `examples` and `sha256`, and how computing it went


def set_aside(folder: Path, name: str) -> None:
    """Moves a file that must be rewritten into `damaged/`. It may not be ours, so it is never deleted."""
    if os.path.lexists(folder / name):
        storage.set_aside(folder / name, folder / "damaged" / name)


def put(draft: Path, folder: Path, name: str, sha256: str) -> None:
    """Makes `draft` the file `name`. A killed job may have left the same bytes there, and then they stay."""
    if not storage.is_intact(folder / name, sha256):
        set_aside(folder, name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        storage.commit(draft, folder / name)


@contextmanager
def writing_shard(folder: Path, record: Record) -> Iterator[Path]:
    """Yields the shard's draft. The block may add to the record, which gets a `sha256` unless it has one."""
    with storage.drafting(folder / record["name"]) as draft:
        yield draft
        if "sha256" not in record:
            record["sha256"] = storage.read_digest(draft)
        # The record is written first, so that even after a kill every shard has one to prove that it is ours.
        name = record_name(record["name"])
        with storage.drafting(folder / name) as file:
            file.write_bytes(storage.json_bytes(record))
            put(file, folder, name, storage.read_digest(file))
        put(draft, folder, record["name"], record["sha256"])


def record_name(shard: str) -> str:
    return f"receipts/{shard.partition('.')[0]}.json"


def _read(path: Path) -> Record | None:
    with suppress(OSError, UserError):
        return storage.read_json(path, ShardRecord)
    return None


def sound_record(folder: Path, shard: str) -> Record | None:
    """The shard's record, or None unless the shard still matches it."""
    record = _read(folder / record_name(shard))
    return (
        record if record and record["name"] == shard and storage.is_intact(folder / shard, record["sha256"]) else None
    )


def listed_shards(folder: Path, meta: dict[str, Any]) -> list[Record]:
    """The shards that a cache has written so far. Whether they are still sound is not checked."""
    written = filter(None, map(_read, sorted(folder.glob("receipts/*.json"))))
    by_name = {record["name"]: record for record in (*meta.get("files", ()), *written)}
    return list(by_name.values())
