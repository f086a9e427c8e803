"""Whether distillation helps: two comparisons, each at equal data and steps. Each run prints one line."""

import argparse
import json
import time
from contextlib import chdir
from pathlib import Path

from benchmarks.common import LARGE, absolute, write_recipe
from harness import folder_from, run, summary

TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 3,
    "tie_word_embeddings": True,
}
MARGIN = 400_000  # characters left out at each end of the book, with its contents and licence
TRAIN_CHARACTERS, HELD_CHARACTERS = 400_000, 20_000
TRAIN_CHATS, HELD_CHATS = 192, 32


def train(out, recipe, *overrides):
    """The summary of a recipe's run. A run that is already in `out` is not trained again."""
    file = write_recipe(f"{out}.yaml", **recipe) if isinstance(recipe, dict) else recipe
    with open(f"{out}.log", "a") as log:
        log.write(run(file, f"out={out}", "log.wandb.mode=disabled", "checkpoint.every=0", *overrides))
    return summary(out)


def show(name, val, *keys):
    print(
        f"{time.strftime('%X')} {name}:", ", ".join(f"{key} {val[key]:.4f}" for key in keys if key in val), flush=True
    )


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def text(book, seed):
    """A small Llama from scratch, with and without distilgpt2 as its teacher."""
    middle = book.read_text("utf-8-sig")[MARGIN:-MARGIN]
    data = {
        "sources": write_lines("text.jsonl", [{"text": middle[:TRAIN_CHARACTERS]}]),
        "validation": write_lines("held_text.jsonl", [{"text": middle[-HELD_CHARACTERS:]}]),
        "max_len": 128,
    }
    shared = {
        "seed": seed,
        "model": {"config": TINY_LLAMA, "tokenizer": "distilgpt2"},
        "data": data,
        "train": {"steps": 450, "batch_tokens": 512, "eval_every": 0},
        "optim": {"lr": 3e-3, "warmup_steps": 30, "weight_decay": 0.1},
    }
    result = train(f"text-pretrain-{seed}", shared | {"task": "pretrain"})
    show(f"pretrain, seed {seed}", result["val"] | result["health"], "loss", "step_ms_mean")
    for storage in ("bf16", "sampled"):
        teacher = {"name": "distilgpt2", "storage": storage}
        recipe = shared | {"task": "distill_logits", "teacher": teacher, "distill": {"data": "text", "ce_weight": 0.5}}
        result = train(out := f"text-{storage}-{seed}", recipe)
        if storage == "sampled":  # both are judged by the teacher's whole distribution
            exact = folder_from("eval", out, "teacher.storage=bf16", f"data.validation={data['validation']}")
            result |= json.loads(exact.read_text("utf-8"))
        show(f"{storage} cache, seed {seed}", result["val"] | result["health"], "cross_entropy", "kl", "step_ms_mean")


def chats(gsm8k, seed):
    """distilgpt2 on GSM8K's answers, with and without a teacher of another family."""
    records = [json.loads(line) for line in gsm8k.read_text("utf-8").splitlines()]
    pairs = [{"prompt": record["question"], "completion": record["answer"]} for record in records]
    data = {
        "sources": write_lines("chats.jsonl", pairs[:TRAIN_CHATS]),
        "validation": write_lines("held_chats.jsonl", pairs[-HELD_CHATS:]),
        "max_len": 640,
    }
    shared = {
        "seed": seed,
        "model": {"name": "distilgpt2"},
        "data": data,
        "train": {"epochs": 1, "batch_tokens": 1024, "eval_every": 0},
        "optim": {"lr": 3e-4},
    }
    result = train(f"chats-sft-{seed}", shared | {"task": "sft"})
    show("before", result["val_at_start"], "bits_per_byte")
    show(f"sft, seed {seed}", result["val"], "bits_per_byte")
    recipe = shared | {"task": "distill_logits", "teacher": {"name": LARGE}, "distill": {"ce_weight": 0.5}}
    show(f"distilled, seed {seed}", train(f"chats-distilled-{seed}", recipe)["val"], "bits_per_byte", "kl", "matched")


def main():
    comparisons = {comparison.__name__: comparison for comparison in (text, chats)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=comparisons)
    parser.add_argument("data", type=absolute, help="War and Peace for text, and else GSM8K")
    parser.add_argument("folder", type=Path, help="where the runs are kept, so that a stopped comparison goes on")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with chdir(options.folder):
        for seed in options.seeds:
            comparisons[options.comparison](options.data, seed)


if __name__ == "__main__":
    main()
