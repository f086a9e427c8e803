"""A cache's view: its examples in order, with all that the teacher does not determine.

index.npy says which row of which shard has each example's ids and targets. labels.jsonl has a line for each example,
with its text, kind, source, mask and loss weights.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stillhouse.corpus.examples import SPLITS, Corpus, Example
from stillhouse.targets.shard import Shard

INDEX, LABELS = "index.npy", "labels.jsonl"
ENTRY = np.dtype(
    [("size", "<u4"), ("weight", "<f8"), ("shard", "<u4"), ("row", "<u4"), ("label", "<u8"), ("label_size", "<u4")]
)


def write_view(folder: Path, corpus: Corpus, shards: np.ndarray, rows: np.ndarray) -> None:
    """`shards` and `rows` say where each of the corpus's examples is, in the order of SPLITS."""
    index = np.zeros(len(shards), ENTRY)
    number = 0
    with (folder / LABELS).open("wb") as file:
        for split in SPLITS:
            part = corpus.splits.get(split)
            for i in range(len(part)) if part else ():
                assert part
                label = _label(replace(part[i], kind="val") if split == "val" else part[i])
                index[number] = part.size(i), part.weight(i), shards[number], rows[number], file.tell(), len(label)
                file.write(label)
                number += 1
    np.save(folder / INDEX, index)


def _label(example: Example) -> bytes:
    weights = None if example.weights is None else _runs(example.weights)
    label = [example.text, example.kind, example.source, len(example.ids), example.masked, weights]
    return json.dumps(label, separators=(",", ":")).encode() + b"\n"


def _runs(weights: Tensor) -> list[list[float]]:
    """Each run of equal weights: the values, and then the lengths."""
    return [part.tolist() for part in weights.unique_consecutive(return_counts=True)]


class View:
    def __init__(self, folder: Path, shard: Callable[[int], Shard]) -> None:
        self.index = np.asarray(np.load(folder / INDEX, mmap_mode="r"))
        self._labels, self._shard = folder / LABELS, shard

    def example(self, number: int, with_targets: bool = True) -> Example:
        _, _, shard, row, start, size = self.index[number].tolist()
        with open(self._labels, "rb", buffering=0) as file:
            file.seek(start)
            text, kind, source, length, masked, runs = json.loads(file.read(size))
        ids, targets = self._shard(shard).example(row, with_targets)
        if len(ids) < length:
            ids = torch.cat([ids, ids[-1:].expand(length - len(ids))])
        weights = torch.from_numpy(np.repeat(np.float32(runs[0]), runs[1])) if runs else None
        return Example(ids, source, weights, text, kind, masked, targets.get("y"), pooled=targets.get("pooled"))
