"""A teacher's cache of format 1. Each shard has one split and its own labels, and meta.json has no checksum."""

import json
import math
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from stillhouse.corpus.examples import Example
from stillhouse.models.loading import length_boundary
from stillhouse.targets import statistics


class Shard(Protocol):
    """What is needed here of targets/shard.py, which itself calls this module."""

    tensors: dict[str, Any]

    def read(self, name: str, rows: slice = ...) -> Tensor: ...

    def example(self, row: int, with_targets: bool = ...) -> tuple[Tensor, dict[str, Tensor]]: ...


class Labels:
    """A shard's examples with their labels, which are one JSON list."""

    def __init__(self, shard: Shard) -> None:
        labels = json.loads(shard.read("labels").numpy().tobytes())
        self._shard = shard
        self._starts = np.cumsum(
            [1, *(len(json.dumps(label)) + 2 for label in labels)]
        )  # a comma and a space part them

    def example(self, row: int, with_targets: bool) -> Example:
        shard, (start, following) = self._shard, self._starts[row : row + 2].tolist()
        text, kind, masked, source = json.loads(shard.read("labels", slice(start, following - 2)).numpy().tobytes())
        tokens = slice(*shard.read("bounds", slice(row, row + 2))[:, 0].tolist())
        weights = shard.read("weights", tokens) if "weights" in shard.tensors else None
        ids, targets = shard.example(row, with_targets)
        return Example(ids, source, weights, text, kind, masked, targets.get("y"))


def reader(meta: dict[str, Any], shard: Callable[[int], Shard]) -> Callable[[int, bool], Example] | None:
    """Reads an example by its number. It is None for a cache of today's format, which has a view for that."""
    if meta["version"] != 1:
        return None
    starts = [0, *accumulate(file["examples"] for file in meta["files"])]
    labels = cache(lambda number: Labels(shard(number)))

    def read(index: int, with_targets: bool) -> Example:
        number = bisect_right(starts, index) - 1
        return labels(number).example(index - starts[number], with_targets)

    return read


def repeats_its_plan(meta: dict[str, Any], plan: dict[str, Any]) -> bool:
    """Without a checksum, meta.json must at least say what plan.json says."""
    return "checksum" in meta or all(meta.get(key) == value for key, value in plan.items() if key != "extras")


def has_its_shards_statistics(meta: dict[str, Any], shard: Callable[[str], Shard]) -> bool:
    """Training reads them from meta.json, so without a checksum they are worked out again."""
    if "checksum" in meta:
        return True
    train = [shard(file["name"]) for file in meta["files"] if file.get("split") == "train"]
    tokens = sum(tokens for _, tokens in meta["sources"])
    if not train or tokens != sum(float(found.read("index")[0].sum()) for found in train):
        return False
    combined = statistics.combine(({name: found.read(name) for name in ("norms", "sums")} for found in train), tokens)
    recomputed = [*combined["mean"], *combined["std"], combined["norm_floor"]]
    with suppress(KeyError, TypeError, OverflowError):
        stored = [*meta["mean"], *meta["std"], meta["norm_floor"]]
        return len(recomputed) == len(stored) and all(map(math.isclose, recomputed, stored))
    return False


def mixed_lengths(meta: dict[str, Any]) -> bool:
    """Whether it may have batched examples from both sides of the teacher's length boundary."""
    if meta.get("version") != 1 or meta["batching"]["size"] == 1:
        return False
    boundary = length_boundary(meta["teacher"]["config"] or {})
    return isinstance(boundary, int) and meta.get("longest", boundary + 1) > boundary
