"""The model that a run hands over is its best one, and the run says how it did."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

import faults
import tiny
from harness import (
    MAIN,
    assert_identical,
    folder_from,
    free_port,
    installed_launcher,
    launch_many,
    log,
    refusal,
    run,
    summary,
    tensors_in,
)
from stillhouse import Failure, Sft
from stillhouse.engine.checkpoints import Checkpoints
from stillhouse.files import bundled
from stillhouse.models.trainable import add_lora, switch_off_dropout
from stillhouse.recipe.model import Lora
from stillhouse.tasks.base import Task
from stillhouse.tasks.lookup import task_class

DIVERGING = ["optim.lr=0.5", "train.steps=6"]


def val_losses(folder):
    return {row["step"]: row["val/loss"] for row in log(folder) if "val/loss" in row}


def assert_same_weights(one, other):
    torch.testing.assert_close(tensors_in(one), tensors_in(other), rtol=0, atol=0)


@pytest.fixture
def overfitting(world):
    return [
        bundled.ROOT / "launch/recipes/pretrain.yaml",
        f"data.sources={world.text}",
        "out=run",
        "train.steps=200",
        "log.wandb.mode=disabled",
        "checkpoint.every=0",
        "data.probes={}",
    ]


def test_a_run_that_overfits_exports_its_best_step_everywhere(overfitting):
    output, losses, found = run(*overfitting), val_losses("run"), summary("run")
    best = min(losses, key=losses.get)
    assert 0 < best < 200
    assert (found["exported_step"], found["val"]["loss"], found["val_at_end"]["loss"]) == (
        best,
        losses[best],
        losses[200],
    )
    assert f"its validation loss fell from {losses[0]:.4g} to {losses[best]:.4g}" in output
    assert f"the model is that of step {best}" in output
    assert "Try a lower optim.lr" in output
    assert f"- Steps: {best}\n" in Path("run/model/README.md").read_text("utf-8")

    run(*overfitting, "out=stopped", f"train.stop_at={best}")
    assert_same_weights("run/model", folder_from("export", "stopped"))
    assert_same_weights("run/model", folder_from("export", "run", "--to", "again"))
    assert folder_from("export", "run", "--dtype", "bf16").name == "model-bf16"
    assert json.loads(folder_from("eval", "run").read_text("utf-8"))["val"] == found["val"]
    assert f"the model is that of step {best}" in run(*overfitting)
    assert f"to {losses[best]:.4g} (step {best}, then worse)" in run("compare", "run").splitlines()[0]


def test_the_best_step_is_found_although_a_signal_cut_its_validation(overfitting):
    run(*overfitting, "out=whole")
    with faults.signalled(summary("whole")["exported_step"], "SIGTERM"):
        run(*overfitting)
    run(*overfitting)
    assert_identical("whole", "run")
    assert not list(Path("run/checkpoints").glob("foreign-*"))


def test_a_longer_run_still_has_the_best_step_from_before_the_decay(overfitting):
    run(*overfitting, "train.steps=60", "train.eval_every=30", "checkpoint.keep=1")
    assert [checkpoint.step for checkpoint in Checkpoints(Path("run")).all()] == [30, 48, 60]


@pytest.mark.parametrize(("last", "regressed"), [(4.9, False), (5.0, False), (5.1, True), (float("inf"), True)])
def test_the_last_step_may_give_back_half_of_the_gain(last, regressed):
    assert Task.has_regressed(None, start=6.0, best=4.0, last=last) == regressed


def test_a_language_model_that_no_step_improved_is_not_called_a_success(world):
    output = run(world.sft, *DIVERGING)
    assert "Training did not improve the model: its validation loss rose" in output
    assert "Training improved" not in output


@pytest.mark.parametrize("more", [[], ["model.lora.rank=2"]], ids=["frozen", "lora"])
def test_an_encoder_that_training_spoils_is_its_ridge_start(world, more):
    output, found = run(world.distill_hidden, *DIVERGING, *more), summary("run")
    assert found["val_at_end"]["r2"] < found["val"]["r2"] == found["val_at_start"]["r2"]
    assert found["exported_step"] == 0
    assert "Training did not improve" in output
    assert "the model is that of the start" in output
    assert_same_weights("run/model", folder_from("export", "run", "--checkpoint", "best"))
    assert json.loads(folder_from("eval", "run").read_text("utf-8"))["val"]["r2"] == pytest.approx(
        found["val"]["r2"], abs=1e-4
    )


def test_every_rank_chooses_the_start_and_a_run_can_branch_from_it(world):
    recipe = [world.distill_hidden, *DIVERGING, "model.lora.rank=2"]
    branch = [*recipe, "out=branch", "checkpoint.resume_from=run/checkpoints/step-00000000"]
    launch_many("zero2", {"run": recipe, "branch": branch})
    assert summary("run")["exported_step"] == 0
    assert_identical("run", "branch")


def test_a_run_that_saved_only_its_start_begins_again_with_any_recipe(world):
    with faults.exception(2, 0), pytest.raises(ValueError, match="planted"):
        run(world.distill_hidden)
    assert [checkpoint.step for checkpoint in Checkpoints(Path("run")).all()] == [0]
    refusal(world.distill_hidden, "teacher.name=./nowhere")
    assert [checkpoint.step for checkpoint in Checkpoints(Path("run")).all()] == [0]
    assert "Resuming" not in run(world.distill_hidden, "optim.lr=1e-4")
    assert not Path("run/superseded").exists()


@pytest.mark.parametrize(
    ("family", "rates"),
    [
        ("t5", {}),
        ("bert", {}),
        ("gpt2", {"resid_pdrop": 0.1, "attn_pdrop": 0.1}),
        ("llama", {"attention_dropout": 0.1}),
    ],
)
def test_an_encoders_student_trains_as_if_it_had_no_dropout(world, family, rates):
    none = {"t5": ["dropout_rate"], "bert": ["hidden_dropout_prob", "attention_probs_dropout_prob"]}.get(family, rates)
    for name, settings in (("with", rates), ("without", dict.fromkeys(none, 0.0))):
        tiny.save(Path(f"{name}-dropout"), tiny.model(family, **settings))
        run(
            world.distill_hidden,
            f"model.name={name}-dropout",
            "model.lora.rank=2",
            "train.gradient_checkpointing=true",
            f"out={name}",
        )
    assert_identical("with", "without")
    assert '": 0.1' in Path("with/model/config.json").read_text("utf-8")


def test_a_loras_own_dropout_stays_on():
    model = tiny.model("bert")
    add_lora(model, Lora(dropout=0.3))
    switch_off_dropout(model)
    assert {layer.p for layer in model.modules() if isinstance(layer, torch.nn.Dropout)} == {0.0, 0.3}


@pytest.mark.parametrize("task", ["sft", "distill_hidden", "distill_logits"])
def test_the_export_runs_once_the_trained_model_is_gone(world, task, monkeypatch):
    built, alive, build = [], [], task_class(task).build

    def watched(self):
        alive.extend(reference() is not None for reference in built)
        build(self)
        built.extend(map(weakref.ref, self.module.parameters()))

    monkeypatch.setattr(task_class(task), "build", watched)
    run(getattr(world, task), "model.lora.rank=2")
    assert alive
    assert not any(alive)


def test_a_failed_export_leaves_a_summary_and_names_the_way_on(world, monkeypatch):
    def fail(*_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    with monkeypatch.context() as failing:
        failing.setattr(Sft, "export", fail)
        assert re.search(r"ran out of memory.*\n.*`stillhouse export run`", refusal(world.sft, kind=Failure))
        assert "ran out of memory; it takes 4 bytes" in refusal("export", "run", kind=Failure)
    assert (summary("run")["finished"], summary("run")["exported_step"]) == (True, None)
    run("export", "run")
    run(world.sft, "out=whole")
    assert summary("run")["exported_step"] == 4
    assert_identical("whole", "run")


def launcher(config):
    """What precedes the recipe."""
    if config == "run.sh":
        return [installed_launcher(), "--config", "cpu"]
    if not config:
        return [sys.executable, MAIN]
    file = bundled.ROOT / f"accelerate_configs/{config}.yaml"
    return [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        file,
        "--main_process_port",
        free_port(),
        MAIN,
    ]


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize(
    ("config", "number", "whom", "status"),
    [
        (None, signal.SIGINT, "all", -signal.SIGINT),
        (None, signal.SIGTERM, "all", -signal.SIGTERM),
        ("run.sh", signal.SIGINT, "all", -signal.SIGINT),
        ("run.sh", signal.SIGTERM, "a worker", 143),
        ("cpu", signal.SIGINT, "all", 130),
        ("cpu", signal.SIGTERM, "a worker", 143),
        ("cpu_ddp", signal.SIGINT, "all", 130),
        ("cpu_ddp", signal.SIGINT, "a worker", 130),
    ],
)
def test_a_signal_ends_the_program_as_itself_after_saving(world, config, number, whom, status):
    command = [*launcher(config), world.sft, "train.steps=100000"]
    environment = {name: value for name, value in os.environ.items() if name != "ACCELERATE_USE_CPU"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    options = {"env": environment, "start_new_session": True, "text": True, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    ) as process:
        try:
            while process.poll() is None and len(log("run")) < 3:
                time.sleep(0.1)
            if whom == "all":
                os.killpg(process.pid, number)
            else:
                psutil.Process(process.pid).children()[-1].send_signal(number)
            output = process.communicate(timeout=120)[0]
        finally:
            with suppress(ProcessLookupError):
                process.terminate()
    assert process.returncode == status, output
    assert f"Saved at step {Checkpoints(Path('run')).all()[-1].step} of" in output
    assert "Traceback" not in output
