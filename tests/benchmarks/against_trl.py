"""Fine-tuning SmolLM2-135M on GSM8K at 2,048 tokens a step: tokens per second or peak memory, beside TRL's."""

import argparse
import json
import sys
from contextlib import suppress
from unittest.mock import patch

from benchmarks.common import SMALL, Enough, absolute, gsm8k, in_turns, now, scratch, take_turns, write_recipe

WARM_UP, EXAMPLES = 3, 400
PACKED = {"packing": True, "max_length": 512, "gradient_checkpointing": False}
TRL = {
    "trl-defaults": {"per_device_train_batch_size": 10},  # ten chats come to 2,048 tokens
    "trl-packed": PACKED | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
    "trl-wrapped": PACKED | {"per_device_train_batch_size": 4, "packing_strategy": "wrapped"},
}
TRL["trl-compiled"] = TRL["trl-wrapped"] | {"torch_compile": True}
OURS = {
    "ours": [],
    "ours-compiled": ["train.compile=true"],
    "ours-lean": ["train.micro_batch_tokens=512"],
    "ours-8bit": ["train.micro_batch_tokens=512", "optim.name=adamw_8bit"],
    "ours-checkpointed": ["train.gradient_checkpointing=true", "optim.name=adamw_8bit"],
}


class Meter:
    """Reports after each step, and then waits for its turn."""

    def __init__(self, options):
        from benchmarks.peaks import Peak

        self.peak, self.steps = Peak() if options.memory else None, 0

    def begin(self):
        if self.peak and not self.steps:
            self.peak.start()
        self.tokens, self.started = 0, now()

    def end_step(self):
        self.steps += 1
        if not self.peak:
            take_turns([self.tokens, now() - self.started])
        elif self.steps == 2:
            take_turns(self.peak.read() / 2**30)
        self.begin()


def ours(options, meter):
    from harness import run
    from stillhouse.training.step import Stepper

    def measured(self, step, draws, *rest, take=Stepper.take):
        meter.begin() if step == 1 else meter.end_step()
        meter.tokens += sum(draw.size for draw in draws)
        outcome = take(self, step, draws, *rest)
        assert not outcome.row["skipped"]
        return outcome

    model = {"name": SMALL, "lora": {"rank": 16} if options.lora else None}
    train = {"steps": 100, "batch_tokens": 2048, "precision": options.precision}
    with patch.object(Stepper, "take", measured):
        run(
            write_recipe(task="sft", model=model, data=gsm8k(options.gsm8k, val_size=0, limit=EXAMPLES), train=train),
            *OURS[options.side],
        )


def trl(options, meter):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Counting(SFTTrainer):
        def training_step(self, model, inputs, *rest, **named):
            meter.tokens += (
                int(inputs["attention_mask"].sum()) if "attention_mask" in inputs else inputs["input_ids"].numel()
            )
            return super().training_step(model, inputs, *rest, **named)

    class Marking(TrainerCallback):
        def on_train_begin(self, *_, **__):
            meter.begin()

        def on_step_end(self, *_, **__):
            meter.end_step()

    records = map(json.loads, options.gsm8k.read_text("utf-8").splitlines()[:EXAMPLES])
    rows = [
        {
            "prompt": [{"role": "user", "content": r["question"]}],
            "completion": [{"role": "assistant", "content": r["answer"]}],
        }
        for r in records
    ]
    numerics = {name: options.precision == name for name in ("bf16", "fp16")} | {
        "model_init_kwargs": {"dtype": torch.float32}
    }
    settings = SFTConfig(
        "run",
        max_steps=100,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        disable_tqdm=True,
        **numerics,
        **TRL[options.side],
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM") if options.lora else None
    Counting(SMALL, settings, train_dataset=Dataset.from_list(rows), peft_config=lora, callbacks=[Marking()]).train()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=absolute)
    parser.add_argument("--sides", nargs="+", default=["ours", *TRL], choices=[*OURS, *TRL])
    parser.add_argument("--precision", default="bf16", choices=["fp32", "bf16", "fp16"])
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--apart", action="store_true", help="one side after another, where they do not fit together")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        with scratch(), suppress(Enough):
            (ours if options.side in OURS else trl)(options, Meter(options))
        return
    commands = {side: ["benchmarks.against_trl", *sys.argv[1:], "--side", side] for side in options.sides}
    for group in [{side: commands[side]} for side in commands] if options.apart or options.memory else [commands]:
        for side, reports in in_turns(group, 1 if options.memory else WARM_UP + options.steps).items():
            print(f"{side}: {reports[0]:.3g} GiB" if options.memory else f"{side}: {speed(reports[WARM_UP:])}")


def speed(steps):
    rates = " ".join(f"{tokens / seconds:.0f}" for tokens, seconds in steps)
    return f"{sum(tokens for tokens, _ in steps) / sum(seconds for _, seconds in steps):.4g} tokens/s ({rates})"


if __name__ == "__main__":
    main()
