"""Finding the targets that other caches already have, so that the teacher runs once for each example."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.corpus.examples import SPLITS, Corpus, iterate
from stillhouse.errors import UserError
from stillhouse.targets.meta import is_sound, read_meta
from stillhouse.targets.receipts import Receipt, listed_shards
from stillhouse.targets.shard import KEY, Shard, key_of
from stillhouse.targets.teacher import length_boundary

# With an example's key, these determine its targets. The rest of a cache's identity only chooses and orders examples.
DETERMINING = (
    "task",
    "weights",
    "teacher.layers",
    "teacher.precision",
    "teacher.storage",
    "teacher.quantize",
    "outputs",
    "distill.temperature",  # only a sampled cache has one
)


@dataclass(frozen=True)
class Donor:
    """A cache, finished or not, whose targets are those that a job would compute."""

    folder: Path
    meta: dict[str, Any]


def find_donors(folders: Iterable[Path], identity: dict[str, Any]) -> list[Donor]:
    """If `identity` leaves the precision open, the first donor's holds."""
    donors = []
    for folder in dict.fromkeys(folders):
        meta = read_meta(folder) or {}
        theirs = meta.get("identity", {})
        wanted = {"teacher.precision": theirs.get("teacher.precision")} | identity
        same_teacher = all(theirs.get(key) == wanted.get(key) for key in DETERMINING)
        exact_enough = identity.get("teacher.batch_size") in (None, theirs.get("teacher.batch_size"))
        if same_teacher and exact_enough and not mixed_lengths(meta):
            donors.append(Donor(folder, meta))
            identity = wanted
    return donors


def mixed_lengths(meta: dict[str, Any]) -> bool:
    """Whether a cache of version 1 may have batched examples from both sides of the teacher's length boundary."""
    if meta.get("version") != 1 or meta["batching"]["size"] == 1:
        return False
    boundary = length_boundary(meta["teacher"]["config"])
    return boundary is not None and meta.get("longest", boundary + 1) > boundary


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


def useful_shards(donors: list[Donor], needed: Needed) -> Iterator[tuple[Path, Receipt]]:
    """The sound shards that each add an example, with their folders."""
    covered, seen = np.zeros(len(needed.keys), bool), set()
    for donor in donors:
        for receipt in listed_shards(donor.folder, donor.meta):
            if receipt["sha256"] in seen:
                continue
            # The keys are read before the checksum, which spares hashing shards of no use. So they may be garbage.
            with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError, UserError):
                _, indices = needed.find(Shard(donor.folder / receipt["name"]))
                if covered[indices].all():
                    continue
                if is_sound(donor.folder, receipt["name"], receipt["sha256"]):
                    covered[indices] = True
                    seen.add(receipt["sha256"])
                    yield donor.folder, receipt
