import re
from pathlib import Path

import pytest
import torch

import faults
import tiny
from harness import assert_identical, column, launch_many, refusal, run, tensors_in
from stillhouse.engine.precision import LossScale
from stillhouse.engine.verdict import Verdict
from stillhouse.errors import Failure
from stillhouse.health.guard import Guard
from stillhouse.recipe import schema


@pytest.mark.parametrize("config", ["ddp2", "zero2"])
def test_a_nan_and_an_outlier_on_rank_1_are_skipped_and_named(world, config):
    base = [world.sft, "train.steps=9", "train.batch_tokens=400", "guard.spike_factor=10"]
    factors = {"nan": "nan", "outlier": 1000}
    outputs = launch_many(
        config,
        {
            name: [*base, f"out={name}", {"spoiled_example": {"step": 7, "rank": 1, "factor": factor}}]
            for name, factor in factors.items()
        },
    )
    for name, reason in (("nan", "a non-finite loss or gradient"), ("outlier", "a gradient spike")):
        source = re.search(r"planted in (\S+)", outputs[name])[1]
        assert re.search(
            rf"step 7 was skipped for {reason}\n  rank 1: .*worst examples: {re.escape(source)} ", outputs[name]
        ), outputs[name]
        assert "rank 0:" not in outputs[name]
        assert column(name, "skipped") == [0] * 6 + [1, 0, 0]
    # Whatever spoiled the step, it left nothing behind.
    torch.testing.assert_close(tensors_in("nan/model"), tensors_in("outlier/model"), atol=0, rtol=0)


def test_adamw_starts_its_update_before_the_host_reads_the_verdict(world, monkeypatch):
    order, read, step = [], Verdict.on_host.func, torch.optim.AdamW.step
    monkeypatch.setattr(Verdict.on_host, "func", lambda verdict: order.append("read") or read(verdict))
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda optimizer: order.append("update") or step(optimizer))
    run(world.sft)
    assert order == ["update", "read"] * 4


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "adamw_8bit"])
def test_a_skipped_step_leaves_the_weights_and_the_optimizer_as_they_were(world, optimizer):
    recipe = [world.sft, f"optim.name={optimizer}", "checkpoint.every=1", "checkpoint.keep=4", "train.stop_at=3"]
    with faults.spoiled_example(step=3, rank=0, factor="nan"):
        run(*recipe)
    before, after = (tensors_in(f"run/checkpoints/step-0000000{step}") for step in (2, 3))
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert column("run", "skipped") == [0, 0, 1]


def test_a_run_of_skips_stops_names_the_layer_and_saves_nothing(world):
    model = tiny.model()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.inf
    tiny.save(Path("sick"), model)
    message = refusal(world.sft, "model.name=sick", "guard.max_skips=3", "checkpoint.every=1", kind=Failure)
    assert "3 skipped steps in a row" in message
    assert "first bad layer model.model.layers.1;" in message
    assert not list(Path("run").glob("checkpoints/*"))


def test_finding_the_loss_scale_uses_up_no_step_and_raises_no_alarm(world):
    recipe = [world.sft, f"model.name={world.with_dropout}", "model.lora.rank=2", "train.precision=fp16"]
    output = run(*recipe, "train.loss_scale=1e9", "guard.max_skips=2", "train.steps=22")
    found = column("run", "loss_scale")[0]
    assert "warning" not in output
    assert found < 1e9 / 2**4
    assert not any(column("run", "skipped"))
    run(*recipe, f"train.loss_scale={found}", "train.steps=22", "out=told")
    assert_identical("told", "run")


def test_a_later_overflow_lowers_the_lasting_scale_by_one_notch():
    scale = LossScale("fp16", 1024)
    scale.update(fitted=128)
    assert scale.value == 128
    scale.update(fitted=2)
    assert scale.attempts() == [64, 32, 16, 8, 4, 2, 1]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_run_that_made_no_update_is_never_finished(world, precision):
    model = tiny.model()
    model.model.norm.weight.data[0] = torch.nan
    tiny.save(Path("sick"), model)
    for _ in range(2):
        message = refusal(world.sft, "model.name=sick", f"train.precision={precision}", kind=Failure)
        assert "all 4 steps were skipped" in message
    assert not Path("run/model").exists()
    assert not Path("run/summary.json").exists()


def test_slow_sicknesses_warn_once_each(capsys):
    guard, scale = Guard(schema.Guard()), LossScale("fp16", 64)
    for _ in range(50):
        guard.watch(["layers.3"], [{"tokens": 100, "forward_ms": 50}, {"tokens": 100, "forward_ms": 400}])
    for _ in range(6):
        scale.update(fitted=scale.value / 2)
        guard.watch_scale(scale)
    output = capsys.readouterr().out
    for words in ("layers.3 has had no gradient", "rank 1 is over", "has collapsed"):
        assert output.count(words) == 1
    assert output.count("warning") == 3
