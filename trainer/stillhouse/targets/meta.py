"""A cache's plan.json and meta.json, each with a checksum of its own content."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.files.stored_json import NewerFormat
from stillhouse.migrations import first_caches, records
from stillhouse.targets import schema
from stillhouse.targets.shard import Shard

VERSION = 2
PLAN, META = "plan.json", "meta.json"


def _without_checksum(content: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if key != "checksum"}


def _checksum(content: dict[str, Any]) -> str:
    # A config's integer keys are read back as strings, which sort differently.
    as_read = json.loads(json.dumps(content))
    return storage.fingerprint(_without_checksum(as_read))


def write_checked(path: Path, content: dict[str, Any]) -> None:
    """Writes the checksum last, so that the bytes are the same whether or not `content` came from a checked file."""
    storage.write_json(path, _without_checksum(content) | {"checksum": _checksum(content)})


def read_checked(path: Path, kind: Any, newest: int) -> dict[str, Any] | None:
    """The file's content, or None if it is missing or damaged. Its checksum is verified, if it has one."""
    try:
        content = storage.read_json(path, kind, newest)
    except NewerFormat:
        raise
    except (OSError, UserError):
        return None
    return content if content.get("checksum", _checksum(content)) == _checksum(content) else None


def read_plan(folder: Path) -> dict[str, Any] | None:
    plan = read_checked(folder / PLAN, schema.Plan, VERSION)
    return plan and records.cache_meta(plan)


def read_meta(folder: Path) -> dict[str, Any] | None:
    """A finished cache's meta.json, or else its plan.json."""
    plan, meta = read_checked(folder / PLAN, schema.Plan, VERSION), read_checked(folder / META, schema.Meta, VERSION)
    if meta and plan and not first_caches.repeats_its_plan(meta, plan):
        meta = None
    found = meta or plan
    return found and records.cache_meta(found)


def read_metas(folders: Iterable[Path]) -> dict[Path, dict[str, Any]]:
    """Of those folders that hold a cache which we can read, finished or not."""
    metas = {}
    for folder in folders:
        with suppress(NewerFormat):
            if meta := read_meta(folder):
                metas[folder] = meta
    return metas


def damaged_files(folder: Path, meta: dict[str, Any]) -> list[str]:
    checksums = {file["name"]: file["sha256"] for file in meta["files"]} | meta["extras"]
    damaged = [name for name, sha256 in checksums.items() if not storage.is_intact(folder / name, sha256)]
    if not damaged and not first_caches.has_its_shards_statistics(meta, lambda name: Shard(folder / name)):
        return [META]
    return damaged


def is_finished(folder: Path) -> bool:
    meta = read_meta(folder)
    return bool(meta and "files" in meta and not damaged_files(folder, meta))
