"""Operations a step, over ten steps of a recipe, beside a plain loop's. Takes a recipe and overrides.

On a GPU a small model's step takes as long as launching them does. The last line is JSON.
"""

import json
import sys
from contextlib import suppress
from itertools import islice
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence

from benchmarks.common import Enough
from stillhouse import cli
from stillhouse.commands.doctor.plain_loop import plain_steps
from stillhouse.models import loading, locate
from stillhouse.models.modeling_stillhouse import pad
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


def plain_encoder_steps(task, device):
    """peft's LoRA on padded prompts, and one MLP from its layers to the cached targets."""
    recipe, sampler = task.recipe, task.sampler()
    student = loading.load_tower(locate.fetch_model(recipe.model), recipe.model, torch.float32)
    student = get_peft_model(student, LoraConfig(r=recipe.model.lora.rank, target_modules="all-linear"))
    inner, outer = student.config.hidden_size * len(recipe.adapter.layers), task.inputs.targets["width"]
    mlp = torch.nn.Sequential(torch.nn.Linear(inner, 512), torch.nn.GELU(), torch.nn.Linear(512, outer))
    weights = [weight for module in (student, mlp) for weight in module.to(device).parameters() if weight.requires_grad]
    optimizer, scaler = torch.optim.AdamW(weights, fused=True), torch.amp.GradScaler(device.type, 128)
    while True:
        examples = [draw.read() for draw in sampler.next_step()]
        ids, mask = (x.to(device) for x in pad([example.ids for example in examples], [0] * len(examples)))
        y = pad_sequence([example.y for example in examples], batch_first=True).to(device)
        with torch.autocast(device.type, torch.float16):
            states = student(input_ids=ids, attention_mask=mask, output_hidden_states=True).hidden_states
            found = mlp(torch.cat([states[layer] for layer in recipe.adapter.layers], -1))
        loss = ((found.float() - y).square().mean(-1) * mask).sum() / mask.sum()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield loss.item()


def main():
    found, waits = {}, []

    def take(self, step, *rest, take=Stepper.take):
        if step == 1:  # it also makes the optimizer's state
            found.update(stepper=self, ours=Operations(self.ranks.device.type))
            return take(self, step, *rest)
        if step > STEPS + 1:
            raise Enough
        with found["ours"] as ours:
            before, outcome = ours.waits, take(self, step, *rest)
        waits.append(ours.waits - before)
        return outcome

    with patch.object(Stepper, "take", take), suppress(Enough):
        cli.execute([*sys.argv[1:], "data.val_size=0", "data.probes={}", "train.steps=100", "log.wandb.mode=disabled"])
    stepper = found["stepper"]
    recipe, device = stepper.task.recipe.updated(stepper.shrinker.micro_batch.as_keys()), stepper.ranks.device
    steps = plain_encoder_steps(stepper.task, device) if recipe.distils else plain_steps(recipe, device)
    next(steps)
    with Operations(device.type) as plain:
        list(islice(steps, STEPS))
    ours = per_step(found["ours"]) | {"waits in an ordinary step": sorted(waits)[-2]}
    print(json.dumps({"device": device.type, "ours": ours, "plain": per_step(plain)}))


if __name__ == "__main__":
    main()
