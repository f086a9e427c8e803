"""A cache's plan.json and meta.json, each with a checksum of its own content."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stillhouse import migrations, storage
from stillhouse.errors import UserError
from stillhouse.stored_json import NewerFormat
from stillhouse.targets import schema, statistics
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
    """The file's content, or None if it is missing or damaged. One of version 1 may have no checksum."""
    try:
        content = storage.read_json(path, kind, newest)
    except NewerFormat:
        raise
    except (OSError, UserError):
        return None
    return content if content.get("checksum", _checksum(content)) == _checksum(content) else None


def read_plan(folder: Path) -> dict[str, Any] | None:
    plan = read_checked(folder / PLAN, schema.Plan, VERSION)
    return plan and migrations.cache_meta(plan)


def read_meta(folder: Path) -> dict[str, Any] | None:
    """A finished cache's meta.json, or else its plan.json."""
    plan, meta = read_checked(folder / PLAN, schema.Plan, VERSION), read_checked(folder / META, schema.Meta, VERSION)
    if meta and plan and "checksum" not in meta and not _repeats(meta, plan):
        meta = None
    found = meta or plan
    return found and migrations.cache_meta(found)


def read_metas(folders: Iterable[Path]) -> dict[Path, dict[str, Any]]:
    """Of those folders that hold a cache which we can read, finished or not."""
    metas = {}
    for folder in folders:
        with suppress(NewerFormat):
            if meta := read_meta(folder):
                metas[folder] = meta
    return metas


def _repeats(meta: dict[str, Any], plan: dict[str, Any]) -> bool:
    """Without a checksum, meta.json must at least say what plan.json says."""
    return all(meta.get(key) == value for key, value in plan.items() if key != "extras")


def is_sound(folder: Path, name: str, sha256: str) -> bool:
    """Whether the file exists and has this digest."""
    return (folder / name).is_file() and storage.digest(folder / name) == sha256


def damaged_files(folder: Path, meta: dict[str, Any]) -> list[str]:
    checksums = {file["name"]: file["sha256"] for file in meta["files"]} | meta["extras"]
    damaged = [name for name, sha256 in checksums.items() if not is_sound(folder, name, sha256)]
    if damaged or "checksum" in meta:
        return damaged
    if meta["version"] == 1 and _has_the_shards_statistics(folder, meta):
        return []
    return [META]


def _has_the_shards_statistics(folder: Path, meta: dict[str, Any]) -> bool:
    """Whether meta.json's statistics match the shards. Training reads them, so without a checksum we recompute them."""
    train = [Shard(folder / file["name"]) for file in meta["files"] if file.get("split") == "train"]
    tokens = sum(tokens for _, tokens in meta["sources"])
    if not train or tokens != sum(float(shard.read("index")[0].sum()) for shard in train):
        return False
    found = statistics.combine((shard.summary() for shard in train), tokens)
    recomputed = [*found["mean"], *found["std"], found["norm_floor"]]
    with suppress(KeyError, TypeError, OverflowError):
        stored = [*meta["mean"], *meta["std"], meta["norm_floor"]]
        return len(recomputed) == len(stored) and all(map(math.isclose, recomputed, stored))
    return False


def is_finished(folder: Path) -> bool:
    meta = read_meta(folder)
    return bool(meta and "files" in meta and not damaged_files(folder, meta))
