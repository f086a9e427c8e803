"""Where one step's time goes, by operation. Takes a recipe and overrides."""

import sys
from contextlib import suppress
from unittest.mock import patch

import torch

from benchmarks.common import Enough
from stillhouse import cli
from stillhouse.training.step import Stepper


def profiled(self, step, *rest, take=Stepper.take):
    if step < 3:
        return take(self, step, *rest)
    with torch.profiler.profile() as profile:
        take(self, step, *rest)
    clock = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
    times = {event.key: getattr(event, clock) for event in profile.key_averages()}
    for name in sorted(times, key=times.get, reverse=True)[:10]:
        print(f"{times[name] / sum(times.values()):6.1%}  {name}")
    raise Enough


if __name__ == "__main__":
    with patch.object(Stepper, "take", profiled), suppress(Enough):
        cli.execute([*sys.argv[1:], "data.val_size=0", "data.probes={}", "train.steps=3", "log.wandb.mode=disabled"])
