"""The doctor's tiny models and recipes. Run as a module, it trains them on the CPU for comparison."""

import sys
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerFast

from stillhouse import console
from stillhouse.commands.train import train
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.text.bpe import train_bpe
from stillhouse.engine.meters import collecting_quickly
from stillhouse.files import bundled
from stillhouse.health.logbook import LOG
from stillhouse.health.step_files import read_rows
from stillhouse.models import loading
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.recipe.data import Data
from stillhouse.recipe.schema import Recipe
from stillhouse.recipe.teacher import Teacher
from stillhouse.tasks.lookup import built_in, parse_recipe

SOURCES = {
    "distill_hidden": "prompts.txt",
    "distill_logits": "chats.jsonl",
    "sft": "chats.jsonl",
    "pretrain": "text.txt",
}
TASKS = tuple(SOURCES)
STEPS, VOCABULARY, MAX_LEN = 8, 512, 192
LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "initializer_range": 0.1,
}
MODELS: dict[str, dict[str, Any]] = {
    "teacher": {"hidden_size": 96, "num_attention_heads": 6},
    "student": {},
    "with_dropout": {"attention_dropout": 0.1},
    "deep": {"num_hidden_layers": 30, "initializer_range": 0.02},  # as many layers as SmolLM2-135M
}


def write_models(folder: Path) -> None:
    """Random ones, with a tokenizer that is trained on the bundled samples."""
    texts = Data.model_validate(
        {"sources": [str(bundled.ROOT / "data" / name) for name in ("prompts.txt", "text.txt")]}
    )
    tokenizer = load_tokenizer(train_bpe(folder, Reader(texts, documents=True), VOCABULARY))
    for seed, (name, settings) in enumerate(MODELS.items()):
        torch.manual_seed(seed)
        write_model(folder / name, settings, tokenizer)


def write_model(folder: Path, settings: dict[str, Any], tokenizer: PreTrainedTokenizerFast) -> None:
    config = loading.new_config(LLAMA | settings, tokenizer, len(tokenizer), MAX_LEN)
    loading.new_causal_lm(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def sample_recipe(folder: Path, task: str, model: str, out: str, *overrides: str) -> Recipe:
    """`model` and `out` are names in `folder`."""
    tree: dict[str, Any] = {
        "task": task,
        "out": str(folder / out / task),
        "cache_dir": str(folder / "cache"),
        "model": {"name": str(folder / model)},
        "data": {"sources": str(bundled.ROOT / "data" / SOURCES[task]), "max_len": MAX_LEN, "val_size": 2},
        "train": {"steps": STEPS, "batch_tokens": 512},
        "optim": {"lr": 3e-3, "warmup_steps": 2},
        "log": {"every": STEPS // 2, "wandb": {"mode": "disabled"}},
    }
    if built_in()[task].model_construct(teacher=Teacher()).distils:
        tree["teacher"] = {"name": str(folder / "teacher")}
    if "adapter" in built_in()[task].model_fields:
        tree["data"]["limit"] = 128
        tree["adapter"] = {"width": 64, "dropout": 0.1 if model == "with_dropout" else 0}
    return parse_recipe(tree, overrides)


def steps_of(run_folder: Path) -> list[dict[str, Any]]:
    return [row for row in read_rows(run_folder / LOG) if "loss" in row]


def train_references(folder: Path) -> None:
    """In fp32, and with a cache of their own, so that the teacher's pass is compared too."""
    for task in TASKS:
        recipe = sample_recipe(folder, task, "student", "cpu", "train.precision=fp32", "teacher.precision=fp32")
        train(recipe.updated({"cache_dir": str(folder / "cpu-cache")}))


if __name__ == "__main__":
    console.quiet_libraries()
    with collecting_quickly():
        train_references(Path(sys.argv[1]))
