"""Writing a cache. Any number of ranks and jobs share the work through one lock per shard."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from stillhouse import console
from stillhouse.corpus.examples import SPLITS, Example, Examples, Picked, Subset
from stillhouse.errors import UserError
from stillhouse.files import disks, storage
from stillhouse.models.modeling_stillhouse import Outputs
from stillhouse.targets import comfyui, padding, planning, sampling, shard_records, statistics
from stillhouse.targets.batching import Batching
from stillhouse.targets.job import CacheJob
from stillhouse.targets.meta import META, PLAN, is_finished, write_checked
from stillhouse.targets.planning import NewShard, Plan
from stillhouse.targets.reuse import Needed
from stillhouse.targets.shard import Shard, Targets, write_shard
from stillhouse.targets.shard_records import Record
from stillhouse.targets.turns import in_turns
from stillhouse.targets.view import INDEX, LABELS, View, write_view


def write_cache(folder: Path, job: CacheJob, needed: Needed | None = None) -> None:
    """Computes the targets that no sound shard has, and returns when the cache is whole."""
    job = replace(job, load_teacher=cache(job.load_teacher))
    needed = needed or Needed(job.corpus)
    with disks.lock(folder / PLAN):
        plan = planning.open_plan(folder, job, needed)
    missing = needed.missing(folder / record["name"] for record in plan["reused"])
    shards = planning.new_shards(plan, missing)

    done = {shard.name: record for shard in shards if (record := _sound_record(folder, shard, needed))}
    to_do = [shard for shard in shards if shard.name not in done]
    for shard in to_do:
        if (folder / shard_records.record_name(shard.name)).exists() and not _sound_record(folder, shard, needed):
            console.warn(f"{folder / shard.name} is missing or damaged; computing it again")
    share_to_do = len(to_do) / max(len(shards), 1)
    planning.require_disk(folder, int(job.bytes_needed(missing) * share_to_do))
    new, what = sum(map(len, missing.values())), "samples" if job.sampling else "hidden states"
    console.say(
        f"Caching the {job.label}'s {what}: {len(needed.keys) - new:,} examples reused, {new:,} new; "
        f"{len(to_do)} of {len(shards) + len(plan['reused'])} shards to compute"
    )

    by_name, rank = {shard.name: shard for shard in to_do}, int(os.environ.get("RANK", 0))

    def make(name: str) -> Callable[[], Record]:
        record = _sound_record(folder, by_name[name], needed)
        return (lambda: record) if record else _compute(folder, by_name[name], job, plan, rank)

    before = len(done)
    with console.progress(f"{job.label} shards", before + len(by_name), before) as show:
        done |= in_turns(folder, list(by_name), make, lambda made: show(before + made))
    with disks.lock(folder / META):
        if not is_finished(folder):
            _finish(folder, job, plan, needed, [done[shard.name] for shard in shards])


def _sound_record(folder: Path, shard: NewShard, needed: Needed) -> Record | None:
    """None unless the shard is sound, and has the planned examples. One from an earlier plan may have others."""
    record = shard_records.sound_record(folder, shard.name)
    if record and np.array_equal(Shard(folder / shard.name).keys(), needed.keys_of(shard.split, shard.rows)):
        return record
    return None


def _compute(folder: Path, shard: NewShard, job: CacheJob, plan: Plan, rank: int) -> Callable[[], Record]:
    """Returns what writes the shard."""
    examples, teacher = [job.corpus.splits[shard.split][row] for row in shard.rows.tolist()], job.load_teacher()
    teacher.events.clear()
    targets = teacher.targets(examples, Batching(**plan["batching"]))
    codec = job.storage
    if job.sampling:
        targets, codec = job.sampling(teacher, examples, targets), sampling.codec_for(examples[0].draws)
    record = {"name": shard.name, "examples": len(examples), "events": dict(teacher.events), "rank": rank}
    return partial(_write, folder, record, examples, targets, codec)


def _write(folder: Path, record: Record, examples: list[Example], targets: list[Targets], codec: str) -> Record:
    with shard_records.writing_shard(folder, record) as draft:
        record["error"] = write_shard(draft, examples, targets, codec)
    return record


def _finish(folder: Path, job: CacheJob, plan: Plan, needed: Needed, computed: list[Record]) -> None:
    """Writes the view and then meta.json, which marks the cache as finished."""
    corpus, files = job.corpus, [*plan["reused"], *computed]
    shards, rows = needed.places(folder / file["name"] for file in files)
    if (shards < 0).any():
        raise UserError(f"another job has changed the shards in {folder}; run the command again")
    shard_records.set_aside(folder, META)
    with storage.drafting(folder / "view", folder=True) as draft:
        write_view(draft, corpus, shards, rows)
        view_files = {name: storage.read_digest(draft / name) for name in (INDEX, LABELS)}
        for name, sha256 in view_files.items():
            shard_records.put(draft / name, folder, name, sha256)

    view = View(folder, cache(lambda number: Shard(folder / files[number]["name"])))
    train = Subset(view.index, range(len(corpus.splits["train"])), view.example)
    error, error_rows = np.sum([[0, 0], *(file["error"] for file in files if "error" in file)], 0)
    for event, count in _events(computed).items():
        console.warn(f"{count} {event}; that changes only their rounding")
    outputs = Outputs(**plan["pipeline"]["reading"]) if "pipeline" in plan else None
    meta = plan | {
        "teacher_mode": plan["identity"]["teacher.precision"],
        "len": plan["identity"].get("data.max_len"),
        "batch": plan["batching"]["size"] or max(plan["batching"]["tokens"] // corpus.longest, 1),
        **{f"n_{split}": len(corpus.splits.get(split, ())) for split in SPLITS},
        "shards": [files[number]["name"] for number in np.unique(shards[: len(train)])],
        "tokens": int(view.index["size"].sum()),
        "width": plan["teacher"]["width"],
        "events": _events(files),
        "sources": corpus.sources,
        "longest": corpus.longest,
        "largest_id": corpus.largest_id,
        "files": [{key: file[key] for key in ("name", "examples", "sha256")} for file in files],
        "extras": plan["extras"] | view_files,
    }
    if not job.sampling:  # these are about hidden states
        meta["storage_error"] = float(error / max(error_rows, 1))
        is_only_pooled = outputs is not None and not outputs.layers  # then no padding is among the targets
        has_varied_padding = "varied" in plan.get("prompts", {}) and not is_only_pooled
        typical: Examples = train
        if comfyui.COMFYUI in plan.get("prompts", {}):
            typical = Picked(train, comfyui.rows_of_the_pipeline(corpus.splits["train"]))
        typical = padding.at_full_length(typical) if has_varied_padding else typical
        meta |= statistics.of_examples(typical, corpus.train_tokens * len(typical) // len(train), outputs)
    write_checked(folder / META, meta)


def _events(files: list[Record]) -> Counter[str]:
    return sum((Counter(file.get("events", {})) for file in files), Counter[str]())
