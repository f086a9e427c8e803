"""Operations a step, over ten steps of an `sft` recipe, beside a plain loop's. Takes a recipe and overrides.

On a GPU a small model's step takes as long as launching them does. The last line is JSON.
"""

import json
import sys
from contextlib import suppress
from itertools import islice
from unittest.mock import patch

from benchmarks.common import Enough
from stillhouse import cli
from stillhouse.commands.doctor.plain_loop import plain_steps
from stillhouse.training.step import Stepper
from tracing import Operations

STEPS = 10  # one of them has the figures per rank and per layer


def per_step(counter):
    counts = counter.counts
    totals = {
        "operations": counts.total(),
        "attention calls": sum(n for name, n in counts.items() if "attention" in name and "backward" not in name),
        "sorting scatters": sum(n for name, n in counts.items() if "index_put" in name),
        "waits": counter.waits,
    }
    return {name: total / STEPS for name, total in totals.items()}


def main():
    found = {}

    def take(self, step, *rest, take=Stepper.take):
        if step == 1:  # it also makes the optimizer's state
            found.update(
                recipe=self.task.recipe.updated(self.shrinker.micro_batch.as_keys()),
                device=self.ranks.device,
                ours=Operations(self.ranks.device.type),
            )
            return take(self, step, *rest)
        if step > STEPS + 1:
            raise Enough
        with found["ours"]:
            return take(self, step, *rest)

    with patch.object(Stepper, "take", take), suppress(Enough):
        cli.execute([*sys.argv[1:], "data.val_size=0", "data.probes={}", "train.steps=100", "log.wandb.mode=disabled"])
    steps = plain_steps(found["recipe"], found["device"])
    next(steps)
    with Operations(found["device"].type) as plain:
        list(islice(steps, STEPS))
    print(json.dumps({"device": found["device"].type, "ours": per_step(found["ours"]), "plain": per_step(plain)}))


if __name__ == "__main__":
    main()
