"""What a cache is to hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stillhouse.corpus.examples import Corpus, Sample, iterate
from stillhouse.targets.reuse import OtherCache
from stillhouse.targets.sampling import TRAINING_DRAWS, Sampling, row_bytes, with_draws
from stillhouse.targets.teacher import Teacher

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


@dataclass
class CacheJob:
    corpus: Corpus
    header: dict[str, Any]  # fingerprint, identity and whatever else goes into meta.json unchanged
    load_teacher: Callable[[], Teacher]
    others: list[OtherCache]
    width: int
    storage: str
    shard_size: int | None = None
    tokenizer: PreTrainedTokenizerFast | None = None
    with_head: bool = False
    label: str = "teacher"
    sampling: Sampling | None = None  # for `teacher.storage: sampled`

    def bytes_needed(self, rows: dict[str, np.ndarray]) -> int:
        """The disk space for these rows of each split."""
        parts, share = self.corpus.splits, share_with_target(self.corpus)
        return sum(
            int(
                sum(map(parts[split].size, some))
                * share
                * _target_bytes(self.width, self.storage, parts[split][0].draws)
            )
            for split, some in rows.items()
            if len(some)
        )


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
    """The mean over all of a corpus's tokens."""
    if kind != "sampled" or not corpus:
        return share_with_target(corpus) * _target_bytes(width, kind, TRAINING_DRAWS)
    parts = list(filter(None, with_draws(corpus, all_scored=False).splits.values()))
    total = sum(len(part) * _target_bytes(width, kind, part[0].draws) for part in parts)
    return share_with_target(corpus) * total / sum(map(len, parts))


def _target_bytes(width: int, kind: str, draws: int) -> int:
    """With the token's id, and its share of the index."""
    if kind == "sampled":
        return row_bytes(draws) + 8
    return width * (1 if kind == "int8" else 2) + 24
