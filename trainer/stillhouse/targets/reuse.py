"""Finding the targets that other caches already have, so that the teacher runs once for each example."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.corpus.examples import SPLITS, Corpus, iterate
from stillhouse.corpus.keys import KEY, key_of, text_key
from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.migrations.first_caches import mixed_lengths
from stillhouse.targets.meta import read_metas
from stillhouse.targets.shard import UNREADABLE, Shard
from stillhouse.targets.shard_records import Record, listed_shards

# With an example's key, these determine its targets. The rest of a cache's identity only chooses and orders examples.
DETERMINING = (
    "task",
    "weights",
    "additions",
    "teacher.layers",
    "teacher.precision",
    "teacher.storage",
    "teacher.quantize",
    "outputs",
    "distill.temperature",  # only a sampled cache has one
)


@dataclass(frozen=True)
class OtherCache:
    """A cache, finished or not, whose targets are those that a job would compute."""

    folder: Path
    meta: dict[str, Any]


def same_targets(folders: Iterable[Path], identity: dict[str, Any]) -> list[OtherCache]:
    """If `identity` leaves the precision open, the first one's holds."""
    others = []
    for folder, meta in read_metas(folders).items():
        theirs = meta["identity"]
        wanted = {"teacher.precision": theirs["teacher.precision"]} | identity
        same_teacher = all(theirs.get(key) == wanted.get(key) for key in DETERMINING)
        exact_enough = identity.get("teacher.batch_size") in (None, theirs.get("teacher.batch_size"))
        if same_teacher and exact_enough and not mixed_lengths(meta):
            others.append(OtherCache(folder, meta))
            identity = wanted
    return others


class Needed:
    """The distinct examples of a corpus, by their keys."""

    def __init__(self, corpus: Corpus) -> None:
        self.parts = {split: corpus.splits[split] for split in SPLITS if split in corpus.splits}

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        keys = np.fromiter(map(key_of, iterate(*self.parts.values())), KEY)
        return np.unique(keys, return_index=True, return_inverse=True)

    @property
    def keys(self) -> np.ndarray:
        """In sorted order."""
        return self._distinct[0]

    def keys_of(self, split: str, rows: np.ndarray) -> np.ndarray:
        earlier = SPLITS[: SPLITS.index(split)]
        start = sum(len(self.parts.get(name, ())) for name in earlier)
        return self.keys[self._distinct[2][start + rows]]

    def find(self, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
        """The shard's rows that are needed, and the index of each in `keys`."""
        theirs = shard.keys()
        indices = np.searchsorted(self.keys, theirs).clip(max=len(self.keys) - 1)
        (rows,) = np.nonzero(self.keys[indices] == theirs)
        return rows, indices[rows]

    def has_all_of(self, shard: Shard) -> bool:
        """Whether every row is of one of our texts. A text that has moved to another split may need other targets."""
        others = np.setdiff1d(np.arange(len(shard)), self.find(shard)[0]).tolist()
        return all(text_key(shard.example(row, with_targets=False)[0]) in self._texts for row in others)

    @cached_property
    def _texts(self) -> set[bytes]:
        return {text_key(example.ids) for example in iterate(*self.parts.values())}

    def places(self, paths: Iterable[Path]) -> tuple[np.ndarray, np.ndarray]:
        """For each example, the number of a shard that has it, or -1, and its row there."""
        shards, rows = np.full(len(self.keys), -1), np.zeros(len(self.keys), int)
        for number, path in enumerate(paths):
            found_rows, indices = self.find(Shard(path))
            is_new = shards[indices] < 0
            shards[indices[is_new]], rows[indices[is_new]] = number, found_rows[is_new]
        return shards[self._distinct[2]], rows[self._distinct[2]]

    def missing(self, paths: Iterable[Path]) -> dict[str, np.ndarray]:
        """Each split's rows that none of these shards has. Of equal examples, only the first is listed."""
        shards, _ = self.places(paths)
        is_first = np.zeros(len(shards), bool)
        is_first[self._distinct[1]] = True
        ends = np.cumsum([len(part) for part in self.parts.values()])
        by_split = np.split(is_first & (shards < 0), ends[:-1])
        return {split: np.flatnonzero(rows) for split, rows in zip(self.parts, by_split, strict=True)}


@dataclass(frozen=True)
class Reusable:
    path: Path
    record: Record
    is_whole: bool  # whether all of its rows may come along


def useful_shards(others: list[OtherCache], needed: Needed) -> Iterator[Reusable]:
    """The sound shards that each add an example. Those that can be linked come first, as they take no disk."""
    found = []
    listed = {other.folder / r["name"]: r for other in others for r in listed_shards(other.folder, other.meta)}
    for path, record in listed.items():
        # The keys are read before the checksum, which spares hashing shards of no use. So they may be garbage.
        with suppress(OSError, UserError, *UNREADABLE):
            shard = Shard(path)
            if len(indices := needed.find(shard)[1]):
                found.append((Reusable(path, record, needed.has_all_of(shard)), indices))
    covered = np.zeros(len(needed.keys), bool)
    for shard_found, indices in sorted(found, key=lambda pair: not pair[0].is_whole):
        path = shard_found.path
        if not covered[indices].all() and storage.is_intact(path, shard_found.record["sha256"]):
            covered[indices] = True
            yield shard_found
