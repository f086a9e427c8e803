"""A cache's plan.json and meta.json, each with a checksum of its own content."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from stillhouse import storage
from stillhouse.targets import statistics
from stillhouse.targets.shard import Shard

PLAN, META = "plan.json", "meta.json"
# A cache's kind is stored under the name of the built-in task that reads it.
HIDDEN_KIND, LOGITS_KIND = "distill_hidden", "distill_logits"


def _without_checksum(content: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if key != "checksum"}


def _checksum(content: dict[str, Any]) -> str:
    # A config's integer keys are read back as strings, which sort differently.
    as_read = json.loads(json.dumps(content))
    return storage.fingerprint(_without_checksum(as_read))


def write_checked(path: Path, content: dict[str, Any]) -> None:
    """Writes the checksum last, so that the bytes are the same whether or not `content` came from a checked file."""
    storage.write_json(path, _without_checksum(content) | {"checksum": _checksum(content)})


def read_checked(path: Path) -> dict[str, Any] | None:
    """The file's content, or None if it is missing or damaged.

    A file without a checksum is accepted, because release 0.1.0 and `.pt` caches have none.
    """
    with suppress(OSError, ValueError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and content.get("checksum", _checksum(content)) == _checksum(content):
            return content
    return None


def read_meta(folder: Path) -> dict[str, Any] | None:
    """A finished cache's meta.json, or else its plan.json."""
    plan, meta = (read_checked(folder / name) for name in (PLAN, META))
    if meta and plan and "checksum" not in meta and not _repeats(meta, plan):
        return plan
    return meta or plan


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
    train = [Shard(folder / file["name"]) for file in meta["files"] if file["split"] == "train"]
    tokens = sum(tokens for _, tokens in meta["sources"])
    if tokens != sum(float(shard.read("index")[0].sum()) for shard in train):
        return False
    found = statistics.combine((shard.summary() for shard in train), tokens)
    recomputed = [*found["mean"], *found["std"], found["norm_floor"]]
    stored = [*meta["mean"], *meta["std"], meta["norm_floor"]]
    return len(recomputed) == len(stored) and all(map(math.isclose, recomputed, stored))


def is_finished(folder: Path) -> bool:
    meta = read_meta(folder)
    return bool(meta and "files" in meta and not damaged_files(folder, meta))
