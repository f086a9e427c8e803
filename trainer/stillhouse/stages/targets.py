"""The second stage: tokens to the teacher's targets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from stillhouse import console, storage
from stillhouse.corpus import rereading
from stillhouse.corpus.examples import SPLITS, Corpus, iterate
from stillhouse.corpus.held_out import HeldOut, refuse_ignored_splits
from stillhouse.engine.meters import release_memory
from stillhouse.engine.precision import native_precision
from stillhouse.errors import UserError
from stillhouse.models import loading, locate, tower
from stillhouse.recipe.data import Data
from stillhouse.recipe.roles import PROMPTS, values_before
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.reading_model import check_ids, config_of, first_reader, open_tokenizer
from stillhouse.stages.tokens import Tokens, prepare_tokens, with_the_pipelines_length
from stillhouse.targets import identity, sampling
from stillhouse.targets.cache import TargetCache
from stillhouse.targets.job import CacheJob
from stillhouse.targets.meta import is_finished, read_meta
from stillhouse.targets.pipeline.parts import teacher_model
from stillhouse.targets.pipeline.teacher import PipelineTeacher
from stillhouse.targets.reuse import find_donors, mixed_lengths
from stillhouse.targets.shard import key_of
from stillhouse.targets.teacher import Teacher
from stillhouse.targets.writer import write_cache

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

NAMING = 1  # goes into a cache's fingerprint, which checkpoints hold, so it stays the same when the format changes


def finished_cache(recipe: Recipe, even_outdated: bool = False) -> Path | None:
    """The folder of a whole cache that matches the recipe, ours or a `.pt` one."""
    wanted = identity.wanted(recipe)
    folder = identity.find_cache(recipe, wanted, even_outdated)
    meta = (read_meta(folder) if folder else None) or {}
    if not folder or "identity" not in meta:
        return folder
    if not is_finished(folder):
        return None
    can_check = identity.can_be_made(wanted) and not any(map(rereading.is_on_the_hub, recipe.data.sources))
    if can_check and not even_outdated and rereading.was_read_rightly(folder, meta) is None:
        with console.silenced():
            corpus = prepare_tokens(recipe).corpus
        rereading.remember(folder, _have_the_same_examples(TargetCache(folder).corpus(with_targets=False), corpus))
        return finished_cache(recipe)
    return folder


def _have_the_same_examples(one: Corpus, other: Corpus) -> bool:
    def contents(corpus: Corpus) -> Iterator[object]:
        for split in SPLITS:
            for example in iterate(corpus.splits[split]) if split in corpus.splits else ():
                yield split, key_of(example), None if example.weights is None else example.weights.tolist()

    return all(a == b for a, b in zip_longest(contents(one), contents(other)))


def find_targets(recipe: Recipe, even_outdated: bool = False) -> TargetCache | None:
    """The recipe's cache, or None if the teacher has yet to run.

    With `even_outdated`, it may be one that an earlier release got wrong, as a run of that release had it.
    """
    refuse_ignored_splits(recipe.data)
    folder = finished_cache(recipe, even_outdated)
    if not folder and identity.is_complete(recipe):
        return None
    cache = TargetCache(folder or recipe.teacher.cache or "")  # it says what is wrong with one that is not whole
    if cache.meta["identity"]["task"] != identity.cache_kind(recipe):
        raise UserError(f"{cache.folder} has no output head, so it serves only task: distill_hidden")
    fixed = cache.meta["identity"].get("distill.temperature")
    if fixed and recipe.given("distill.temperature") and recipe.flat()["distill.temperature"] != fixed:
        raise UserError(
            f"{cache.folder} holds samples that were drawn at distill.temperature={fixed:g}; "
            "use that, or cache again where the teacher and the sources are"
        )
    if "version" not in cache.meta and recipe.data.validation:
        raise UserError(f"{cache.folder} is a .pt cache, which has its own validation set; remove data.validation")
    if mixed_lengths(cache.meta):
        console.warn(
            f"in {cache.folder}, long examples may have changed the targets of short ones in their batches; "
            "run `cache` where the teacher and the sources are"
        )
    return cache


def as_cached(recipe: Recipe, cache: TargetCache) -> Recipe:
    """The recipe with the settings that the cache was made with, where it left them open."""
    settings: dict[str, Any] = {f"data.{name}": value for name, value in values_before(Data).items()}
    if recipe.data.date != "auto":  # it may be for the student's template alone
        settings["data.date"] = recipe.data.date
    settings |= {key: value for key, value in cache.meta["identity"].items() if "." in key}
    if recipe.reading == PROMPTS:
        settings["data.max_len"] = cache.meta["prompts"]["max_len"]
    if "pipeline" in cache.meta:
        recipe = with_the_pipelines_length(recipe, settings["data.max_len"])
    return recipe.updated(settings)


def teacher_width(recipe: Recipe, config: PreTrainedConfig) -> int:
    return config.get_text_config().hidden_size * len(recipe.teacher.layers)


def write_targets(tokens: Tokens, device: torch.device) -> TargetCache:
    """Runs the teacher over whatever the cache still lacks."""
    recipe = tokens.recipe
    spec, observer = teacher_model(recipe.teacher), tokens.observer
    config = config_of(spec)
    tower.check_layers(spec.layers, config, "teacher.layers")
    check_ids(tokens.corpus, config, "the teacher")
    if spec.storage == "sampled":
        sampling.require_small_ids(config.get_text_config().vocab_size)
    weights = locate.fetch_model(spec)

    wanted = identity.wanted(recipe)
    _require_same_inputs(tokens)
    named = [Path(spec.cache)] if spec.cache else []
    folder = identity.find_cache(recipe, wanted)
    begun = read_meta(folder) if folder else None
    settings = begun["identity"] if begun else wanted
    if observer:
        settings = settings | {"outputs": [observer.reading.layers, observer.reading.pooled]}
    candidates = [*named, *sorted(Path(recipe.cache_dir).glob("targets-*"))]
    donors = find_donors(candidates, settings)
    precision = donors[0].meta["identity"]["teacher.precision"] if donors else native_precision(device)
    settings = {"teacher.precision": precision} | settings
    mark = storage.fingerprint([NAMING, settings])
    metas = {candidate: read_meta(candidate) or {} for candidate in candidates}
    if any(meta.get("fingerprint") == mark and identity.is_outdated(other, meta) for other, meta in metas.items()):
        mark = rereading.corrected(mark)
    if not folder:
        is_free = named and not metas[named[0]]  # a named cache never changes, so a grown one goes to cache_dir
        folder = named[0] if is_free else Path(recipe.cache_dir) / f"targets-{mark}"
    header = {
        "fingerprint": begun["fingerprint"] if begun else mark,
        "identity": settings,
        "reading": tokens.store.meta.get("reading", 1) if tokens.store else 1,  # else it is checked at its next use
        "names": identity.names(recipe),
        "prompts": {"template": recipe.data.template, "max_len": recipe.data.max_len, "padding": spec.padding},
        "corpus": tokens.corpus.fingerprint,
        "vocabulary": config.get_text_config().vocab_size,
        "context": loading.context_length(config),
    }
    if observer:
        header["pipeline"] = asdict(observer.findings)

    def load() -> Teacher:
        precision = settings["teacher.precision"]
        if observer:
            return PipelineTeacher(weights, observer, precision, device, settings["weights"])
        return Teacher(weights, spec, precision, device, recipe.needs_teachers_head, settings["weights"])

    width = observer.findings.width if observer else teacher_width(recipe, config)
    others = [donor for donor in donors if donor.folder != folder]
    job = CacheJob(tokens.corpus, header, load, others, width, spec.storage, spec.shard_size, tokens.tokenizer)
    if spec.storage == "sampled":
        job.corpus = sampling.with_draws(job.corpus, all_scored=isinstance(recipe.data, HeldOut))
        job.sampling = sampling.Sampling(recipe.flat()["distill.temperature"])
    else:
        job.with_head = recipe.needs_teachers_head
    write_cache(folder, job)
    release_memory()
    return TargetCache(folder)


def _require_same_inputs(tokens: Tokens) -> None:
    """The cache's fingerprint is taken from the files as they are now, so they must be the ones that were tokenised."""
    if not tokens.reader:
        return
    tokens.reader.require_unchanged()
    if open_tokenizer(tokens.recipe, first_reader(tokens.recipe))[1] != tokens.tokenizer_mark:
        raise UserError("the teacher's tokenizer changed while it was being read; run the command again")
