"""Kills, signals, full disks and moves, on real launches."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from harness import (
    MAIN,
    assert_identical,
    column,
    finish,
    fork,
    free_port,
    launch_many,
    posix_only,
    run,
    start,
    summary,
    tensors_in,
)
from stillhouse.files import bundled


@pytest.fixture(scope="module")
def recipe(world):
    return [world.sft, f"model.name={world.with_dropout}", "train.steps=12", "checkpoint.every=3"]


def steps_saved(folder):
    return sorted(path.name.removeprefix("step-").lstrip("0") for path in Path(folder, "checkpoints").iterdir())


@pytest.mark.parametrize(("config", "rank"), [("one", 0), ("zero2", 1)])
def test_kills_signals_and_a_full_disk_lose_nothing(recipe, config, rank):
    launch_many(
        config,
        {"whole": [*recipe, "out=unbroken"], "killed": [*recipe, {"killed_in_step": {"step": 5, "rank": rank}}]},
        succeeds=False,
    )
    assert steps_saved("run") == ["3"]
    launch_many(config, {"killed": [*recipe, {"killed_in_save": {"step": 6, "rank": rank}}]}, succeeds=False)
    assert steps_saved("run") == [".step-00000006.tmp", "3"]
    if os.name == "nt":  # there, a signal from another process is a kill
        launch_many(config, {"stopped": [*recipe, "train.stop_at=4"]})
    else:
        launch_many(config, {"terminated": [*recipe, {"launcher_terminated": {"step": 4}}]}, succeeds=False, by=start)
    assert steps_saved("run") == ["3", "4"]

    outputs = launch_many(
        config,
        {
            "disk": [*recipe, {"disk_full": {"step": 6, "rank": rank}}],
            "SIGINT": [*recipe, {"signalled": {"step": 7, "name": "SIGINT", "rank": rank}}],
            "SIGTERM": [*recipe, {"signalled": {"step": 8, "name": "SIGTERM", "rank": rank}}],
            "end": recipe,
        },
    )
    assert "error: saving run/checkpoints/step-00000006" in outputs["disk"]
    assert "No space left" in outputs["disk"]
    assert "Resuming from run/checkpoints/step-00000004" in outputs["SIGINT"]
    assert "Saved at step 7 of 12" in outputs["SIGINT"]
    assert "Saved at step 8 of 12" in outputs["SIGTERM"]
    assert_identical("unbroken", "run")


def test_an_exception_on_one_rank_ends_the_job_with_its_message(recipe):
    fails = [*recipe, {"exception": {"step": 2, "rank": 1}}]
    output = launch_many("ddp2", {"fails": fails}, succeeds=False, by=start)
    assert output.count("error: rank 1: ValueError: a planted exception") == 1


def test_a_preparation_may_outlast_the_process_groups_timeout(recipe):
    slow = [*recipe, "cache_dir=cache", "out=slow", {"slow_preparation": {"seconds": 15}}]
    launch_many("ddp2", {"warm": [*recipe, "train.stop_at=1"], "slow": slow})
    assert summary("slow")["finished"]


def test_a_run_moves_between_folders_ranks_back_ends_and_precisions(world):
    recipe = [world.sft, "train.steps=10", "optim.eps=1e-5"]
    run(*recipe, "out=unbroken")
    run(*recipe, "out=first", "train.stop_at=3")
    shutil.move("first", "run")
    shutil.copytree("run", "half")
    outputs = launch_many(
        "zero2",
        {
            "moved": [*recipe, "train.stop_at=6"],
            "half": [*recipe, "out=half", "train.precision=fp16", "train.loss_scale=65536"],
        },
    )
    assert "not bit-exact (ranks: 1 -> 2; back end: one process -> ZeRO-2 with offload" in outputs["moved"]
    assert "train.precision: fp32 -> fp16" in outputs["half"]

    run("export", "run")
    run("eval", "run")
    assert "not bit-exact" in run(*recipe)
    for moved in ("run", "half"):
        assert column(moved, "tokens") == column("unbroken", "tokens")
    assert column("half", "loss") == pytest.approx(column("unbroken", "loss"), rel=0.02)
    torch.testing.assert_close(tensors_in("run/model"), tensors_in("unbroken/model"), atol=2e-6, rtol=1e-5)


def test_two_launchers_train_and_resume_on_the_curve_of_one_process(world):
    recipe = [world.sft, "train.steps=12", "optim.eps=1e-5"]

    def on_two_machines(*more):
        options = [
            "--num_machines",
            2,
            "--main_process_ip",
            "127.0.0.1",
            "--main_process_port",
            free_port(),
        ]
        launchers = [
            fork("two_machines", MAIN, *recipe, *more, options=[*options, "--machine_rank", rank]) for rank in (0, 1)
        ]
        return [finish(launcher) for launcher in launchers]

    on_two_machines("train.stop_at=5")
    output = on_two_machines()[0]
    assert "Resuming from" in output
    assert "on 2 x" in output
    assert "not bit-exact" not in output
    assert column("run", "step") == list(range(1, 13))
    assert summary("run")["finished"]
    run(*recipe, "out=alone")
    for name in ("tokens", "loss", "grad_norm"):
        assert column("run", name) == pytest.approx(column("alone", name), rel=1e-4)


@posix_only
@pytest.mark.parametrize("event", ["time limit", "scancel"])
def test_the_slurm_script_waits_for_the_save_and_requeues_only_at_the_time_limit(event):
    """Slurm's commands are stand-ins that record their calls. `srun` sends the signal that Slurm would."""
    script = bundled.ROOT / "launch/slurm.sbatch"
    signal = re.search(r"#SBATCH --signal=B:(\w+)@", script.read_text("utf-8"))[1] if event == "time limit" else "TERM"
    scripts = {
        ".venv/bin/activate": "",
        "bin/python3": "",
        "bin/scontrol": 'echo "scontrol $1" >> calls; [ "$1" = show ] && echo 127.0.0.1',
        "bin/scancel": 'echo "scancel $*" >> calls; touch sent',
        "bin/srun": "sleep 1; kill -$SIGNAL $PPID; until [ -e sent ]; do sleep .1; done; echo saved ${@: -1} >> calls",
    }
    for name, text in scripts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        Path(name).chmod(0o755)
    slurm = {
        "SLURM_JOB_ID": "7",
        "SIGNAL": signal,
        "SLURM_NNODES": "2",
        "SLURM_JOB_NODELIST": "a,b",
        "PATH": f"{Path.cwd()}/bin:/usr/bin:/bin",
    }
    result = subprocess.run(["bash", script, "my.yaml"], env=slurm, timeout=60)
    requeues = ["scontrol requeue"] if event == "time limit" else []
    assert Path("calls").read_text("utf-8").splitlines() == [
        "scontrol show",
        "scancel --signal=TERM 7",
        "saved my.yaml",
        *requeues,
    ]
    assert result.returncode == (0 if requeues else 143)
