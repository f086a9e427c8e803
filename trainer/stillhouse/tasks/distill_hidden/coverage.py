"""Which tokens training has seen. A stand-in is weakest on the others."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stillhouse import console
from stillhouse.corpus.examples import Examples, iterate
from stillhouse.corpus.prompts import batched

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

RARE = 5  # a token that training saw fewer times than this, but at least once
FEW_TOKENS = 0.25  # of the vocabulary
MOST_COUNTED = 50_000  # a run with more prompts than this gets no advice, so that its start stays quick


def times_seen(examples: Examples) -> Tensor:
    """How often each id has a target, up to the largest that has one."""
    counts = torch.zeros(1, dtype=torch.long)
    for batch in batched(iterate(examples), 1024):
        ids = torch.cat(
            [example.ids[example.positions] if len(example.positions) else example.ids for example in batch]
        )
        found = ids.bincount(minlength=len(counts))
        found[: len(counts)] += counts
        counts = found
    return counts


def advise(examples: Examples | None, tokenizer: PreTrainedTokenizerFast) -> None:
    if not examples or len(examples) > MOST_COUNTED:
        return
    seen = int(times_seen(examples).count_nonzero())
    if seen < FEW_TOKENS * len(tokenizer):
        console.say(
            f"The prompts have {seen:,} of the teacher's {len(tokenizer):,} tokens ({seen / len(tokenizer):.0%}). A "
            "stand-in is weakest on the others. data.bundled_prompts=true adds ours, with a test set of each kind"
        )
