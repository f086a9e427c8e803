"""The `.pt` cache layout, which other tools write: reading it, and converting our caches to it."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillhouse.corpus.examples import SPLITS, Example, Examples, read_all
from stillhouse.corpus.prompts import batched
from stillhouse.errors import UserError, first_line
from stillhouse.files import storage
from stillhouse.models.kernels.packing import first_tokens
from stillhouse.targets import statistics
from stillhouse.targets.schema import PtMeta

INDEX = np.dtype([("size", "<u4"), ("weight", "<f8")])
SHARD_SIZE = 512
OPEN_SHARDS = 512  # each keeps its texts and a memory map
META_KEYS = (
    "teacher_mode",
    "len",
    "batch",
    "n_train",
    "n_val",
    "n_probe",
    "n_special",
    "tokens",
    "norms",
    "norm_mean",
    "norm_floor",
)


class PtShard:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            self.items, self.texts, self.kinds = content["items"], content["texts"], content["kinds"]
            sound = len(self.items) == len(self.texts) == len(self.kinds) and all(
                item["y"].ndim == 2 and len(item["ids"]) == len(item["y"]) > 0 for item in self.items
            )
        except Exception as error:  # torch reports a damaged or unsafe file in half a dozen ways
            raise UserError(f"{path} is not a readable cache shard: {first_line(error)}") from None
        if not sound:
            raise UserError(f"{path}: each item needs ids [L], y [L, D], a text and a kind, with L at least 1")

    def __getitem__(self, position: int) -> Example:
        item, source = self.items[position], f"{self.path}:{position + 1}"
        return Example(item["ids"].long(), source, text=self.texts[position], kind=self.kinds[position], y=item["y"])

    def summary(self) -> dict[str, Tensor]:
        targets = [item["y"] for item in self.items]
        return statistics.summarise(torch.cat(targets), first_tokens(list(map(len, targets))))


def holds_one(folder: Path) -> bool:
    with suppress(OSError, UserError):
        meta = storage.read_json(folder / "meta.json", dict[str, Any])
        return "shards" in meta and "identity" not in meta
    return False


def reader(folder: Path, files: list[dict[str, Any]]) -> Callable[[int, bool], Example]:
    """Reads an example by its number. The shards hold them in order."""
    starts = [0, *accumulate(file["examples"] for file in files)]
    shard = lru_cache(OPEN_SHARDS)(lambda number: PtShard(folder / files[number]["name"]))

    def read(index: int, _with_targets: bool) -> Example:
        number = bisect_right(starts, index) - 1
        return shard(number)[index - starts[number]]

    return read


def describe(folder: Path) -> tuple[dict[str, Any], np.ndarray]:
    """Returns a `.pt` cache's meta.json, completed with the keys that our format has, and its index."""
    meta = storage.read_json(folder / "meta.json", PtMeta)
    names = [("train", name) for name in meta["shards"]]
    for split in ("val", "special", "probe"):
        if meta.get(f"n_{split}") or (folder / f"{split}.pt").exists():
            names.append((split, f"{split}.pt"))
    files, sizes, widths, largest_id = [], [], set(), 0
    for split, name in names:
        if not (folder / name).is_file():
            raise UserError(f"{folder / name} is missing, so the cache is not whole")
        items = PtShard(folder / name).items
        if items:
            files.append(
                {"name": name, "split": split, "examples": len(items), "sha256": storage.digest(folder / name)}
            )
            sizes += [len(item["ids"]) for item in items]
            widths |= {item["y"].shape[1] for item in items}
            largest_id = max(largest_id, *(int(item["ids"].max()) for item in items))
    train = [file for file in files if file["split"] == "train"]
    if not train or len(widths) > 1:
        raise UserError(f"{folder} has no training examples, or targets of different widths")
    count = sum(file["examples"] for file in train)
    prompts = {"template": None, "max_len": max(int(meta.get("len") or 0), *sizes), "padding": "none"}
    summaries = (PtShard(folder / file["name"]).summary() for file in train)
    completed = {key: meta[key] for key in ("shards", *META_KEYS) if key in meta}
    completed |= statistics.combine(summaries, sum(sizes))
    completed |= {
        "fingerprint": storage.fingerprint(files),
        "identity": {"task": "distill_hidden"},
        "files": files,
        "tokens": sum(sizes),
        **{f"n_{split}": sum(file["examples"] for file in files if file["split"] == split) for split in SPLITS},
        "sources": [[count, sum(sizes[:count])]],
        "longest": max(sizes),
        "largest_id": largest_id,
        "width": widths.pop(),
        "prompts": prompts | meta.get("prompts", {}),
        "teacher": meta.get("teacher_model", {"config": None, "layers": [-1], "depth": 1, "causal": True}),
    }
    return completed, np.array([(size, size) for size in sizes], INDEX)


def write_pt(folder: Path, splits: dict[str, Examples], meta: dict[str, Any]) -> None:
    """Writes a cache's examples into an empty folder."""
    train = splits["train"]
    names: list[str] = []
    for rows in batched(range(len(train)), SHARD_SIZE):
        names.append(f"shard_{len(names):05d}.pt")
        _save(folder / names[-1], (train[i] for i in rows))
    for split in ("val", "special", "probe"):
        _save(folder / f"{split}.pt", read_all(splits[split]))
    extras = {"shards": names, "prompts": meta["prompts"], "teacher_model": meta["teacher"]}
    storage.write_json(folder / "meta.json", {key: meta.get(key) for key in META_KEYS} | extras)


def _save(path: Path, examples: Iterable[Example]) -> None:
    content: dict[str, list[object]] = {"items": [], "texts": [], "kinds": []}
    for example in examples:
        assert example.y is not None
        content["items"].append({"ids": example.ids.int(), "y": example.y.to(torch.bfloat16, copy=True)})
        content["texts"].append(example.text)
        content["kinds"].append(example.kind)
    torch.save(content, path)
