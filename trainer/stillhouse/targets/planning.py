"""Planning a cache: which shards it reuses, and how the teacher computes the rest.

The first job to arrive writes plan.json. All ranks and later jobs follow it, and so cut the same shards.
"""

import hashlib
import itertools
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save_file

from stillhouse import console
from stillhouse.errors import UserError
from stillhouse.files import disks, ownership, storage
from stillhouse.targets import shard_records
from stillhouse.targets.job import CacheJob
from stillhouse.targets.meta import META, PLAN, VERSION, read_meta, read_plan, write_checked
from stillhouse.targets.reuse import Needed, OtherCache, Reusable, useful_shards
from stillhouse.targets.self_check import choose_batching
from stillhouse.targets.shard import HEAD, Shard
from stillhouse.targets.shard_records import Record
from stillhouse.targets.view import INDEX, LABELS

Plan = dict[str, Any]
SHARD_EXAMPLES, SHARD_TOKENS = 512, 2**15
PARTS = (PLAN, META, INDEX, LABELS, HEAD, "tokenizer", "receipts", "*_[0-9][0-9][0-9][0-9][0-9].safetensors")


@dataclass(frozen=True)
class NewShard:
    name: str
    split: str
    rows: np.ndarray  # in that split


def open_plan(folder: Path, job: CacheJob, needed: Needed) -> Plan:
    """Reads or writes the plan, and puts all that it reuses into the folder. The caller holds the plan's lock."""
    plan = read_plan(folder) or read_meta(folder) or {}
    if not plan:
        # The plan is the first file that we write, so without it nothing here is known to be ours.
        taken = [path for pattern in PARTS for path in sorted(folder.glob(pattern))]
        if taken and not folder.name.endswith(job.header["fingerprint"]):  # a folder that we named is ours
            raise ownership.refuse(taken[0], "move it, or name an empty folder in teacher.cache")
    elif plan["fingerprint"] != job.header["fingerprint"]:
        raise UserError(f"another job has just begun a different cache in {folder}; give each its own teacher.cache")

    # A cache of another version, or one that lost a reused shard for good, is planned again around the shards it has.
    if plan.get("version") != VERSION or not _bring_reused(folder, plan["reused"], job.others, needed):
        plan = _new_plan(folder, job, needed, plan)
        _write_with_extras(folder, job, plan)
        if not _bring_reused(folder, plan["reused"], job.others, needed):
            raise UserError(f"a cache that {folder} reuses has just changed; run the command again")
    elif not all(storage.is_intact(folder / name, sha256) for name, sha256 in _own_extras(plan).items()):
        _write_with_extras(folder, job, plan)
    return plan | {"extras": _own_extras(plan)}


def _own_extras(plan: Plan) -> dict[str, str]:
    """meta.json stands in for a lost plan, and also lists the view."""
    return {name: sha256 for name, sha256 in plan["extras"].items() if name not in (INDEX, LABELS)}


def new_shards(plan: Plan, missing: dict[str, np.ndarray]) -> list[NewShard]:
    taken, size, shards = {record["name"] for record in plan["reused"]}, plan["shard_size"], []
    for split, rows in missing.items():
        prefix = "shard" if split == "train" else split
        names = (name for n in itertools.count() if (name := f"{prefix}_{n:05d}.safetensors") not in taken)
        shards += [NewShard(next(names), split, rows[start : start + size]) for start in range(0, len(rows), size)]
    return shards


def require_disk(folder: Path, needed: int) -> None:
    if needed > (free := storage.free_bytes(folder)):
        raise UserError(
            f"{folder} needs {console.size(needed)} more, and its disk has {console.size(free)} free; "
            "free some, move cache_dir, or set teacher.storage=int8 or data.limit"
        )


