"""The share of a step that goes to monitoring, at the default settings, when fine-tuning SmolLM2-135M."""

import argparse
from contextlib import ExitStack, suppress
from unittest.mock import patch

from benchmarks.common import SMALL, Enough, absolute, gsm8k, now, scratch, write_recipe
from harness import run
from stillhouse.health import gradients
from stillhouse.health.updates import UpdateSample
from stillhouse.training.loop import Loop
from stillhouse.training.step import Stepper

# The hooks use GradientSums directly. All else goes through the others, including the norm that clipping needs
# anyway.
PARTS = [
    (gradients.GradientSums, "add"),
    (gradients.GradientSums, "flush"),
    (Stepper, "_exchange"),
    (Stepper, "_layer_metrics"),
    (UpdateSample, "__init__"),
    (Stepper, "_watch"),
    (Loop, "_record"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=absolute)
    parser.add_argument("--steps", type=int, default=10, help="a multiple of log.every")
    options = parser.parse_args()
    spent, running, marks = [], [], []

    def timed(function):
        def wrapper(*arguments):
            if running:
                return function(*arguments)
            running.append(now())
            result = function(*arguments)
            spent.append(now() - running.pop())
            return result

        return wrapper

    def take(self, step, *rest, take=Stepper.take):
        marks.append(now())
        if step > options.steps:
            raise Enough
        return take(self, step, *rest)

    with scratch(), ExitStack() as patches, suppress(Enough):
        for owner, name in PARTS:
            patches.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        patches.enter_context(patch.object(Stepper, "take", take))
        run(
            write_recipe(
                task="sft", model={"name": SMALL}, data=gsm8k(options.gsm8k, val_size=0), train={"batch_tokens": 2048}
            )
        )
    print(f"{1000 * sum(spent) / options.steps:.0f} ms a step, {sum(spent) / (marks[-1] - marks[0]):.2%} of it")


if __name__ == "__main__":
    main()
