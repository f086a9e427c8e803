"""Writing a teacher cache. Any number of ranks and jobs share the work through one lock per shard."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import Timeout
from safetensors.torch import save_file

from stillhouse import console, ownership, storage
from stillhouse.corpus.examples import SPLITS, Corpus
from stillhouse.errors import UserError
from stillhouse.targets import statistics
from stillhouse.targets.cache import VERSION
from stillhouse.targets.meta import META, PLAN, is_finished, is_sound, read_checked, read_meta, write_checked
from stillhouse.targets.pt import INDEX
from stillhouse.targets.shard import Shard, write_shard
from stillhouse.targets.teacher import Batching, Teacher

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

SHARD_EXAMPLES, SHARD_TOKENS = 512, 2**15
PARTS = (
    PLAN,
    META,
    "index.npy",
    "head.safetensors",
    "tokenizer",
    "receipts",
    "*_[0-9][0-9][0-9][0-9][0-9].safetensors",
)


@dataclass
class CacheJob:
    """What to cache."""

    corpus: Corpus
    header: dict[str, Any]  # fingerprint, identity and whatever else goes into meta.json unchanged
    load_teacher: Callable[[], Teacher]
    width: int
    storage: str
    shard_size: int | None = None
    tokenizer: PreTrainedTokenizerFast | None = None
    label: str = "teacher"

    def bytes_needed(self) -> int:
        return int(self.corpus.all_tokens * bytes_per_token(self.corpus, self.width, self.storage))


def bytes_per_token(corpus: Corpus | None, width: int, kind: str) -> float:
    """Estimates the disk space per token. A sample tells what share of tokens gets a target; with no corpus, all do."""
    stored = 1.0
    if corpus:
        train = corpus.splits["train"]
        sample = [train[i] for i in range(0, len(train), len(train) // 64 + 1)]
        with_target = sum(len(e.ids if e.weights is None else e.trained) for e in sample)
        stored = with_target / sum(len(e.ids) for e in sample)
    value_bytes = 1 if kind == "int8" else 2
    return stored * width * value_bytes + 24


def write_cache(folder: Path, job: CacheJob) -> None:
    """Computes the shards that are missing or damaged, and returns when the cache is whole."""
    teacher = cache(job.load_teacher)
    _check_disk(folder, job)
    with storage.lock(folder / PLAN):
        plan = _plan(folder, job, teacher)
    shards = _list_shards(job.corpus, plan["shard_size"])

    def write(name: str, split: str, rows: range) -> None:
        part, model = job.corpus.splits[split], teacher()
        examples = [replace(part[i], kind="val") if split == "val" else part[i] for i in rows]
        model.events.clear()
        targets = model.targets(examples, Batching(**plan["batching"]))
        with _rewriting(folder, name) as draft:
            error = write_shard(draft, examples, targets, [part.size(i) for i in rows], job.storage)
            receipt = {"name": name, "split": split, "examples": len(rows), "sha256": storage.read_digest(draft)}
            # The receipt is written first, so that even after a kill every shard has one to prove that it is ours.
            with _rewriting(folder, str(_receipt_path(folder, name).relative_to(folder))) as file:
                file.write_text(storage.json_text(receipt | {"error": error, "events": model.events, "rank": rank}))

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    missing = [shard for shard in shards if not _receipt(folder, shard[0])]
    for name, _, _ in missing:
        if _receipt_path(folder, name).exists() and not _receipt(folder, name):
            console.warn(f"{folder / name} is missing or damaged; computing it again")
    console.say(f"Caching the {job.label}'s hidden states: {len(missing)} of {len(shards)} shards to compute")
    # A rank takes its own shards, then helps with any that are free, then waits for those that others hold.
    mine = missing[rank::ranks]
    with console.progress(f"{job.label} shards", len(shards), len(shards) - len(missing)) as update:
        for candidates, timeout in ((mine, 0), (missing[::-1], 0), (missing, -1)):
            for name, split, rows in candidates:
                with suppress(Timeout), storage.lock(folder / name).acquire(timeout):
                    if not _receipt(folder, name):
                        write(name, split, rows)
                        done = len(list(folder.glob("receipts/*.json")))
                        update(min(done, len(shards)))
    with storage.lock(folder / META):
        _finish(folder, job.corpus, plan, [_receipt(folder, name) or {} for name, _, _ in shards])


def _list_shards(corpus: Corpus, size: int) -> list[tuple[str, str, range]]:
    """Each shard's file name, its split, and its rows in that split."""
    shards = []
    for split in SPLITS:
        part = corpus.splits.get(split)
        if not part:
            continue
        prefix = "shard" if split == "train" else split
        for start in range(0, len(part), size):
            name = f"{prefix}_{start // size:05d}.safetensors"
            shards.append((name, split, range(start, min(start + size, len(part)))))
    return shards


def _check_disk(folder: Path, job: CacheJob) -> None:
    needed = job.bytes_needed() - sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    free = storage.free_bytes(folder)
    if needed > free:
        raise UserError(
            f"{folder} needs {console.size(needed)} more, and its disk has {console.size(free)} free; "
            "free some, move cache_dir, or set teacher.storage=int8 or data.limit"
        )


def _set_aside(folder: Path, *names: str | Path) -> None:
    """Moves files that must be rewritten into `damaged/`. They may not be ours, so they are never deleted."""
    for name in names:
        if os.path.lexists(folder / name):
            storage.set_aside(folder / name, folder / "damaged" / name)


