"""SmolLM2-360M as a teacher: the speed of caching, and the cost of int8."""

import argparse
import random
from pathlib import Path

import torch

from benchmarks.common import LARGE, absolute, now, scratch
from stillhouse.corpus.examples import Example
from stillhouse.engine.precision import native_precision
from stillhouse.models import locate
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.recipe import schema
from stillhouse.targets.self_check import self_check
from stillhouse.targets.shard import Shard, write_shard
from stillhouse.targets.teacher import Teacher

SHARD, SINGLES = 512, 64


def tokens_per_second(examples, work):
    started = now()
    result = work(examples)
    return sum(len(example.ids) for example in examples) / (now() - started), result


def states(teacher, examples, batching):
    return [targets["y"] for targets in teacher.targets(examples, batching)]


def store(name, examples, targets, kind):
    error, rows = write_shard(Path(name), examples, [{"y": y} for y in targets], kind)
    shard = Shard(Path(name))
    return error / rows, Path(name).stat().st_size, [shard.example(i)[1]["y"].float() for i in range(len(examples))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=absolute)
    texts = random.Random(0).sample(parser.parse_args().prompts.read_text("utf-8").splitlines(), SHARD)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    spec, precision = schema.Teacher(name=LARGE), native_precision(device)
    folder = locate.fetch_model(spec)
    examples = [Example(torch.tensor(ids), "") for ids in load_tokenizer(folder)(texts).input_ids]
    teacher = Teacher(folder, spec, precision, device, None, spec.layers)
    batching, _ = self_check(teacher, sorted(examples[:8], key=lambda example: len(example.ids)), 2**20)

    with scratch(), torch.no_grad():
        batched, targets = tokens_per_second(examples, lambda batch: states(teacher, batch, batching))
        single, _ = tokens_per_second(
            examples[:SINGLES],
            lambda batch: [teacher.model(e.ids[None].to(device)).last_hidden_state.cpu() for e in batch],
        )
        print(f"{precision}: {batched:.0f} tokens/s, {batched / single:.2f}x one prompt per forward")

        error, size, decoded = store("int8", examples, targets, "int8")
        head = teacher.model.embed_tokens.weight.float().cpu()  # tied
        exact, rounded = ((torch.cat(rows[:128]).float() @ head.T).log_softmax(1) for rows in (targets, decoded))
        kl = (exact.exp() * (exact - rounded)).sum(1).mean()
        print(
            f"int8: {size / store('bf16', examples, targets, 'bf16')[1]:.3f} of bf16's bytes, error {error:.2%}, "
            f"mean KL {kl:.1e}"
        )

        few = examples[:128]
        middle = states(Teacher(folder, spec, precision, device, None, [16]), few, batching)
        error, _, decoded = store("middle", few, middle, "int8")
        first = max(
            float((ours[0] - theirs[0]).norm() / theirs[0].norm()) for ours, theirs in zip(decoded, middle, strict=True)
        )
        print(f"int8 at layer 16: error {error:.2%}, and at most {first:.2%} on first tokens")


if __name__ == "__main__":
    main()