def _new_plan(folder: Path, job: CacheJob, needed: Needed, earlier: Plan) -> Plan:
    others = [OtherCache(folder, earlier), *job.others]
    found = list(useful_shards(others, needed))
    own_names = {shard.path.name for shard in found if shard.path.parent == folder}
    names = (name for n in itertools.count() if (name := f"reused_{n:05d}.safetensors") not in own_names)
    missing = needed.missing(shard.path for shard in found)
    require_disk(folder, job.bytes_needed(missing) + sum(_copied_bytes(shard, needed) for shard in found))
    reused = [
        shard.record if shard.path.parent == folder else _planned(shard, needed) | {"name": next(names)}
        for shard in found
    ]

    known = next((other.meta for other in others if "teacher" in other.meta), None)
    if known and not any(map(len, missing.values())):
        of_teacher = {key: known[key] for key in ("teacher", "self_check", "batching")}
    else:
        teacher = job.load_teacher()
        if job.sampling:
            teacher.head()  # refuses a head that does not give the teacher's logits
        described = teacher.describe()
        batching, difference = choose_batching(teacher, job.corpus, missing)
        of_teacher = {"teacher": described, "self_check": difference, "batching": asdict(batching)}
    by_tokens = max(SHARD_TOKENS * len(job.corpus.splits["train"]) // job.corpus.train_tokens, 1)
    size = job.shard_size or min(SHARD_EXAMPLES, by_tokens)
    return {"version": VERSION, **job.header, **of_teacher, "shard_size": size, "reused": reused}


def _copied_bytes(found: Reusable, needed: Needed) -> int:
    shard = Shard(found.path)
    return 0 if found.is_whole else found.path.stat().st_size * len(needed.find(shard)[0]) // len(shard)


def _needed_part(path: Path, needed: Needed) -> bytes:
    shard = Shard(path)
    return shard.with_only(needed.find(shard)[0])


def _planned(found: Reusable, needed: Needed) -> Record:
    """A shard is linked whole, or else the needed rows are copied, so that a folder holds only its own examples."""
    record = {key: value for key, value in found.record.items() if key != "copied_from"}
    if found.is_whole:
        return record
    return record | {
        "examples": len(needed.find(Shard(found.path))[0]),
        "sha256": hashlib.sha256(_needed_part(found.path, needed)).hexdigest(),
        "copied_from": record["sha256"],
    }


def _bring_reused(folder: Path, reused: list[Record], others: list[OtherCache], needed: Needed) -> bool:
    """Links or copies each reused shard that the folder lacks. Returns whether all are there."""
    lacking = [record for record in reused if not storage.is_intact(folder / record["name"], record["sha256"])]
    places: dict[str, list[Path]] = defaultdict(list)
    for other in others if lacking else ():
        for record in shard_records.listed_shards(other.folder, other.meta):
            places[record["sha256"]].append(other.folder / record["name"])
    for record in lacking:
        sha256 = record.get("copied_from") or record["sha256"]
        original = next((path for path in places[sha256] if storage.is_intact(path, sha256)), None)
        if not original:
            return False
        with shard_records.writing_shard(folder, record) as draft:
            if "copied_from" in record:
                draft.write_bytes(_needed_part(original, needed))
            else:
                disks.share(original, draft)
    return True


def _write_with_extras(folder: Path, job: CacheJob, plan: Plan) -> None:
    """Writes the plan, and then the tokenizer and the head that it lists."""
    with storage.drafting(folder / "extras", folder=True) as draft:
        if job.tokenizer:
            job.tokenizer.save_pretrained(draft / "tokenizer")
        if job.with_head:
            plan["head"] = _store_head(draft / HEAD, job, [OtherCache(folder, plan), *job.others])
        files = sorted(file for file in draft.rglob("*") if file.is_file())
        plan["extras"] = {file.relative_to(draft).as_posix(): storage.read_digest(file) for file in files}
        written = read_plan(folder) or {}
        if any(written.get(key) != value for key, value in plan.items()):
            shard_records.set_aside(folder, PLAN)
            write_checked(folder / PLAN, plan)
        for name, sha256 in plan["extras"].items():
            file = draft / name
            if original := _sound_copy(name, job.others, sha256):
                file = storage.temporary(file)
                disks.share(original.folder / name, file)
            shard_records.put(file, folder, name, sha256)


def _sound_copy(name: str, others: list[OtherCache], sha256: str | None = None) -> OtherCache | None:
    """Another cache whose file of this name is sound, and has `sha256` if that is given."""
    for other in others:
        listed = other.meta.get("extras", {}).get(name)
        if listed and sha256 in (None, listed) and storage.is_intact(other.folder / name, listed):
            return other
    return None


def _store_head(path: Path, job: CacheJob, others: list[OtherCache]) -> dict[str, float | None]:
    """Returns the head's settings."""
    if other := _sound_copy(HEAD, [other for other in others if "head" in other.meta]):
        disks.share(other.folder / HEAD, path)
        return other.meta["head"]
    head = job.load_teacher().head()
    tensors = {"weight": head.weight} if head.bias is None else {"weight": head.weight, "bias": head.bias}
    save_file(tensors, path)
    return {"scale": head.scale, "softcap": head.softcap}
