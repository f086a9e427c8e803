"""The tokens stage for an encoder: prompts as the teacher gets them, from a pipeline or as the recipe says."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from stillhouse import console
from stillhouse.corpus.held_out import HeldOut
from stillhouse.corpus.prompts import prompt_entries
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.store import TokenStore, open_store
from stillhouse.errors import UserError
from stillhouse.models import hub, loading
from stillhouse.models.modeling_stillhouse import Outputs
from stillhouse.models.tokenizer import PromptFormat
from stillhouse.node import families
from stillhouse.node.families import Family
from stillhouse.recipe.model import Pretrained
from stillhouse.recipe.roles import PROMPTS, cache_settings
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.begun import Begun
from stillhouse.stages.dates import fit_date
from stillhouse.stages.first_model import config_of, first_reader, fit_max_len, open_tokenizer
from stillhouse.stages.tokenised import Tokens
from stillhouse.targets.comfyui import COMFYUI, ComfyuiPrompts
from stillhouse.targets.description import Description
from stillhouse.targets.padding import is_worth_varying, with_varied_padding
from stillhouse.targets.pipeline import report
from stillhouse.targets.pipeline.observer import Observer
from stillhouse.targets.pipeline.parts import INDEX
from stillhouse.targets.pipeline.prompts import pipeline_entries, with_sampled_padding
from stillhouse.targets.pipeline.recheck import reads_alike


def tokenise_prompts(recipe: Recipe, begun: Begun) -> Tokens:
    recipe = recipe.updated({"data.bundled_prompts": recipe.has_bundled_prompts})
    if recipe.teacher.pipeline:
        return _through_the_pipeline(recipe, begun)
    tokens = _as_the_recipe_says(fit_date(fit_max_len(recipe)), begun)
    if recipe.teacher.name and _is_a_pipeline(recipe.teacher):
        console.say(
            f"Note: {recipe.teacher.name} is a pipeline. With teacher.pipeline in place of teacher.name, "
            "its template, layers, length and padding are found for you"
        )
    return tokens


def _as_the_recipe_says(recipe: Recipe, begun: Begun) -> Tokens:
    padding = recipe.teacher.padding
    recipe = _with_padding_decided(recipe, padding).updated({"data.comfyui": False})
    data, reader = recipe.data, Reader(recipe.data, documents=False)
    tokenizer, fingerprint = begun.tokenizer or open_tokenizer(recipe, first_reader(recipe))
    identity = {"reading": PROMPTS, "sources": reader.fingerprint(), "tokenizer": fingerprint, "padding": padding}
    prompts = PromptFormat(tokenizer, data.template, data.max_len, padding, data.date)
    entries = partial(prompt_entries, encode=prompts)
    store = open_store(
        Path(recipe.cache_dir), identity | cache_settings(data, PROMPTS), reader, data, entries, begun.data
    )
    tokens = Tokens(recipe, store.folder, store.corpus(), tokenizer, fingerprint, reader, store)
    if padding == "none" or not (data.vary_padding or data.bundled_prompts):  # only those tell padding from text
        return tokens
    outputs = Outputs([], 0, padding, data.max_len, pad_id=prompts.pad_id, pad_is_end=prompts.pad_is_end)
    return _varied(replace(tokens, prompts={"pad_id": outputs.pad_id, "pad_is_end": outputs.pad_is_end}), outputs)


def _through_the_pipeline(recipe: Recipe, begun: Begun) -> Tokens:
    observer = Observer(recipe.teacher)
    found, outputs = observer.findings, observer.outputs
    report.describe(found)
    with _naming_the_run(recipe, begun):
        recipe = _with_padding_decided(with_the_pipelines_length(fit_date(recipe), outputs.max_len), outputs.padding)
        family = _comfyuis_family(recipe, observer)
    recipe = recipe.updated({"data.comfyui": bool(family)})
    data, reader = recipe.data, Reader(recipe.data, documents=False)
    tokenizer, fingerprint = open_tokenizer(recipe, observer.model)
    identity = {"reading": PROMPTS, "sources": reader.fingerprint(), **cache_settings(data, PROMPTS)}
    identity["pipeline"] = [observer.parts.fingerprint(), found.component, found.arguments, found.reading, found.sample]

    def is_current(store: TokenStore) -> bool:
        return reads_alike(observer, store.corpus().splits["train"])

    entries = partial(pipeline_entries, observer=observer)
    store = open_store(Path(recipe.cache_dir), identity, reader, data, entries, is_current=is_current)
    teacher = Description.of_pipeline(observer)
    tokens = _varied(
        Tokens(recipe, store.folder, store.corpus(), tokenizer, fingerprint, reader, store, teacher), outputs
    )
    if family:
        prompts = ComfyuiPrompts(family, observer, tokenizer)
        tokens = replace(
            tokens, corpus=prompts.add_to(tokens.corpus), prompts=tokens.prompts | {COMFYUI: prompts.facts()}
        )
    return tokens if isinstance(data, HeldOut) else replace(tokens, corpus=with_sampled_padding(tokens.corpus, outputs))


@contextmanager
def _naming_the_run(recipe: Recipe, begun: Begun) -> Iterator[None]:
    """A run keeps what its first pipeline decided, so the user may never have written the key that is refused."""
    try:
        yield
    except UserError as error:
        if not begun.data:
            raise
        raise UserError(
            f"{recipe.out} holds a run that began with another pipeline or other settings; set `out` to a new folder. "
            f"With that run's settings, {error}"
        ) from None


def _comfyuis_family(recipe: Recipe, observer: Observer) -> Family | None:
    """The one that the run is also trained for, if any."""
    kind, model_type = observer.findings.kind, config_of(observer.model).get_text_config().model_type
    family = families.of_pipeline(kind, model_type)
    has_one_length = observer.outputs.padding == "unmasked" and not recipe.data.vary_padding
    if recipe.data.comfyui is True and not family:
        raise UserError(
            f"the ComfyUI node does not serve the {model_type} encoder of a {kind}; it serves the large encoder of "
            f"{', '.join(families.BY_TITLE)}. For diffusers alone, use launch/recipes/pipeline.yaml"
        )
    if recipe.data.comfyui is True and has_one_length:
        raise UserError("ComfyUI pads to other lengths than the pipeline does; remove data.vary_padding")
    return family if recipe.data.comfyui and not has_one_length else None


def _with_padding_decided(recipe: Recipe, padding: str) -> Recipe:
    if recipe.data.vary_padding is True and padding != "unmasked":
        raise UserError(
            "data.vary_padding is for a teacher that reads unmasked padding, and this one does not; remove it"
        )
    if recipe.data.vary_padding != "auto":
        return recipe
    context = loading.context_length(config_of(first_reader(recipe))) if padding == "unmasked" else None
    return recipe.updated({"data.vary_padding": is_worth_varying(padding, recipe.data.max_len, context)})


def _varied(tokens: Tokens, outputs: Outputs) -> Tokens:
    if not tokens.recipe.data.vary_padding:
        return tokens
    return replace(
        tokens, corpus=with_varied_padding(tokens.corpus, outputs), prompts=tokens.prompts | {"varied": True}
    )


def with_the_pipelines_length(recipe: Recipe, max_len: int) -> Recipe:
    if recipe.given("data.max_len") and recipe.data.max_len != max_len:
        raise UserError(
            f"data.max_len is {recipe.data.max_len}, but the pipeline decides it, and gives {max_len}; remove it. "
            "Most pipelines take teacher.pipeline_args.max_sequence_length"
        )
    return recipe.updated({"data.max_len": max_len})


def _is_a_pipeline(spec: Pretrained) -> bool:
    root = hub.on_disk(str(spec.name), spec.revision)
    return bool(root and (root / INDEX).is_file())
