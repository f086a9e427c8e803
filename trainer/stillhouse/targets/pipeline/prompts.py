"""Prompts as the pipeline gives them to its encoder, and the sample of padding that training keeps."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from stillhouse.corpus.examples import Changed, Corpus, Example
from stillhouse.corpus.keys import key_of
from stillhouse.corpus.prompts import texts_of
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.store import Entry
from stillhouse.models.modeling_stillhouse import Outputs
from stillhouse.models.tokenizer import enough_of
from stillhouse.recipe.data import Data
from stillhouse.targets.pipeline import calling
from stillhouse.targets.pipeline.observer import Observer

PADDING_SHARE = 1 / 20
LEAST_PADDING = 4
SAMPLED = ("train", "special", "test", "comfyui")
# Some pipelines raise these for an empty text, or for no negative. Then no user can send one either.
UNENCODABLE = (TypeError, RuntimeError, ValueError)


def pipeline_entries(reader: Reader, data: Data, observer: Observer) -> Iterator[Entry]:
    outputs, special = observer.outputs, set()
    for entry in texts_of(reader, data):
        with calling.following(observer.parts):
            examples = _examples(entry, observer)
        for role, example in examples:
            if role in ("empty", "neg"):
                if key_of(example) in special:
                    continue
                special.add(key_of(example))
            if len(example.ids) > outputs.max_len:
                reader.counts[f"prompts of over {outputs.max_len:,} tokens skipped"] += 1
            elif not (len(example.ids) and (len(example.positions) or outputs.pooled)):
                reader.counts["prompts of which the pipeline reads nothing skipped"] += role == "pool"
            else:
                is_full = outputs.text_length(example.ids, example.masked) == outputs.max_len
                reader.counts["prompts that fill the pipeline's length, or are cut to it"] += is_full and role != "test"
                assert example.weights is not None
                weights = example.weights.numpy()
                yield replace(entry, ids=example.ids.numpy(), weights=weights, masked=example.masked, role=role)


def _examples(entry: Entry, observer: Observer) -> list[tuple[str, Example]]:
    """A pipeline may wrap the empty text in one way as a prompt and in another as a negative."""
    found: list[tuple[str, Example | None]]
    if entry.role == "empty":
        found = []
        with suppress(*UNENCODABLE):
            found.append(("empty", observer.prompt("")))
        for role, text in (("empty", ""), ("neg", None)):
            with suppress(*UNENCODABLE):
                found.append((role, observer.negative(text)))
    elif entry.role == "neg":
        found = [("neg", observer.negative(entry.text))]
    else:
        found = [(entry.role, observer.prompt(enough_of(entry.text, observer.outputs.max_len)))]
    return [(role, example) for role, example in found if example]


def with_sampled_padding(corpus: Corpus, outputs: Outputs) -> Corpus:
    """Validation and the probes keep all of theirs."""
    sampled = {name: Changed(corpus.splits[name], partial(sample_padding, outputs=outputs)) for name in SAMPLED}
    return replace(corpus, splits={**corpus.splits, **sampled})


def sample_padding(example: Example, outputs: Outputs) -> Example:
    """Cuts the padding that is read into stretches, and keeps one position of each, with the stretch's weight.

    So the expected loss is that over all positions. The draw depends on the example alone.
    """
    positions = example.positions.numpy()
    padding = positions[positions >= outputs.text_length(example.ids, example.masked)]
    count = max(round(len(padding) * PADDING_SHARE), LEAST_PADDING)
    if len(padding) <= count:
        return example
    bounds = np.arange(count + 1) * len(padding) // count
    drawn = np.random.default_rng(list(key_of(example))).integers(bounds[:-1], bounds[1:])
    assert example.weights is not None
    weights = example.weights.numpy().copy()
    weights[padding] = 0
    weights[padding[drawn]] = np.diff(bounds)
    return replace(example, weights=torch.from_numpy(weights))
