"""`inspect`: the examples as the model will see them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import groupby, islice
from typing import TYPE_CHECKING

import numpy as np
from rich.text import Text

from stillhouse import console
from stillhouse.commands.swap import describe_swap
from stillhouse.corpus.batching import deal
from stillhouse.corpus.examples import Corpus, Example, iterate
from stillhouse.corpus.sampler import Sampler, shares
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.models.vocab.vocab_map import VocabMap
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.prepared import Prepared
from stillhouse.stages.targets import find_targets
from stillhouse.stages.tokenised import Tokens
from stillhouse.stages.tokens import prepare_tokens
from stillhouse.targets.cache import TargetCache

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

SAMPLED_STEPS = 50


def inspect(recipe: Recipe, as_json: bool, count: int) -> None:
    if as_json:
        console.use_stderr()
    cache = None if recipe.data.sources else find_targets(recipe)
    tokens = _of_cache(recipe, cache) if cache else prepare_tokens(recipe)
    if recipe.teacher.pipeline or (cache and "pipeline" in cache.meta):
        describe_swap(Prepared.from_cache(recipe, cache) if cache else Prepared.from_tokens(tokens))
    if as_json:
        for example in _in_file_order(tokens):
            print(json.dumps({"source": example.source, "ids": example.ids.tolist(), "weights": _weights(example)}))
        return
    vocab_map = (
        VocabMap(recipe.model.vocab_map, tokens.tokenizer) if recipe.model.vocab_map and not recipe.distils else None
    )
    for example in islice(_in_file_order(tokens), count):
        console.say(f"\n{example.source}, {len(example.ids)} tokens", "bold")
        console.say(_coloured(example, tokens.tokenizer, vocab_map))
    _statistics(recipe, tokens.corpus)


def _of_cache(recipe: Recipe, cache: TargetCache) -> Tokens:
    return Tokens(
        recipe, cache.folder, cache.corpus(), cache.tokenizer_folder and load_tokenizer(cache.tokenizer_folder)
    )


def _in_file_order(tokens: Tokens) -> Iterator[Example]:
    if store := tokens.store:
        return map(store.example, np.union1d(store.rows["train"], store.rows["val"]).tolist())
    return (part[i] for part in map(tokens.corpus.splits.__getitem__, ("train", "val")) for i in range(len(part)))


def _weights(example: Example) -> list[float]:
    """As they were written: 0.1, not the nearest float32's 0.10000000149."""
    return (
        [1.0] * len(example.ids) if example.weights is None else [float(f"{w:.7g}") for w in example.weights.tolist()]
    )


def _coloured(example: Example, tokenizer: PreTrainedTokenizerFast, vocab_map: VocabMap | None) -> Text:
    """Trained tokens are green. Brackets mark them too where there is no colour, or the weight is not 1."""
    text = Text()
    for weight, pairs in groupby(zip(example.ids.tolist(), _weights(example), strict=True), lambda pair: pair[1]):
        ids = [i for i, _ in pairs]
        ids = vocab_map.decode(ids) if vocab_map else ids
        words = tokenizer.decode(ids) if tokenizer else "".join(f"{i} " for i in ids)
        if weight and (weight != 1 or not console.terminal.is_terminal):
            words = f"⟦{words}⟧" + (f"x{weight:g}" if weight != 1 else "")
        text.append(words, "green" if weight else "dim")
    return text


def _statistics(recipe: Recipe, corpus: Corpus) -> None:
    rows = []
    for split in ("train", "val"):
        part = corpus.splits[split]
        sizes = np.fromiter(map(part.size, range(len(part))), np.int64)
        trained = sum(len(example.positions) for example in iterate(part))
        if len(sizes):
            counts = (f"{count:,}" for count in (len(sizes), sizes.sum(), trained))
            rows.append([split, *counts, f"{trained / sizes.sum():.1%}", int(np.median(sizes)), int(sizes.max())])
    console.say()
    console.table(["", "kept examples", "tokens", "trained tokens", "trained share", "median length", "longest"], rows)

    budget = max(recipe.train.batch_tokens, corpus.longest)
    sampler = Sampler(shares(corpus, []), budget, recipe.seed, epochs=1)
    batches = [
        batch
        for draws in islice(iter(sampler.next_step, []), SAMPLED_STEPS)
        for batch in deal(draws, 1, budget, padded=True)[0]
    ]
    real = sum(draw.size for batch in batches for draw in batch)
    padding = 1 - real / sum(batch[0].size * len(batch) for batch in batches)
    console.say(f"Share of padding: 0% when packed, {padding:.1%} in length-grouped batches")
