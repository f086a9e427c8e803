"""What comes before an encoder's first step: the examples for the student's features, and the ridge start."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from stillhouse import console
from stillhouse.corpus.examples import Corpus, Example
from stillhouse.corpus.sampler import Sampler, Share
from stillhouse.engine.ranks import Ranks
from stillhouse.files import storage
from stillhouse.models.modeling_stillhouse import Outputs
from stillhouse.targets.cache import TargetCache
from stillhouse.tasks.distill_hidden.module import EncoderLoss
from stillhouse.tasks.distill_hidden.positions import needed_positions
from stillhouse.tasks.distill_hidden.recipe import AdapterOptions, DistillHiddenRecipe
from stillhouse.tasks.distill_hidden.ridge import fit_once, fit_start

RIDGE_BATCH_TOKENS = 2048


def corpus_for_features(cache: TargetCache, outputs: Outputs, adapter: AdapterOptions) -> Corpus:
    """The examples with weights at the positions whose features the adapters need."""
    if not outputs.by_pipeline:
        return cache.corpus(with_targets=False)
    with_context = adapter.reads_context

    def weighted(_: int, example: Example) -> Example:
        needed = needed_positions(example, outputs, with_context)
        return replace(example, weights=torch.zeros(len(example.ids)).index_fill(0, needed, 1))

    corpus = cache.corpus(weighted, with_targets=False)
    return replace(corpus, fingerprint=storage.fingerprint([corpus.fingerprint, with_context]))


def fit_on_all_ranks(
    module: EncoderLoss,
    recipe: DistillHiddenRecipe,
    mix: list[Share],
    tokens_per_target: int,
    features: TargetCache | None,
    ranks: Ranks,
    dtype: torch.dtype,
) -> None:
    """Rank 0 fits the ridge start, and the others copy it. Runs that draw the same sample of `features` share a fit."""
    adapter = recipe.adapter

    def fit() -> None:
        console.say("Fitting the ridge start")
        sampler = Sampler(mix, min(RIDGE_BATCH_TOKENS, adapter.ridge_tokens) * tokens_per_target, recipe.seed, epochs=1)
        fit_start(
            module, ([draw.read() for draw in draws] for draws in iter(sampler.next_step, [])), adapter.ridge_tokens
        )

    sample = [recipe.seed, adapter.ridge_tokens, [share.tokens for share in mix]]
    sample += [adapter.token_embeddings] if adapter.token_embeddings else []
    sample += ["padding map"] if module.adapter and module.adapter.shape.padding_map else []
    # A card may have no room for a student's fp32 weights, if the back end will hold them in 16 bits.
    rounded = dtype if ranks.device.type == "cuda" and dtype != torch.float32 else None
    with ranks.together("fitting the ridge start"), module.visiting(ranks.device, rounded):
        if ranks.main and features and os.access(recipe.cache_dir, os.W_OK):
            fit_once(module, fit, Path(recipe.cache_dir), [features.meta["fingerprint"], sample])
        elif ranks.main:
            fit()
    for tensor in (tensor for part in module.adapters.values() for tensor in part.state_dict().values()):
        ranks.copy_from_main(tensor)
