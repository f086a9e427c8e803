"""`plan`'s peak against the measured one. Takes a recipe and overrides, and runs under `accelerate launch -m` too."""

import sys
from contextlib import suppress
from unittest.mock import patch

import torch

from benchmarks.common import Enough
from benchmarks.peaks import Peak, WithoutProducts, existing_tensors
from stillhouse import cli, console
from stillhouse.engine.launch_config import offloads_optimizer
from stillhouse.training import memory
from stillhouse.training.step import Stepper


def on_the_device(stepper, draws):
    """Leaves out the host's part of an offload: all that outlives a step but the model and the buckets."""
    with WithoutProducts():
        stepper._accumulate(draws, None, 1.0)
    stepper.backend.discard_gradients()
    tracer = WithoutProducts(*existing_tensors())
    host = (
        tracer.now
        - WithoutProducts(*stepper.task.module.parameters(), stepper.backend.zero.temp_grad_buffer_for_gpu_offload).now
    )
    with tracer:
        stepper._accumulate(draws, None, 1.0)
    return tracer.peak - host


def main():
    found, meter = {}, Peak()

    def choose(self, room, longest, choose=memory.Estimate.choose):
        tokens, checkpointing = choose(self, room, longest)
        found["planned"] = self.peak(max(tokens, longest), checkpointing)
        return tokens, checkpointing

    def take(self, step, draws, *rest, take=Stepper.take):
        if offloads_optimizer() and not torch.cuda.is_available():
            found["measured"] = on_the_device(self, draws)
        elif step == 1:
            meter.start()
        elif step == 3:
            found["measured"] = meter.read()
        if "measured" in found:
            raise Enough
        return take(self, step, draws, *rest)

    with patch.object(memory.Estimate, "choose", choose), patch.object(Stepper, "take", take), suppress(Enough):
        cli.execute([*sys.argv[1:], "data.val_size=0", "data.probes={}", "train.steps=3", "log.wandb.mode=disabled"])
    console.say(
        f"planned {console.size(found['planned'])}, measured {console.size(found['measured'])}: "
        f"{found['planned'] / found['measured'] - 1:+.1%}"
    )


if __name__ == "__main__":
    main()
