"""`chat`: talking to a run's model. Only its answers go to stdout, and its reasoning to stderr."""

import io
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from stillhouse import console
from stillhouse.commands.export import export_checkpoint
from stillhouse.corpus.chat.conversation import Conversation
from stillhouse.corpus.chat.generation import TextGenerator
from stillhouse.corpus.readers.formats import SURROGATE
from stillhouse.engine import process
from stillhouse.engine.checkpoints import Checkpoint, Checkpoints
from stillhouse.engine.meters import giving_memory_back
from stillhouse.engine.precision import DTYPES, native_precision
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.models import loading, own_code
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.models.vocab.vocab_map import FILE_NAME, VocabMap
from stillhouse.recipe.data import Data
from stillhouse.recipe.loading import read_recipe_file
from stillhouse.recipe.model import Pretrained
from stillhouse.recipe.roles import CHATS, PROMPTS
from stillhouse.recipe.schema import Recipe, Train
from stillhouse.tasks.inputs import GENERATION_CONFIG
from stillhouse.training import results
from stillhouse.training.stored_recipe import parse_stored, recipe_of

NOT_A_LANGUAGE_MODEL = "{} is a text encoder, which writes no text; `stillhouse eval` shows how close it is"
NOT_UTF_8 = "the input is not UTF-8; save it as UTF-8, or pipe it through iconv"


def chat(
    run: Path,
    name: str | None,
    system: str | None,
    max_tokens: int,
    temperature: float | None,
    whole: bool,
    trusted: bool,
) -> None:
    console.use_stderr()
    model, recipe = _find(run, name, trusted)
    if recipe and recipe.data_kind == PROMPTS:
        raise UserError(NOT_A_LANGUAGE_MODEL.format(run))
    device = Ranks().device
    with tempfile.TemporaryDirectory() as scratch, process.settings(Train(deterministic=False), device):
        if isinstance(model, Checkpoint):
            console.say(f"Using the checkpoint of step {model.step:,}")
            export_checkpoint(model, Path(scratch, "model"), trusted)
            model = Path(scratch, "model")
        opened = partial(_open, model, recipe, system, trusted, device)
        # The weights are mapped from their files, which Windows would then not delete.
        giving_memory_back(lambda: _talk(opened(), whole, max_tokens, temperature))


def _talk(conversation: Conversation, whole: bool, max_tokens: int, temperature: float | None) -> None:
    for message in _messages(whole):
        try:
            conversation.reply(message, max_tokens, temperature, console.stream, console.aside)
        except (KeyboardInterrupt, UserError) as error:
            if not sys.stdin.isatty():
                raise
            console.stream(str(error))  # at a terminal, that ends only this answer
        console.stream("\n")


def _find(run: Path, name: str | None, trusted: bool) -> tuple[Path | Checkpoint, Recipe | None]:
    """An export, or else a checkpoint; and the recipe, unless the export has been taken out of its run."""
    export = next((folder for folder in (run / "model", run) if (folder / GENERATION_CONFIG).is_file()), None)
    if (run / "adapter.safetensors").is_file() or (run / "modeling_stillhouse.py").is_file():
        raise UserError(NOT_A_LANGUAGE_MODEL.format(run))
    if name or not export:
        checkpoint = results.named_checkpoint(run, name)
        return checkpoint, recipe_of(checkpoint, (), trusted, loads=())
    home = export.resolve().parent
    if checkpoints := Checkpoints(home).all():
        return export, recipe_of(checkpoints[-1], (), trusted, loads=())
    if (home / "summary.json").is_file():
        return export, parse_stored(read_recipe_file(home / "recipe.yaml"), (), home, trusted)
    return export, None


def _open(folder: Path, recipe: Recipe | None, system: str | None, trusted: bool, device: torch.device) -> Conversation:
    if not (folder / "tokenizer.json").is_file():
        raise UserError("the export has no tokenizer to read your text with, as after training on token files")
    own_code.require_trust(folder, trusted)
    spec = Pretrained(name=str(folder), trust_remote_code=recipe.model.trust_remote_code if recipe else trusted)
    tokenizer = load_tokenizer(folder, trust_remote_code=spec.trust_remote_code)
    map_file = folder / FILE_NAME
    # A folder from trim-vocab has a map too, but its tokenizer gives the new ids already.
    needs_map = map_file.is_file() and len(storage.read_json(map_file, dict[str, int])) < len(tokenizer)
    vocab_map = VocabMap(map_file, tokenizer) if needs_map else None
    chats = recipe.data_kind == CHATS if recipe else bool(tokenizer.chat_template)
    if system and not chats:
        raise UserError("this model continues text, so it takes no --system")

    dtype = torch.float32 if device.type == "cpu" else DTYPES[native_precision(device)]
    model = loading.load_exported_lm(folder, spec, recipe.model if recipe else None, dtype, device)
    return Conversation(model, TextGenerator(tokenizer, vocab_map, chats), recipe.data if recipe else Data(), system)


def _messages(whole: bool) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    for text in [sys.stdin.read()] if whole else _typed_lines() if sys.stdin.isatty() else sys.stdin:
        if SURROGATE.search(text):  # how Python keeps the bytes that it could not decode
            raise UserError(NOT_UTF_8)
        if text := text.removeprefix("\ufeff").strip():
            yield text


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Windows has none, and its console has editing keys of its own
        import readline  # noqa: F401  # importing it gives `input` its editing keys

    console.say("Ctrl-C stops an answer. At the prompt, it leaves.")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> ")
    console.say()
