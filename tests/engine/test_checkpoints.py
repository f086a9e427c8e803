import json
import shutil
import time
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch

import faults
from harness import assert_identical, column, flip_a_bit, log, refusal, run, summary, tensors_in
from stillhouse.engine import generators
from stillhouse.engine.checkpoints import Checkpoint
from stillhouse.errors import Failure
from stillhouse.files import disks, storage
from stillhouse.training.step import Stepper

NEWEST = Path("run/checkpoints/step-00000006")


@pytest.fixture(scope="module")
def recipe(world):
    return [world.sft, f"model.name={world.with_dropout}", "train.steps=10", "checkpoint.every=2"]


@pytest.fixture(scope="module")
def made(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    run(*recipe, f"out={folder}/unbroken")
    run(*recipe, f"out={folder}/run", "train.stop_at=6")
    return folder


@pytest.fixture
def begun(made, in_a_scratch_folder):
    """`run` has checkpoints at steps 4 and 6 of 10, and `unbroken` is finished."""
    shutil.copytree(made, ".", dirs_exist_ok=True)


def saved():
    return sorted(path.name for path in Path("run/checkpoints").iterdir())


DAMAGE = {
    "truncated": lambda: (NEWEST / "tensors_0.safetensors").write_bytes(b"x"),
    "altered": lambda: flip_a_bit(NEWEST / "tensors_0.safetensors"),
    "incomplete": lambda: (NEWEST / "random_states_0.pkl").unlink(),
    "unsealed": lambda: (NEWEST / "manifest.json").unlink(),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(recipe, begun, kind):
    DAMAGE[kind]()
    output = run(*recipe)
    assert f"passing over {NEWEST}" in output
    assert saved() == ["damaged-step-00000006", "step-00000008", "step-00000010"]
    assert_identical("unbroken", "run")


def test_with_no_sound_checkpoint_it_stops_every_time(recipe, begun):
    for file in Path("run/checkpoints").glob("*/run.json"):
        file.write_text("")
    assert all("no sound checkpoint" in refusal(*recipe) for _ in range(2))
    assert len(column("run", "step")) == 6


@pytest.mark.parametrize("name", ["random_states_0.pkl", "custom_checkpoint_0.pkl"])
def test_a_state_that_fails_to_restore_is_an_error(recipe, begun, name):
    (NEWEST / name).write_bytes(b"not a state")
    (NEWEST / "manifest.json").unlink()
    storage.seal(NEWEST)
    assert "cannot restore" in refusal(*recipe, kind=Failure)


def test_a_part_that_is_newer_than_a_checkpoint_starts_afresh(begun):
    sampler, newer = Mock(), Mock()
    Checkpoint(NEWEST).restore({"newer": newer, "sampler": sampler})
    newer.load_state_dict.assert_not_called()
    assert sampler.load_state_dict.call_args.args[0]["tokens_drawn"] == [sum(column("run", "tokens"))]


def test_a_key_that_is_newer_than_a_checkpoint_counts_as_its_default(recipe, begun):
    info = json.loads((NEWEST / "run.json").read_text("utf-8"))
    del info["recipe"]["data"]["sources"][0]["txt"], info["recipe"]["data"]["mix_by"]
    (NEWEST / "run.json").write_text(json.dumps(info))
    (NEWEST / "manifest.json").unlink()
    storage.seal(NEWEST)
    assert "data.sources.0.txt" in refusal(*recipe, "data.sources.0.txt=files")
    assert f"Resuming from {NEWEST}" in run(*recipe)


def test_a_generators_state_is_restored_although_it_was_loaded_in_another_type():
    saved = {name: state.long() for name, state in generators.capture(torch.device("cpu")).items()}
    expected = torch.rand(4)
    generators.restore_torch(saved, torch.device("cpu"))
    assert torch.equal(torch.rand(4), expected)


def test_a_finished_run_trains_nothing(recipe, begun):
    before = Path("unbroken/metrics.csv").read_bytes()
    assert "nothing to train" in run(*recipe, "out=unbroken")
    assert Path("unbroken/metrics.csv").read_bytes() == before


def test_a_copied_or_named_checkpoint_resumes_in_a_new_folder(recipe, begun):
    shutil.copytree(NEWEST, "copied/checkpoints/step-00000006")
    run(*recipe, "out=copied")
    assert column("copied", "loss") == column("unbroken", "loss")[6:]
    named = [*recipe, "out=named", "checkpoint.resume_from=run/checkpoints/step-00000004"]
    run(*named, "train.stop_at=7")
    assert "Resuming from named/checkpoints/step-00000007" in run(*named)
    assert_identical("unbroken", "named")


def test_changes_to_the_trajectory_are_refused_unless_allowed(recipe, begun, world):
    assert "optim.lr: 0.003 -> 0.001" in refusal(*recipe, "optim.lr=1e-3")
    Path("other.jsonl").write_text("".join(world.chats.read_text("utf-8").splitlines(True)[1:]), "utf-8")
    assert "fingerprint of the data" in refusal(*recipe, "data.sources=other.jsonl")
    assert summary("run")["step"] == 6
    run(*recipe, "log.every=3", "checkpoint.keep=5", "train.stop_at=7")
    run(*recipe, "optim.lr=1e-3", "checkpoint.allow_changes=true")
    assert column("run", "lr")[6:8] == [3e-3, 1e-3]


def test_extending_before_the_decay_equals_the_longer_run(recipe, begun):
    run(*recipe, "out=longer", "train.steps=15")
    run(*recipe, "train.steps=15")
    assert_identical("longer", "run")

    message = refusal(*recipe, "out=unbroken", "train.steps=9")
    assert "train.steps: 10 -> 9" in message
    assert "checkpoint.resume_from=unbroken/checkpoints/step-00000008" in message
    run(*recipe, "out=unbroken", "train.steps=15", "checkpoint.resume_from=unbroken/checkpoints/step-00000008")
    assert_identical("longer", "unbroken")


def test_the_best_and_the_one_before_the_decay_are_kept_beside_the_newest(recipe):
    run(*recipe, "data.limit=2", "optim.lr=0.02", "train.eval_every=2", "checkpoint.keep=1")
    losses = {
        row["step"]: row["val/loss"]
        for row in map(json.loads, Path("run/log.jsonl").read_text("utf-8").splitlines())
        if row["step"] and "val/loss" in row
    }
    best = min(losses, key=losses.get)
    assert best < 8
    assert saved() == [f"step-{best:08d}", "step-00000008", "step-00000010"]  # the decay begins after step 8


def test_it_saves_by_elapsed_time(recipe, monkeypatch):
    take = Stepper.take
    monkeypatch.setattr(Stepper, "take", lambda *given: time.sleep(0.01) or take(*given))
    run(*recipe, "train.steps=3", "checkpoint.every=0", "checkpoint.minutes=0.0001", "checkpoint.keep=9")
    assert len(saved()) == 3


def test_a_second_job_on_one_folder_is_refused(recipe):
    with disks.lock(Path("run/run")):
        assert "another job" in refusal(*recipe)


def test_auto_choices_and_the_ridge_start_are_not_made_again(world, monkeypatch):
    recipe = [world.distill_hidden, "train.precision=auto"]
    run(*recipe, "train.stop_at=2", "train.precision=fp16", "train.micro_batch_tokens=50", "train.threads=2")
    monkeypatch.setattr("stillhouse.tasks.distill_hidden.start.fit_start", None)
    output = run(*recipe)
    assert all(
        line in Path("run/recipe.yaml").read_text("utf-8")
        for line in ("precision: fp16", "micro_batch_tokens: 50", "threads: 2")
    )
    assert "not bit-exact" not in output


def test_naming_a_checkpoint_destroys_nothing(recipe, begun):
    named = "checkpoint.resume_from=run/checkpoints/step-00000004"
    assert "holds another run" in refusal(*recipe, "out=unbroken", named)
    branch = [*recipe, "out=branch", named, "checkpoint.allow_changes=true"]
    run(*branch, "optim.lr=1e-4")
    first = Path("branch/model/model.safetensors").read_bytes()
    assert "nothing to train" in run(*branch, "optim.lr=1e-4", named + "/")
    assert "optim.lr: 0.0001 -> 0.003" in refusal(*recipe, "out=branch", named)
    assert "Resuming from run/checkpoints/step-00000004" in run(*branch, "optim.lr=1e-5")
    assert Path("branch/superseded/model/model.safetensors").read_bytes() == first
    assert column("branch/superseded", "lr")[4] == 1e-4


def test_an_older_checkpoint_never_replaces_the_final_model(begun):
    Path("unbroken/checkpoints/step-00000010/run.json").unlink()
    assert Path(run("export", "unbroken").splitlines()[-1]) == Path("unbroken/model-step-00000008")


def test_a_changed_recipe_is_refused_before_the_teacher_runs(world):
    recipe = [world.distill_hidden, "cache_dir=cache"]
    run(*recipe, "train.stop_at=2")
    assert "data.val_size: 7 -> 8" in refusal(*recipe, "data.val_size=8")
    assert len(list(Path("cache").glob("targets-*"))) == 1


def test_a_validation_that_a_signal_cut_is_made_up_for(recipe):
    with faults.signalled(4, "SIGTERM"):
        run(*recipe, "train.eval_every=4")
    run(*recipe, "train.eval_every=4")
    assert [row["step"] for row in log("run") if "val/loss" in row] == [0, 4, 8, 10]


def test_a_record_that_cannot_be_written_is_named_and_stops_nothing(recipe, begun, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr("stillhouse.health.step_files.append_json", fail)
        assert run(*recipe).count("writing the metrics to run failed") == 1
    torch.testing.assert_close(tensors_in("run/model"), tensors_in("unbroken/model"), atol=0, rtol=0)


def test_no_checkpoint_stays_mapped_while_a_resumed_run_trains(recipe, begun, monkeypatch):
    maps, take = [], Stepper.take
    monkeypatch.setattr(
        Stepper,
        "take",
        lambda *given: maps.append(str([part.path for part in psutil.Process().memory_maps()])) or take(*given),
    )
    run(*recipe)
    assert NEWEST.name not in maps[0]


def test_a_failed_pruning_does_not_end_the_run(recipe, begun, monkeypatch):
    rmtree = shutil.rmtree

    def busy(path, *rest, **named):
        if "step-" in str(path):
            raise OSError(16, "Device or resource busy")
        rmtree(path, *rest, **named)

    monkeypatch.setattr(shutil, "rmtree", busy)
    assert "could not delete" in run(*recipe, "train.stop_at=8")
    run(*recipe)
    assert column("run", "loss") == column("unbroken", "loss")
