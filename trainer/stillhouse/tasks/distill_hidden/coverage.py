"""Which tokens training has seen, and the kinds of prompt on which stand-ins are known to fail."""

from __future__ import annotations

import re
from collections.abc import Callable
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


def _has_a_name(text: str) -> bool:
    """Judged by a capitalised word inside a sentence."""
    return any(word.istitle() for word in re.findall(r"(?<=[^\s.!?:] )[^\W\d]{2,}", text))


KINDS: dict[str, Callable[[str], object]] = {
    "names": _has_a_name,
    "numerals": re.compile(r"\d").search,
    "quoted text": re.compile(r"""["“„«「].+["”“»」]|(?<!\w)['\u2018].+['\u2019](?!\w)""").search,
    "other languages": lambda text: any(letter.isalpha() and not letter.isascii() for letter in text),
}


def by_kind(texts: list[str]) -> dict[str, Tensor]:
    """For each kind that occurs, whether each text is of it. A text can be of several."""
    members = {kind: torch.tensor([bool(test(text)) for text in texts]) for kind, test in KINDS.items()}
    members["none of these"] = ~torch.stack(list(members.values())).any(0)
    return {kind: rows for kind, rows in members.items() if rows.any()}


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
            "stand-in is weakest on the others. Add prompts with the names, numerals, quoted text and languages that "
            "you will use; `eval` scores those apart"
        )