@contextmanager
def _rewriting(folder: Path, name: str) -> Iterator[Path]:
    """Yields a draft that becomes the file `name`. A killed job may have left the same bytes there, and they stay."""
    with storage.drafting(folder / name) as draft:
        yield draft
        already_there = (folder / name).is_file() and is_sound(folder, name, storage.read_digest(draft))
        if not already_there:
            _set_aside(folder, name)
            storage.commit(draft, folder / name)


def _receipt_path(folder: Path, name: str) -> Path:
    return folder / "receipts" / f"{name.partition('.')[0]}.json"


def _receipt(folder: Path, name: str) -> dict[str, Any] | None:
    """The record made when a shard was written, or None unless the shard still matches its digest."""
    with suppress(OSError, ValueError, KeyError):
        receipt = json.loads(_receipt_path(folder, name).read_bytes())
        return receipt if is_sound(folder, name, receipt["sha256"]) else None
    return None


def _plan(folder: Path, job: CacheJob, teacher: Callable[[], Teacher]) -> dict[str, Any]:
    """Reads or creates the plan. The first writer sets the shards and batching, and stores the tokenizer and head."""
    plan = read_checked(folder / PLAN) or read_meta(folder)
    if not plan or "identity" not in plan:
        # The plan is the first file that we write, so without it nothing here is known to be ours.
        taken = [path for pattern in PARTS for path in sorted(folder.glob(pattern))]
        if taken and not folder.name.endswith(job.header["fingerprint"]):  # a folder that we named is ours
            raise ownership.refuse(taken[0], "move it, or name an empty folder in teacher.cache")
        plan = _new_plan(job, teacher())
    elif plan["fingerprint"] != job.header["fingerprint"]:
        raise UserError(f"another job has just begun a different cache in {folder}; give each its own teacher.cache")
    elif all(is_sound(folder, name, sha256) for name, sha256 in plan["extras"].items() if name != "index.npy"):
        return plan

    with storage.drafting(folder / "extras", folder=True) as draft:
        if job.tokenizer:
            job.tokenizer.save_pretrained(draft / "tokenizer")
        if teacher().logits:
            head = teacher().head()
            plan["head"] = {"scale": head.scale, "softcap": head.softcap}
            tensors = {"weight": head.weight}
            if head.bias is not None:
                tensors["bias"] = head.bias
            save_file(tensors, draft / "head.safetensors")
        files = sorted(file for file in draft.rglob("*") if file.is_file())
        plan["extras"] = {str(file.relative_to(draft)): storage.read_digest(file) for file in files}
        if read_checked(folder / PLAN) != plan:
            _set_aside(folder, PLAN)
            write_checked(folder / PLAN, plan)
        for name, sha256 in plan["extras"].items():
            if not is_sound(folder, name, sha256):
                _set_aside(folder, name)
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                storage.commit(draft / name, folder / name)
    return plan


def _new_plan(job: CacheJob, teacher: Teacher) -> dict[str, Any]:
    train = job.corpus.splits["train"]
    batching, difference = teacher.self_check([train[i] for i in range(min(len(train), 64))])
    by_tokens = max(SHARD_TOKENS * len(train) // job.corpus.train_tokens, 1)
    plan = {"version": VERSION, **job.header, "teacher": teacher.describe(), "self_check": difference}
    return plan | {"batching": asdict(batching), "shard_size": job.shard_size or min(SHARD_EXAMPLES, by_tokens)}


def _finish(folder: Path, corpus: Corpus, plan: dict[str, Any], receipts: list[dict[str, Any]]) -> None:
    """Writes index.npy and then meta.json, which marks the cache as finished."""
    if is_finished(folder):
        return
    columns = np.concatenate([Shard(folder / receipt["name"]).read("index").numpy() for receipt in receipts], 1)
    index = np.empty(columns.shape[1], INDEX)
    index["size"], index["weight"] = columns
    _set_aside(folder, META)
    with _rewriting(folder, "index.npy") as draft, draft.open("wb") as file:
        np.save(file, index)

    train = [receipt["name"] for receipt in receipts if receipt["split"] == "train"]
    error, rows = np.sum([receipt["error"] for receipt in receipts], 0)
    events = sum((Counter(receipt["events"]) for receipt in receipts), Counter[str]())
    for event, count in events.items():
        console.warn(f"{count} {event}; their rounding may differ from the others'")
    meta = plan | {
        "teacher_mode": plan["identity"]["teacher.precision"],
        "len": plan["identity"].get("data.max_len"),
        "batch": plan["batching"]["size"] or max(plan["batching"]["tokens"] // corpus.longest, 1),
        **{f"n_{split}": len(corpus.splits.get(split, ())) for split in SPLITS},
        "shards": train,
        "tokens": int(columns[0].sum()),
        "width": plan["teacher"]["width"],
        "storage_error": float(error / rows),
        "events": events,
        "sources": corpus.sources,
        "longest": corpus.longest,
        "largest_id": corpus.largest_id,
        "files": [{key: receipt[key] for key in ("name", "split", "examples", "sha256")} for receipt in receipts],
        "extras": plan["extras"] | {"index.npy": storage.read_digest(folder / "index.npy")},
        **statistics.combine((Shard(folder / name).summary() for name in train), corpus.train_tokens),
    }
    write_checked(folder / META, meta)
