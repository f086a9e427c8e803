"""A second `distill_hidden` run, at another learning rate, against the first. The teacher's cache is there for both."""

import argparse

from benchmarks.common import LARGE, SMALL, absolute, cost_of, scratch, write_recipe

SETTINGS = {"adapter": {"attention_blocks": 0}, "optim": {"lr": 1e-3, "warmup_steps": 10, "decay_steps": None}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=absolute)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with scratch():
        models = {"model": {"name": SMALL}, "teacher": {"name": LARGE}}
        recipe = write_recipe(task="distill_hidden", data={"sources": options.prompts}, **models, **SETTINGS)
        command = [recipe, *options.overrides]
        cost_of("cache", *command)
        first, _ = cost_of(*command, "out=first")
        second, _ = cost_of(*command, "out=second", "optim.lr=5e-4")
    print(f"first {first:.0f} s, second {second:.0f} s: {first / second:.2f}x")


if __name__ == "__main__":
    main()
