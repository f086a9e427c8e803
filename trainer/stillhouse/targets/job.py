"""What a cache is to hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stillhouse.corpus.examples import Corpus, Sample, iterate
from stillhouse.targets.reuse import Donor
from stillhouse.targets.teacher import Teacher

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


@dataclass
class CacheJob:
    corpus: Corpus
    header: dict[str, Any]  # fingerprint, identity and whatever else goes into meta.json unchanged
    load_teacher: Callable[[], Teacher]
    donors: list[Donor]
    width: int
    storage: str
    shard_size: int | None = None
    tokenizer: PreTrainedTokenizerFast | None = None
    with_head: bool = False
    label: str = "teacher"

    def bytes_needed(self, rows: dict[str, np.ndarray]) -> int:
        """The disk space for these rows of each split."""
        tokens = sum(self.corpus.splits[split].size(row) for split in rows for row in rows[split])
        return int(tokens * bytes_per_token(self.corpus, self.width, self.storage))


def share_with_target(corpus: Corpus | None) -> float:
    """Estimates, from a sample, what share of the tokens gets a target. With no corpus, all do."""
    if not corpus:
        return 1.0
    targets = 0.0
    for part in filter(None, corpus.splits.values()):
        sample = Sample(part, 64)
        targets += sum(len(example.positions) for example in iterate(sample)) * len(part) / len(sample)
    return min(targets / corpus.all_tokens, 1.0)


def bytes_per_token(corpus: Corpus | None, width: int, kind: str) -> float:
    value_bytes = 1 if kind == "int8" else 2
    return share_with_target(corpus) * (width * value_bytes + 24)
