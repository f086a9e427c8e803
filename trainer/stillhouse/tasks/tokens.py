"""The first stage: sources to tokens."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillhouse import console, storage
from stillhouse.corpus import windows
from stillhouse.corpus.bpe import train_bpe
from stillhouse.corpus.examples import Corpus
from stillhouse.corpus.files import find_files
from stillhouse.corpus.prompts import prompt_entries
from stillhouse.corpus.records import Reader
from stillhouse.corpus.store import TokenStore, open_store
from stillhouse.corpus.supervised import SupervisedEntries
from stillhouse.corpus.template import choose_template
from stillhouse.corpus.token_files import prepare_token_files
from stillhouse.errors import UserError
from stillhouse.models import loading, locate
from stillhouse.models.tokenizer import PromptFormat, load_tokenizer
from stillhouse.models.vocab_map import VocabMap
from stillhouse.recipe import Pretrained, Recipe
from stillhouse.targets.identity import DATA_KEYS, reading


@dataclass
class Tokens:
    folder: Path
    corpus: Corpus
    tokenizer: Any  # None for token files that came without one
    store: TokenStore | None = None
    tokenizer_mark: str | None = None  # None for ready-made token files


Marked = tuple[Any, str]  # a tokenizer and its fingerprint


def first_reader(recipe: Recipe) -> Pretrained:
    """The model whose tokenizer and context the data has to suit."""
    return recipe.teacher if recipe.distils else recipe.model


def config_of(spec: Pretrained) -> Any:
    return loading.load_config(locate.fetch_model(spec, weights=False), spec)


def open_tokenizer(recipe: Recipe, spec: Pretrained, place: Path | None = None) -> Marked:
    """The tokenizer as the recipe sets it up, and its fingerprint."""
    place = place or locate.fetch_tokenizer(spec)
    special = recipe.model.special_tokens if spec is recipe.model else {}
    tokenizer = load_tokenizer(place, special, spec.trust_remote_code)
    if reading(recipe) == "chats":
        choose_template(tokenizer, recipe.data.chat_template)
    return tokenizer, storage.fingerprint([locate.tokenizer_fingerprint(place), special, tokenizer.chat_template])


def fit_max_len(recipe: Recipe) -> None:
    spec, settings = first_reader(recipe), recipe.model.config or {}
    if spec.name:
        context = loading.context_length(config_of(spec))
    else:
        context = settings.get("max_position_embeddings") or settings.get("n_positions")
    if context and recipe.data.max_len > context:
        if recipe.given("data.max_len"):
            raise UserError(
                f"data.max_len is {recipe.data.max_len}, "
                f"but {spec.name or 'the model'} reads at most {context} tokens; lower it"
            )
        recipe.data.max_len = context


def check_ids(corpus: Corpus, config: Any, whose: str) -> None:
    """Refuses ids beyond the embedding. `largest_id` is only a bound, so the examples have the last word."""
    if corpus.largest_id < (rows := config.get_text_config().vocab_size):
        return
    for example in (part[i] for part in corpus.splits.values() for i in range(len(part))):
        if (largest := int(example.ids.max())) >= rows:
            raise UserError(
                f"{example.source}: token id {largest} is beyond the {rows:,} rows of {whose}'s embedding; "
                "the tokenizer is another model's, vocab_size is too small, "
                "or a trimmed model lacks its right model.vocab_map"
            )


def prepare_tokens(recipe: Recipe, own: Marked | None = None) -> Tokens:
    """`own` is a tokenizer that the run has kept, to use in place of the recipe's."""
    if not recipe.data.sources:
        raise UserError("data.sources is missing, so there is nothing to tokenise")
    if not windows.holds_token_files(recipe.data):
        for source in recipe.data.sources:  # a wrong path is reported before anything is downloaded
            if len(files := find_files(source)) > 1:
                console.say(
                    f"{source.path}: {len(files):,} files "
                    f"({', '.join(file.name for file in files[:6])}{', ...' * (len(files) > 6)})"
                )
    for key in _unused_keys(recipe):
        console.warn(f"{key} has no effect on task: {recipe.task}")
    fit_max_len(recipe)
    tokens = tokenise(recipe, own)
    _describe(tokens)
    return tokens


def _unused_keys(recipe: Recipe) -> list[str]:
    """Those of other tasks that are not at their defaults."""
    used = {*DATA_KEYS[reading(recipe)], "probes", *["special_rate"] * (recipe.task == "distill_hidden")}
    changed = recipe.model_dump(exclude_defaults=True)
    keys = [f"data.{key}" for key in changed.get("data", {}) if key not in {"sources", *used}]
    for section, task in (("adapter", "distill_hidden"), ("distill", "distill_logits")):
        keys += [f"{section}.{key}" for key in changed.get(section, {}) if recipe.task != task]
    return keys


