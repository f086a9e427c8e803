"""A real teacher's speed: resident, streamed within 1 GiB, read at three quarters of its depth, and its products alone.

The sides take turns on the same prompts, so that a machine whose speed drifts slows them alike.
"""

import argparse
import random

import torch
import torch.nn.functional as F

from benchmarks.common import absolute, now
from stillhouse.corpus.examples import Example
from stillhouse.engine.precision import native_precision
from stillhouse.models import locate, tower
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.recipe import schema
from stillhouse.targets.self_check import self_check
from stillhouse.targets.teacher import Teacher


def caching(folder, device, examples, layer=-1, **settings):
    teacher = Teacher(
        folder, schema.Teacher(name=str(folder), **settings), native_precision(device), device, None, [layer]
    )
    batching, _ = self_check(teacher, sorted(examples[:2], key=lambda example: len(example.ids)), 2**20)
    return teacher, lambda: teacher.targets(examples, batching)


@torch.no_grad()
def linear_layers(model, tokens):
    weights = [layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    inputs = {width: torch.randn(tokens, width).to(weights[0]) for width in {weight.shape[1] for weight in weights}}

    def run():
        for weight in weights:
            for rows in inputs[weight.shape[1]].split(2048):
                F.linear(rows, weight)

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=absolute)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--count", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    folder = locate.fetch_model(schema.Teacher(name=options.model))
    texts = random.Random(0).sample(options.prompts.read_text("utf-8").splitlines(), options.count)
    examples = [Example(torch.tensor(ids), "") for ids in load_tokenizer(folder)(texts).input_ids]
    tokens = sum(len(example.ids) for example in examples)

    whole, resident = caching(folder, device, examples)
    sides = {
        "resident": resident,
        "streamed": caching(folder, device, examples, max_memory="1GiB")[1],
        "three quarters": caching(folder, device, examples, 3 * tower.depth(whole.config) // 4)[1],
        "linear layers": linear_layers(whole.model, tokens),
    }
    for name in ("resident", "streamed"):  # a first shard also loads weights, and touches its memory for the first time
        sides[name]()
    seconds = dict.fromkeys(sides, 0.0)
    for name in list(sides) * options.rounds:
        started = now()
        sides[name]()
        seconds[name] += now() - started
    for name, spent in seconds.items():
        print(f"{name}: {options.rounds * tokens / spent:.0f} tokens/s, {seconds['resident'] / spent:.3f} of resident")


if __name__ == "__main__":
    main()
