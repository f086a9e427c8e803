import re
from pathlib import Path

import pytest
import torch

import tiny
from harness import planned_peak, posix_only, refusal, resolved, run
from stillhouse.errors import Failure
from stillhouse.files import bundled
from stillhouse.training.loop import Loop
from stillhouse.training.step import Stepper
from tracing import TensorPeak

QWEN3 = {
    "rtx2060_full": {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
    },
    "rtx2060_qlora": {
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
    },
}


@pytest.fixture
def bigger(world):
    tiny.save(
        Path("bigger"),
        tiny.model(hidden_size=128, intermediate_size=384, num_hidden_layers=6, head_dim=32, vocab_size=4096),
    )
    return [world.pretrain, "model={name: bigger}", "data.max_len=128", "train.batch_tokens=1024", "train.steps=2"]


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["train.micro_batch_tokens=256"],
        ["train.gradient_checkpointing=true"],
        ["model.lora.rank=4"],
        ["train.precision=bf16"],
    ],
    ids=str,
)
def test_the_planned_peak_is_within_15_percent_of_the_traced_one(bigger, more, monkeypatch):
    tracer, loop = TensorPeak(), Loop.run

    def traced(self):
        with tracer:
            return loop(self)

    monkeypatch.setattr(Loop, "run", traced)
    run(*bigger, *more)
    assert planned_peak(run("plan", *bigger, *more)) == pytest.approx(tracer.peak, rel=0.15)


@posix_only
def test_auto_shrinks_the_micro_batch_then_checkpoints_then_names_the_command(bigger):
    choices = []
    for memory in ("1GiB", "60MiB", "37MiB"):
        run(*bigger, f"train.max_memory={memory}", f"out={memory}", "train.steps=1")
        train = resolved(memory)["train"]
        choices.append((train["micro_batch_tokens"] < 1024, train["gradient_checkpointing"]))
    assert choices == [(False, False), (True, False), (True, True)]
    assert "accelerate launch --config_file accelerate_configs/zero2_offload.yaml" in refusal(
        *bigger, "train.max_memory=20MiB"
    )


def test_running_out_of_memory_ends_in_advice(world, monkeypatch):
    monkeypatch.setattr(Stepper, "take", lambda *_: torch.empty(2**50))
    fixed = ["train.micro_batch_tokens=192", "train.gradient_checkpointing=false"]
    assert "train.micro_batch_tokens (now 192)" in refusal(world.sft, *fixed, kind=Failure)


@pytest.mark.parametrize(
    ("name", "offload", "fits"),
    [("rtx2060_full", False, False), ("rtx2060_full", True, True), ("rtx2060_qlora", False, True)],
)
@posix_only
def test_the_rtx_2060_recipes_fit_by_a_plan_that_has_no_weights(world, monkeypatch, name, offload, fits):
    tiny.config(
        "qwen3",
        **QWEN3[name],
        vocab_size=151_936,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40_960,
        tie_word_embeddings=True,
    ).save_pretrained("qwen")
    Path("long.txt").write_text(world.text.read_text("utf-8") * 3, "utf-8")
    if offload:
        monkeypatch.setattr(
            "stillhouse.commands.plan.Ranks",
            lambda: type("OneRank", (), {"size": 1, "deepspeed": True, "device": torch.device("cpu")}),
        )
        monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
        monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", "ds_configs/zero2_offload.json")
    output = run(
        "plan",
        bundled.ROOT / f"launch/recipes/{name}.yaml",
        "model.name=qwen",
        f"model.tokenizer={world.student}",
        "data.sources=long.txt",
        "--gpu-memory",
        "6GiB",
    )
    assert ("It fits" in output) == fits, output
    assert ("zero2_offload.yaml" in output) == (not fits), output
    export = float(re.search(r"export .* ([\d.]+) GiB", output)[1])
    assert export == pytest.approx({"rtx2060_full": 0.596e9, "rtx2060_qlora": 4.055e9}[name] * 4 / 2**30, rel=0.01)


@pytest.mark.parametrize("task", ["distill_hidden", "distill_logits"])
def test_a_plan_covers_the_teacher_without_running_it(world, task):
    assert "teacher's targets" in run("plan", getattr(world, task), "cache_dir=cache")
    assert not list(Path("cache").glob("targets-*"))