def tokenise(recipe: Recipe, own: Marked | None = None) -> Tokens:
    data, kind = recipe.data, reading(recipe)
    if kind == "text":
        return _text(recipe, own)
    if windows.holds_token_files(data):
        raise UserError(
            f"{data.sources[0].path} holds token files, which are for task: pretrain, "
            "or distill_logits with distill.data: text"
        )
    reader = Reader(data, documents=kind == "chats")
    tokenizer, mark = own or open_tokenizer(recipe, first_reader(recipe))
    identity = {"reading": kind, "sources": reader.fingerprint(), "tokenizer": mark} | data.model_dump(
        include={*DATA_KEYS[kind]} - {"chat_template"}
    )
    if kind == "prompts":
        prompts = PromptFormat(tokenizer, data.template, data.max_len, recipe.teacher.padding)
        store = open_store(
            Path(recipe.cache_dir),
            identity | {"padding": prompts.padding},
            reader,
            data,
            lambda: prompt_entries(reader, data, prompts),
        )
        return Tokens(store.folder, store.corpus(), tokenizer, store, mark)
    remap = None
    if recipe.task == "sft" and recipe.model.vocab_map:
        remap = VocabMap(recipe.model.vocab_map, tokenizer).pieces
        identity["vocab_map"] = storage.digest(Path(recipe.model.vocab_map))
    store = open_store(
        Path(recipe.cache_dir), identity, reader, data, lambda: SupervisedEntries(reader, data, tokenizer, remap)
    )
    return Tokens(store.folder, store.corpus(), tokenizer, store, mark)


def _text(recipe: Recipe, own: Marked | None) -> Tokens:
    data, spec, cache_dir = recipe.data, first_reader(recipe), Path(recipe.cache_dir)
    if windows.holds_token_files(data):
        return _ready_made(recipe, spec, Path(data.sources[0].path))
    if recipe.model.bpe_size and not own:
        own = open_tokenizer(recipe, spec, train_bpe(cache_dir, Reader(data, documents=True), recipe.model.bpe_size))
    tokenizer, mark = own or open_tokenizer(recipe, spec)
    if tokenizer.bos_token_id is None and tokenizer.eos_token_id is None:
        console.warn(
            "the tokenizer has no BOS or EOS, so documents run into each other; name them in model.special_tokens"
        )
    folder = prepare_token_files(cache_dir, Reader(data, documents=True), data, tokenizer, mark)
    return Tokens(folder, windows.open_token_files(folder, data, len(tokenizer)), tokenizer, tokenizer_mark=mark)


def _ready_made(recipe: Recipe, spec: Pretrained, folder: Path) -> Tokens:
    sealed = (folder / storage.MANIFEST).is_file() and ((folder / "tokenizer").is_dir() or windows.read_meta(folder))
    if sealed and (problem := storage.damage(folder)):
        raise UserError(f"{folder} is damaged ({problem}); copy it again, or name the text as the source instead")
    named = spec.tokenizer or (spec.name and locate.find_tokenizer(spec))
    tokenizer = open_tokenizer(recipe, spec)[0] if named else None
    if windows.read_meta(folder) and (folder / "tokenizer").is_dir():
        theirs = load_tokenizer(folder / "tokenizer")
        if tokenizer and tokenizer.get_vocab() != theirs.get_vocab():
            raise UserError(
                f"{folder} was made with another tokenizer than that of {spec.tokenizer or spec.name}; "
                "name the text as the source instead"
            )
        tokenizer = tokenizer or theirs
    stated = (
        config_of(spec).get_text_config().vocab_size if spec.name else (recipe.model.config or {}).get("vocab_size")
    )
    return Tokens(
        folder, windows.open_token_files(folder, recipe.data, len(tokenizer) if tokenizer else stated), tokenizer
    )


def _describe(tokens: Tokens) -> None:
    corpus = tokens.corpus
    train, val = (len(corpus.splits[split]) for split in ("train", "val"))
    console.say(
        f"Data: {train:,} {'examples' if tokens.store else 'windows'} with {corpus.train_tokens:,} tokens to "
        f"train on, {val:,} to validate on"
    )
    if tokens.store:
        for reason, count in tokens.store.meta["counts"].items():
            console.say(f"  {count:,} {reason}")
        return
    meta = windows.read_meta(tokens.folder)
    for source in meta.get("sources", []):
        share = source["train_tokens"] / meta["train_tokens"]
        console.say(f"  {source['path']}: {share:.1%} of the tokens, in {source['train_documents']:,} documents")
        if source["ran_out"]:
            console.warn(f"{source['path']} ran out after {source['train_tokens'] + source['val_tokens']:,} tokens")
