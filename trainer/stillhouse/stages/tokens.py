"""The first stage: sources to tokens."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stillhouse import console
from stillhouse.corpus.chat.supervised import SupervisedEntries
from stillhouse.corpus.examples import Corpus
from stillhouse.corpus.held_out import HeldOut, held_out, refuse_ignored_splits
from stillhouse.corpus.readers.files import find_files, is_on_the_hub
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.store import open_store
from stillhouse.corpus.text import windows
from stillhouse.corpus.text.bpe import train_bpe
from stillhouse.corpus.text.token_files import prepare_token_files, read_meta
from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.models import locate
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.models.vocab.vocab_map import VocabMap
from stillhouse.recipe.model import Pretrained
from stillhouse.recipe.roles import CHATS, PROMPTS, TEXT, cache_settings, shaping
from stillhouse.recipe.schema import Recipe
from stillhouse.recipe.source import Source
from stillhouse.stages.answers import answered
from stillhouse.stages.begun import AFRESH, Begun
from stillhouse.stages.dates import fit_date
from stillhouse.stages.first_model import config_of, first_reader, fit_max_len, open_tokenizer
from stillhouse.stages.prompts import tokenise_prompts
from stillhouse.stages.tokenised import Tokens
from stillhouse.targets.description import Description, require_its_file
from stillhouse.targets.pipeline.parts import teacher_model

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# So they may differ from their defaults.
KEPT_BY_ANY_RUN = ("split_by", "date", "bundled_prompts", "vary_padding", "comfyui")


def prepare_tokens(recipe: Recipe, begun: Begun = AFRESH) -> Tokens:
    """Tokenises the sources unless that has been done, and tells the user about them."""
    if not (recipe.data.sources or recipe.has_bundled_prompts):
        raise UserError("data.sources is missing, so there is nothing to tokenise")
    refuse_ignored_splits(recipe.data)
    is_ready_made = windows.holds_token_files(recipe.data)
    if is_ready_made and recipe.data_kind != TEXT:
        raise UserError(
            f"{recipe.data.sources[0].path} holds token files, which are for task: pretrain, "
            "or distill_logits with distill.data: text"
        )
    texts = [] if is_ready_made else recipe.data.sources
    for source in (*texts, *recipe.data.validation):  # a wrong path is reported before anything is downloaded
        _list_files(source, with_pictures=recipe.data_kind == PROMPTS or bool(recipe.answers))
    if recipe.teacher.weights and recipe.teacher.origin:
        require_its_file(teacher_model(recipe.teacher), recipe.needs_teachers_head)
    for key in ("data.val_size", "data.val_tokens"):
        if recipe.data.validation and recipe.flat()[key]:
            console.say(f"All of data.validation is scored, so {key} has no effect")
    for key in [] if isinstance(recipe.data, HeldOut) else _unused_keys(recipe):
        console.warn(f"{key} has no effect on task: {recipe.task}")
    tokens = tokenise_prompts(recipe, begun) if recipe.data_kind == PROMPTS else tokenise(fit_max_len(recipe), begun)
    _describe(tokens)
    return replace(tokens, teacher=Description.of_model(recipe)) if recipe.distils and not tokens.teacher else tokens


def _list_files(source: Source, with_pictures: bool) -> None:
    files = find_files(source, with_pictures)
    if len(files) > 1:
        names = [file.name for file in files[:6]] + (["..."] if len(files) > 6 else [])
        console.say(f"{source.path}: {len(files):,} files ({', '.join(names)})")


def _unused_keys(recipe: Recipe) -> list[str]:
    """The keys of other tasks that are not at their defaults."""
    used = {"sources", "validation", "probes", *KEPT_BY_ANY_RUN, *shaping(recipe.data, recipe.data_kind)}
    if recipe.data_kind == PROMPTS:
        used.add("special_rate")
    changed = recipe.model_dump(exclude_defaults=True)
    unused = [f"data.{key}" for key in changed.get("data", {}) if key not in used]
    return unused + [f"{section}.{key}" for section in recipe.foreign_sections for key in changed.get(section) or {}]


def tokenise(recipe: Recipe, begun: Begun = AFRESH) -> Tokens:
    """Chats or plain text."""
    recipe = fit_date(recipe)
    if recipe.answers:
        with_presets = replace(begun, tokenizer=begun.tokenizer or open_tokenizer(recipe, first_reader(recipe)))
        return replace(tokenise(answered(recipe, begun), with_presets), recipe=recipe)
    data = recipe.data
    if not windows.holds_token_files(data):
        reader = Reader(data, documents=True)
        return _text(recipe, reader, begun) if recipe.data_kind == TEXT else _chats(recipe, reader, begun)
    return _ready_made(recipe, first_reader(recipe), Path(data.sources[0].path))


def _chats(recipe: Recipe, reader: Reader, begun: Begun) -> Tokens:
    data = recipe.data
    tokenizer, fingerprint = begun.tokenizer or open_tokenizer(recipe, first_reader(recipe))
    identity = {"reading": CHATS, "sources": reader.fingerprint(), "tokenizer": fingerprint}
    identity |= cache_settings(data, CHATS)
    identity.pop("chat_template", None)  # the tokenizer's fingerprint has its content
    remap = None
    if recipe.model.vocab_map and not recipe.distils:  # a teacher reads the tokenizer's own ids
        remap = VocabMap(recipe.model.vocab_map, tokenizer).pieces
        identity["vocab_map"] = storage.digest(Path(recipe.model.vocab_map))
    entries = partial(SupervisedEntries, tokenizer=tokenizer, remap=remap)
    store = open_store(Path(recipe.cache_dir), identity, reader, data, entries, begun.data)
    return Tokens(recipe, store.folder, store.corpus(), tokenizer, fingerprint, reader, store)


def _text(recipe: Recipe, reader: Reader, begun: Begun) -> Tokens:
    """Plain text, in train.bin and val.bin."""
    data, spec, cache_dir = recipe.data, first_reader(recipe), Path(recipe.cache_dir)
    if any(map(is_on_the_hub, data.sources)) and not data.train_tokens and not isinstance(data, HeldOut):
        raise UserError("a hub data set is streamed and may be endless; set data.train_tokens")
    own = begun.tokenizer
    if recipe.model.bpe_size and not own:
        sampler = Reader(data, documents=True)  # its own, so that skipped records are not counted twice
        own = open_tokenizer(recipe, spec, train_bpe(cache_dir, sampler, recipe.model.bpe_size))
    tokenizer, fingerprint = own or open_tokenizer(recipe, spec)
    if tokenizer.bos_token_id is None and tokenizer.eos_token_id is None:
        console.warn(
            "the tokenizer has no BOS or EOS, so documents run into each other; name them in model.special_tokens"
        )
    whole = data.model_copy(update={"val_size": None}) if data.validation else data
    opened = partial(windows.open_token_files, data=whole, vocabulary=len(tokenizer))
    folder = prepare_token_files(
        cache_dir, reader, data, tokenizer, fingerprint, is_own=lambda found: opened(found).fingerprint == begun.data
    )
    return Tokens(recipe, folder, opened(folder), tokenizer, fingerprint, reader)


def _ready_made(recipe: Recipe, spec: Pretrained, folder: Path) -> Tokens:
    sealed = (folder / storage.MANIFEST).is_file() and ((folder / "tokenizer").is_dir() or read_meta(folder))
    if sealed and (problem := storage.damage(folder)):
        raise UserError(f"{folder} is damaged ({problem}); copy it again, or name the text as the source instead")
    named = spec.tokenizer or (spec.name and locate.find_tokenizer(spec))
    tokenizer = open_tokenizer(recipe, spec)[0] if named else None
    if read_meta(folder) and (folder / "tokenizer").is_dir():
        theirs = load_tokenizer(folder / "tokenizer")
        if tokenizer and tokenizer.get_vocab() != theirs.get_vocab():
            raise UserError(
                f"{folder} was made with another tokenizer than that of {spec.tokenizer or spec.name}; "
                "name the text as the source instead"
            )
        tokenizer = tokenizer or theirs
    if tokenizer:
        vocabulary: int | None = len(tokenizer)
    elif spec.name:
        vocabulary = config_of(spec).get_text_config().vocab_size
    else:
        vocabulary = (recipe.model.config or {}).get("vocab_size")
    corpus = windows.open_token_files(folder, recipe.data, vocabulary)
    if recipe.data.validation:
        corpus = _with_validation(corpus, recipe, tokenizer)
    return Tokens(recipe, folder, corpus, tokenizer)


def _with_validation(corpus: Corpus, recipe: Recipe, tokenizer: PreTrainedTokenizerFast | None) -> Corpus:
    """Ready-made token files, with the text of `data.validation` in place of their val.bin."""
    if not tokenizer:
        raise UserError("data.validation is text, and these token files came without a tokenizer; set model.tokenizer")
    console.warn("token files are used as they are, so text that data.validation also has is not dropped from them")
    data, fingerprint = held_out(recipe.data), storage.fingerprint(tokenizer.backend_tokenizer.to_str())
    folder = prepare_token_files(Path(recipe.cache_dir), Reader(data, documents=True), data, tokenizer, fingerprint)
    given = windows.open_token_files(folder, data, len(tokenizer))
    return replace(
        corpus,
        splits={"train": corpus.splits["train"], "val": given.splits["train"]},
        fingerprint=storage.fingerprint([corpus.fingerprint, given.fingerprint]),
        longest=max(corpus.longest, given.longest),
        largest_id=max(corpus.largest_id, given.largest_id),
    )


def _describe(tokens: Tokens) -> None:
    corpus = tokens.corpus
    train, val = (len(corpus.splits[split]) for split in ("train", "val"))
    use = "score" if isinstance(tokens.recipe.data, HeldOut) else f"train on, {val:,} to validate on"
    console.say(
        f"Data: {train:,} {'examples' if tokens.store else 'windows'} with {corpus.train_tokens:,} tokens to {use}"
    )
    if corpus.has_bundled_prompts:
        bundled = corpus.sources[-1][0]
        console.say(f"  {bundled:,} of those are bundled prompts, which have a test set too (data.bundled_prompts)")
    if tokens.recipe.data.date and tokens.store:
        console.say(f"  The chat template's date is {tokens.recipe.data.date} (data.date)")
    if tokens.store:
        for reason, count in tokens.store.meta["counts"].items():
            if reason.endswith("skipped in data.validation"):
                console.warn(f"{count:,} {reason}, and so not scored")
            else:
                console.say(f"  {count:,} {reason}")
        return
    meta = read_meta(tokens.folder)
    for source in meta.get("sources", []):
        share = source["train_tokens"] / meta["train_tokens"]
        console.say(f"  {source['path']}: {share:.1%} of the tokens, in {source['train_documents']:,} documents")
        if source["ran_out"]:
            console.warn(f"{source['path']} ran out after {source['train_tokens'] + source['val_tokens']:,} tokens")
