"""SmolLM2-360M answers GSM8K's questions: `generate` against transformers' sampling of one prompt at a time."""

import argparse
import json
import re
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import LARGE, absolute, now, scratch, write_recipe
from harness import run
from stillhouse.engine.precision import DTYPES, native_precision

PROMPTS, SINGLES, MAX_TOKENS = 64, 6, 128


def ours(questions):
    """Tokens a second, over the whole command."""
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": question}) + "\n" for question in questions))
    models = {"model": {"name": LARGE}, "teacher": {"name": LARGE}}
    recipe = write_recipe(task="sft", **models, answers={"max_tokens": MAX_TOKENS}, data={"sources": "prompts.jsonl"})
    started = now()
    tokens = re.search(r"answers have ([\d,]+) tokens", run("generate", recipe))[1]
    return int(tokens.replace(",", "")) / (now() - started)


def one_at_a_time(questions):
    """Tokens a second, without loading."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = AutoModelForCausalLM.from_pretrained(LARGE, dtype=DTYPES[native_precision(device)]).to(device)
    tokenizer, tokens, started = AutoTokenizer.from_pretrained(LARGE), 0, now()
    torch.manual_seed(0)
    for question in questions:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
        ids = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=True, top_k=0)
        tokens += ids.shape[1] - inputs["input_ids"].shape[1]
    return tokens / (now() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=absolute)
    questions = [
        json.loads(line)["question"] for line in parser.parse_args().gsm8k.read_text("utf-8").splitlines()[:PROMPTS]
    ]
    with scratch():
        single, batched = one_at_a_time(questions[:SINGLES]), ours(questions)
    print(f"{batched:.1f} tokens/s against {single:.1f}: {batched / single:.1f}x")


if __name__ == "__main__":
    main()
