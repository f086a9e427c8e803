"""Steps of distill_logits from the cache, against the same steps and loss with the teacher run live."""

import argparse
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

from benchmarks.common import LARGE, SMALL, Enough, absolute, gsm8k, now, scratch, write_recipe
from harness import run
from stillhouse.corpus.sampler import Draw
from stillhouse.models import locate
from stillhouse.recipe.schema import HEAD_INPUT
from stillhouse.targets.teacher import Teacher
from stillhouse.training.step import Stepper


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=absolute)
    parser.add_argument("--steps", type=int, default=3, help="of each kind, in turns, after two of warm-up")
    options, teachers, spent = parser.parse_args(), [], {"cached": [], "live": []}

    def take(self, step, draws, *rest, take=Stepper.take):
        spec, read, started = self.task.recipe.teacher, Draw.read, now()
        if step > 2 + 2 * options.steps:
            raise Enough
        if step % 2:
            outcome = take(self, step, draws, *rest)
        else:
            teachers[:] = teachers or [
                Teacher(locate.fetch_model(spec), spec, spec.precision, self.ranks.device, None, [HEAD_INPUT])
            ]
            live = dict(
                zip(
                    (draw.row for draw in draws),
                    teachers[0].targets(list(map(read, draws)), replace(teachers[0].batching(), packed=True)),
                    strict=True,
                )
            )
            with patch.object(Draw, "read", lambda draw: replace(read(draw), y=live[draw.row]["y"])):
                outcome = take(self, step, draws, *rest)
        spent["cached" if step % 2 else "live"].append((now() - started, outcome.row["tokens"]))
        return outcome

    with scratch(), patch.object(Stepper, "take", take), suppress(Enough):
        data, train = gsm8k(options.gsm8k, val_size=0, limit=20), {"batch_tokens": 1024, "steps": 100}
        run(write_recipe(task="distill_logits", model={"name": SMALL}, teacher={"name": LARGE}, data=data, train=train))
    cached, live = (
        sum(tokens for _, tokens in steps[1:]) / sum(seconds for seconds, _ in steps[1:]) for steps in spent.values()
    )
    print(f"cached {cached:.0f} tokens/s, live {live:.0f}: {cached / live:.2f}x")


if __name__ == "__main__":
    main()
