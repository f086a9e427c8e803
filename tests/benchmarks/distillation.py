"""Whether distillation helps: three comparisons, each at equal data and steps. Each run prints one line."""

import argparse
import json
import time
from contextlib import chdir
from pathlib import Path

from benchmarks.common import LARGE, SMALL, absolute, write_recipe
from harness import run, summary

QUIET = {"log": {"wandb": {"mode": "disabled"}}, "checkpoint": {"every": 0}}
TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 3,
    "tie_word_embeddings": True,
}
MARGIN = 400_000  # characters left out at each end of the book, with its contents and licence
TRAIN_CHARACTERS, HELD_CHARACTERS = 400_000, 40_000
TRAIN_CHATS, HELD_CHATS = 500, 64
TRAIN_PROMPTS, HELD_PROMPTS, ANSWER_TOKENS = 256, 64, 128


def train(out, recipe, *overrides):
    """The run's summary. A run that is already in `out` is not trained again."""
    run(write_recipe(f"{out}.yaml", **QUIET, **recipe, out=out), *overrides)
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
        "train": {"steps": 450, "batch_tokens": 1024, "eval_every": 150},
        "optim": {"lr": 3e-3, "warmup_steps": 30, "weight_decay": 0.1},
    }
    show(f"pretrain, seed {seed}", train(f"text-pretrain-{seed}", shared | {"task": "pretrain"})["val"], "loss")
    for storage in ("bf16", "sampled"):
        teacher = {"name": "distilgpt2", "storage": storage}
        recipe = shared | {"task": "distill_logits", "teacher": teacher, "distill": {"data": "text", "ce_weight": 0.5}}
        show(f"{storage} cache, seed {seed}", train(f"text-{storage}-{seed}", recipe)["val"], "cross_entropy", "kl")


def chats(gsm8k, seed):
    """distilgpt2 on GSM8K's answers, with and without a teacher of another family."""
    records = [json.loads(line) for line in gsm8k.read_text().splitlines()]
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
        "train": {"epochs": 2, "batch_tokens": 2048, "eval_every": 0},
        "optim": {"lr": 3e-4},
    }
    result = train(f"chats-sft-{seed}", shared | {"task": "sft"})
    show("before", result["val_at_start"], "bits_per_byte")
    show(f"sft, seed {seed}", result["val"], "bits_per_byte")
    for weight in (0.5, 0.0):
        recipe = shared | {"task": "distill_logits", "teacher": {"name": LARGE}, "distill": {"ce_weight": weight}}
        val = train(f"chats-distilled-{weight}-{seed}", recipe)["val"]
        show(f"distilled with ce_weight {weight}, seed {seed}", val, "bits_per_byte", "kl", "matched")


def prompts(gsm8k, seed):
    """SmolLM2-135M on bare questions: a round on the teacher's answers, and then one of either kind."""
    questions = [{"prompt": json.loads(line)["question"]} for line in gsm8k.read_text().splitlines()]
    trained, held = write_lines("asked.jsonl", questions[:TRAIN_PROMPTS]), questions[-HELD_PROMPTS:]

    def recipe(student, by, data):
        return {
            "task": "distill_logits",
            "seed": seed,
            "model": {"name": student},
            "teacher": {"name": LARGE},
            "answers": {"by": by, "max_tokens": ANSWER_TOKENS, "seed": seed},
            "data": data | {"max_len": 512},
            "distill": {"divergence": "reverse_kl" if by == "student" else "forward_kl"},
            "train": {"epochs": 1, "batch_tokens": 1024, "eval_every": 0},
            "optim": {"lr": 1e-4, "warmup_steps": 5},
        }

    def judge(name, student):
        """A run's first validation is of its starting weights, here on that model's own answers to new questions."""
        data = {"sources": write_lines("one.jsonl", questions[:1]), "validation": write_lines("held.jsonl", held)}
        val = train(f"judge-{name}-{seed}", recipe(student, "student", data))["val_at_start"]
        show(f"{name}, seed {seed} (loss is the reverse KL)", val, "loss", "kl", "top1")

    judge("before", SMALL)
    first = f"prompts-first-{seed}/model"
    for name, student, by in [
        ("first", SMALL, "teacher"),
        ("on-policy", first, "student"),
        ("again", first, "teacher"),
    ]:
        train(f"prompts-{name}-{seed}", recipe(student, by, {"sources": trained, "val_size": 0}))
        judge(name, f"prompts-{name}-{seed}/model")


def main():
    comparisons = {comparison.__name__: comparison for comparison in (text, chats, prompts)}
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
