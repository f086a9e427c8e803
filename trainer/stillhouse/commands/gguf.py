"""`export --gguf`: a language model as one file for llama.cpp, and a Modelfile for Ollama."""

import re
from dataclasses import asdict
from pathlib import Path

from stillhouse import console
from stillhouse.corpus.chat.modelfile import Pieces, modelfile
from stillhouse.errors import UserError
from stillhouse.files import ownership
from stillhouse.models.to_gguf import k_quants
from stillhouse.models.to_gguf.architecture import Architecture
from stillhouse.models.to_gguf.vocabulary import Vocabulary
from stillhouse.models.to_gguf.writing import KINDS, Written, write_gguf
from stillhouse.tasks.base import Task
from stillhouse.tasks.causal_lm import CausalLm

MODELFILE = "Modelfile"
WAY_OUT = "move it, and run the command again"


def require_possible(task: Task, path: Path, kind: str) -> CausalLm:
    """All that can be refused before a weight is read."""
    if not isinstance(task, CausalLm):
        raise UserError(f"--gguf is for a language model, and this run's task is {task.recipe.task}")
    if not task.tokenizer:
        raise UserError("--gguf needs a tokenizer, and this run trained on token files that came without one")
    if task.vocab_map:
        raise UserError("a GGUF cannot hold model.vocab_map; start from a model that `stillhouse trim-vocab` wrote")
    architecture = Architecture.of(task.config)
    Vocabulary(task.generator, architecture.config.vocab_size, [])
    if kind not in KINDS:
        k_quants.require_program(kind)
    if ownership.is_theirs(path):
        raise ownership.refuse(path, WAY_OUT)
    return task


def convert(export: Path, path: Path, kind: str, chats: bool) -> Written:
    """`export` is a temporary folder with the model."""
    with ownership.rewriting(path, if_theirs="move") as draft:
        if kind in KINDS:
            return write_gguf(export, draft, kind, chats)
        written = write_gguf(export, export / "f16.gguf", "f16", chats)
        k_quants.quantize(export / "f16.gguf", draft, kind)
        return written


def write_modelfile(path: Path, written: Written) -> Path | None:
    """Beside the GGUF at `path`. There is none for a chat template that Ollama's would not follow."""
    words, file = written.vocabulary, path.with_name(MODELFILE)
    pieces = None
    if words.template:
        pieces = Pieces.of(words.template, words.tokens[words.bos_id] if words.adds_bos else "")
        if not pieces:
            console.warn(f"wrote no {MODELFILE}: the chat template does more than put fixed text around each message")
            return None
    stops = [words.tokenizer.decode([i]) for i in words.stop_ids] + words.stop_strings
    with ownership.rewriting(file, if_theirs="move") as draft:
        draft.write_bytes(modelfile(path.name, pieces, stops, asdict(written.sampling)).encode())
    return file


def say_how_to_run(path: Path, written: Written, for_ollama: Path | None) -> None:
    for difference in written.differences():
        console.warn(difference)
    words = written.vocabulary
    stops = [word for stop in words.stop_strings for word in ("-r", stop)]
    command = ["llama-cli", "-m", path, *stops] if words.template else ["llama-completion", "-m", path, "-p", "Once"]
    command += written.sampling.as_options()
    console.say(f"\nWrote {console.size(path.stat().st_size)}. In llama.cpp:\n  {console.typed(*command)}")
    if for_ollama:
        name = "-".join(re.findall(r"[a-z0-9]+", path.resolve().parent.name.lower()))[:80] or "stillhouse"
        console.say(f"In Ollama:\n  {console.typed('ollama', 'create', name, '-f', for_ollama)}\n  ollama run {name}")
    console.say()
