"""Prompts at many padded lengths, for a teacher whose states depend on how much padding it reads."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from stillhouse.corpus.examples import Corpus, Example, Examples, Picked, Subset, iterate, read_all
from stillhouse.corpus.keys import key_of
from stillhouse.models.modeling_stillhouse import Outputs

FULL_SHARE = 1 / 4  # of the training prompts have the full length; the others have shorter ones
TESTED_EVERY = 4  # one in so many test prompts is also scored at each of the usual lengths
AT_A_LENGTH = "padded to "  # how the kind of those begins
INDEX = np.dtype([("size", "<u4"), ("weight", "<f8")])


class Cut(NamedTuple):
    row: int
    length: int
    kind: str | None = None  # in place of the example's own


def is_worth_varying(padding: str, max_len: int, context: int | None) -> bool:
    """A teacher that is padded to its whole context, as CLIP is, never gets another length."""
    return padding == "unmasked" and max_len != context


def with_varied_padding(corpus: Corpus, outputs: Outputs) -> Corpus:
    """Validation and the probes keep the full length, which is what the user gets by default."""
    train, special, test = (corpus.splits[name] for name in ("train", "special", "test"))
    cuts = list(_training_cuts(train, outputs))
    drawn = _cut(train, cuts)
    specials = read_all(special)
    if specials:
        specials.append(_only_padding(specials[0], outputs))
    splits = {
        "train": drawn,
        "special": _cut(specials, _special_cuts(specials, outputs)),
        "test": _cut(test, _test_cuts(test, outputs)),
    }
    ends = np.searchsorted([cut.row for cut in cuts], list(accumulate(count for count, _ in corpus.sources)))
    by_source = np.split(drawn.index["size"], ends)[:-1]
    return replace(corpus, splits=corpus.splits | splits, sources=[[len(own), int(own.sum())] for own in by_source])


def at_full_length(examples: Examples) -> Examples:
    """Validation's R² is about the mean of these. About that of texts with less padding, it would flatter."""
    lengths = np.array([examples.size(row) for row in range(len(examples))])
    return Picked(examples, np.flatnonzero(lengths == lengths.max()).tolist())


def shortened(example: Example, length: int) -> Example:
    weights = None if example.weights is None else example.weights[:length]
    return replace(example, ids=example.ids[:length], weights=weights)


def _usual_lengths(outputs: Outputs) -> list[int]:
    return [0, *(outputs.max_len // share for share in (8, 4, 2, 1))]


def _training_cuts(train: Examples, outputs: Outputs) -> Iterator[Cut]:
    """Each prompt without padding, which costs the teacher little, and at a drawn length.

    The draw depends on the example alone, so a cache that grows keeps its targets.
    """
    for row, example in enumerate(iterate(train)):
        text, full = outputs.text_length(example.ids, 0), len(example.ids)
        draw = int.from_bytes(key_of(example)[:4]) / 2**32
        drawn = round(text * (full / text) ** min(draw / (1 - FULL_SHARE), 1))
        yield from (Cut(row, length) for length in sorted({text, drawn}))


def _only_padding(like: Example, outputs: Outputs) -> Example:
    """It has not even an end token. ComfyUI's prompt weights move a token's states away from these, or towards them."""
    assert outputs.pad_id is not None
    return replace(like, ids=torch.full_like(like.ids, outputs.pad_id), kind="empty", text="")


def _special_cuts(specials: list[Example], outputs: Outputs) -> Iterator[Cut]:
    for row, example in enumerate(specials):
        text = outputs.text_length(example.ids, 0)
        yield from (Cut(row, length) for length in sorted({max(text, usual) for usual in _usual_lengths(outputs)}))


def _test_cuts(test: Examples, outputs: Outputs) -> Iterator[Cut]:
    yield from (Cut(row, test.size(row)) for row in range(len(test)))
    for usual in _usual_lengths(outputs):
        for row in range(0, len(test), TESTED_EVERY):
            yield Cut(row, max(outputs.text_length(test[row].ids, 0), usual), f"{AT_A_LENGTH}{usual}")


def _cut(examples: Examples | list[Example], cuts: Iterable[Cut]) -> Subset:
    cuts = list(cuts)

    def read(number: int) -> Example:
        row, length, kind = cuts[number]
        example = shortened(examples[row], length)
        return replace(example, kind=kind or example.kind)

    sizes = ((len(example.ids), len(example.positions) or 1) for example in map(read, range(len(cuts))))
    return Subset(np.fromiter(sizes, INDEX), range(len(cuts)), read)
