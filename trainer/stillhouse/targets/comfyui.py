"""Prompts as ComfyUI gives them to an encoder, beside the pipeline's own: some to train on, and a split to score."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stillhouse.corpus.examples import Corpus, Example, Examples, Subset, iterate
from stillhouse.corpus.keys import key_of
from stillhouse.models.tokenizer import enough_of
from stillhouse.node.families import Family, template_around
from stillhouse.targets.padding import AT_A_LENGTH, INDEX
from stillhouse.targets.pipeline.observer import Observer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

COMFYUI = "comfyui"  # the split that is scored, and the kind of a prompt in this form
EMPTY_ROWS = ("masked", "padding")  # the kinds of the rows that prompt weights are worked out from
LEAST_LIMIT = 512  # ComfyUI cuts no prompt. We learn this many tokens of one, even if the pipeline reads fewer.
CHECK = "An old lighthouse keeper feeds three gulls on a wet stone pier, while the fog lifts over the fishing boats"


@dataclass(frozen=True)
class ComfyuiPrompts:
    family: Family
    observer: Observer
    tokenizer: PreTrainedTokenizerFast

    def add_to(self, corpus: Corpus) -> Corpus:
        rows = list(self._training_rows(corpus.splits["train"]))
        train = self._in_both_forms(corpus.splits["train"], rows)
        ends = np.searchsorted([row for row, _ in rows], list(accumulate(count for count, _ in corpus.sources)))
        sources = [[len(own), int(own.sum())] for own in np.split(train.index["size"], ends)[:-1]]

        special = list(iterate(corpus.splits["special"]))
        special += [self._as_comfyui(example) for example in special if self.family.is_bare]
        held_out = iterate(corpus.splits["test"] or corpus.splits["val"])
        scored = [self._as_comfyui(example) for example in held_out if not example.kind.startswith(AT_A_LENGTH)]
        splits = {"train": train, "special": _split(_distinct(special)), COMFYUI: _split(scored + self._empty_rows())}
        longest = max(corpus.longest, *(int(split.index["size"].max(initial=0)) for split in splits.values()))
        largest_id = max(corpus.largest_id, *(int(example.ids.max()) for example in iterate(*splits.values())))
        return Corpus(corpus.splits | splits, sources, corpus.fingerprint, longest, largest_id)

    def facts(self) -> dict[str, Any]:
        """`check` is what the node holds ComfyUI to."""
        example, empty = (self._as_comfyui(self.observer.prompt(text)) for text in (CHECK, ""))
        check = {"text": CHECK, "ids": self._text_ids(example), "first": int(example.positions[0])}
        template = template_around(self._text_ids(example), self._text_ids(empty))
        return {"family": self.family.title, "check": check, "template": list(template)}

    def _training_rows(self, train: Examples) -> Iterator[tuple[int, bool]]:
        """Each row, and again in ComfyUI's form if that has other tokens. Its padding is among the varied lengths."""
        last_text = None
        for row, example in enumerate(iterate(train)):
            yield row, False
            if example.text != last_text and self._text_ids(self._as_comfyui(example)) != self._text_ids(example):
                yield row, True
            last_text = example.text

    def _in_both_forms(self, train: Examples, rows: list[tuple[int, bool]]) -> Subset:
        def read(number: int) -> Example:
            row, is_comfyuis = rows[number]
            return self._as_comfyui(train[row]) if is_comfyuis else train[row]

        return Subset(_index(map(read, range(len(rows)))), range(len(rows)), read)

    def _as_comfyui(self, example: Example) -> Example:
        """Padding that has a mask changes nothing, and is left out."""
        if not self.family.is_bare:
            return replace(example, kind=COMFYUI)
        limit = max(self.observer.outputs.max_len, LEAST_LIMIT)
        ids = self.tokenizer(enough_of(example.text, limit), truncation=True, max_length=limit).input_ids
        ids += [self.tokenizer.pad_token_id] * (self.family.padded_to - len(ids))
        return Example(torch.tensor(ids), example.source, torch.ones(len(ids)), example.text, COMFYUI)

    def _empty_rows(self) -> list[Example]:
        """Two positions of each say it all: every later one has the states of the second."""
        if not self.family.is_bare:  # then ComfyUI has no prompt weights
            return []
        first, pad = self.tokenizer("").input_ids[0], self.tokenizer.pad_token_id
        rows = zip(EMPTY_ROWS, ([first, pad], [pad, pad]), (1, 0), strict=True)
        return [Example(torch.tensor(ids), "ComfyUI", torch.ones(2), "", kind, masked) for kind, ids, masked in rows]

    def _text_ids(self, example: Example) -> list[int]:
        return example.ids[: self.observer.outputs.text_length(example.ids, example.masked)].tolist()


def rows_of_the_pipeline(examples: Examples) -> list[int]:
    """Those that are not in ComfyUI's form."""
    return [row for row, example in enumerate(iterate(examples)) if example.kind != COMFYUI]


def _distinct(examples: list[Example]) -> list[Example]:
    return list({key_of(example): example for example in reversed(examples)}.values())[::-1]


def _split(examples: list[Example]) -> Subset:
    return Subset(_index(iter(examples)), range(len(examples)), examples.__getitem__)


def _index(examples: Iterator[Example]) -> np.ndarray:
    return np.fromiter(((len(example.ids), len(example.positions) or 1) for example in examples), INDEX)
