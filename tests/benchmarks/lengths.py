"""Compares one student for all padded lengths with one for each, in a Flux pipeline whose T5 is flan-t5-base's."""

import argparse
import shutil
from pathlib import Path

import torch
from transformers import AutoTokenizer, T5EncoderModel

import tiny_pipelines
from benchmarks.common import scratch, write_recipe
from benchmarks.real_prompts import r2
from harness import run
from stillhouse import load_encoder
from stillhouse.corpus import bundled_prompts

TEACHER, LENGTHS = "google/flan-t5-base", (0, 77, 256)
MOST_TOKENS = 48  # of a prompt, so that all of them are padded at each length


def write_prompts(part, count, tokenizer):
    texts = [prompt.text for prompt in bundled_prompts.read(part) if prompt.text.isascii()]
    short = [text for text, ids in zip(texts, tokenizer(texts).input_ids, strict=True) if len(ids) <= MOST_TOKENS]
    chosen = [" ".join(text.split()) for text in short[:: len(short) // count][:count]]
    Path(f"{part}.txt").write_text("\n".join(chosen))
    return chosen


def train(student, length, varied, steps):
    pipeline = {"pipeline": "flux", "component": "text_encoder_2", "pipeline_args": {"max_sequence_length": length}}
    out = f"runs/{Path(student).name}-{length}-{varied}"
    data = {"sources": "train.txt", "val_size": 0, "bundled_prompts": False, "vary_padding": varied}
    recipe = write_recipe(
        task="distill_hidden",
        out=out,
        model={"name": student},
        teacher=pipeline if length else {"name": TEACHER},
        data=data,
        adapter={"layers": [-5, -3, -1], "width": 512, "attention_blocks": 0, "token_embeddings": 256},
        train={"steps": steps},
        log={"wandb": {"mode": "disabled"}},
    )
    run(recipe)
    return load_encoder(out)


@torch.no_grad()
def states(encoder, rows, length):
    """Of each prompt's own tokens, when it is padded as Flux pads it: with zeros, and no mask."""
    return [encoder(torch.tensor([row + [0] * (length - len(row))]))[0][0, : len(row)] for row in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("students", nargs="+")
    parser.add_argument("--prompts", type=int, default=1500)
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    with scratch():
        teacher, tokenizer = T5EncoderModel.from_pretrained(TEACHER), AutoTokenizer.from_pretrained(TEACHER)
        tiny_pipelines.save_text_parts("flux", "Flux")
        for part, folder in ((teacher, "flux/text_encoder_2"), (tokenizer, "flux/tokenizer_2")):
            shutil.rmtree(folder)
            part.save_pretrained(folder)
        write_prompts("train", arguments.prompts, tokenizer)
        rows = tokenizer(write_prompts("test", 48, tokenizer)).input_ids
        wanted = {length: states(teacher, rows, length) for length in LENGTHS}
        for student in arguments.students:
            for length, varied in [(LENGTHS[-1], True), *((length, False) for length in LENGTHS)]:
                encoder = train(student, length, varied, arguments.steps)
                scores = [f"{r2(states(encoder, rows, at), wanted[at]):.3f} at {at}" for at in LENGTHS]
                print(f"{student}, trained for {'all' if varied else length}: {', '.join(scores)}", flush=True)


if __name__ == "__main__":
    main()
