"""A run's length, warm-up and validations are what a user would expect."""

import json
import shutil
from pathlib import Path

import pytest

from harness import assert_identical, column, folder_from, refusal, run, summary
from stillhouse.corpus.text.windows import Windows
from stillhouse.tasks.language_recipe import LanguageRecipe
from stillhouse.training import validation


@pytest.fixture
def minimal(world):
    Path("minimal.yaml").write_text(
        f"{{task: sft, out: run, model: {{name: {world.student}}}, data: {{sources: {world.chats}}}, "
        f"cache_dir: {world.folder / 'cache'}, log: {{wandb: {{mode: disabled}}}}, train: {{precision: fp32}}}}"
    )
    return "minimal.yaml"


def test_a_minimal_recipe_reaches_its_learning_rate(minimal):
    run(minimal)
    assert column("run", "lr") == [5e-5, 5e-5]


def test_a_run_that_began_with_the_full_warm_up_keeps_it(minimal):
    run(minimal, "optim.warmup_steps=10", "train.stop_at=1")  # as release 0.1.0 resolved it
    run(minimal)
    assert column("run", "lr") == pytest.approx([5e-6, 1e-5])


@pytest.mark.parametrize(
    ("short", "long", "more", "start"),
    [
        ("train.steps=20", "train.steps=25", [], "step-00000016"),
        ("train.steps=4", "train.steps=8", [], "starts from the first step"),
        ("train.epochs=1", "train.epochs=2", ["optim.warmup_steps=1"], "Resuming"),
        ("train.epochs=1", "train.epochs=2", ["optim.warmup_steps=1", "optim.schedule=constant"], "Resuming"),
    ],
)
def test_a_finished_run_made_longer_equals_one_planned_that_long(minimal, short, long, more, start):
    recipe = [minimal, "train.batch_tokens=512", *more]
    run(*recipe, short)
    assert start in run(*recipe, long)
    run(*recipe, long, "out=planned")
    assert_identical("planned", "run")
    assert summary("run/superseded")["finished"]
    assert "nothing to train" in run(*recipe, long)


@pytest.fixture
def fewer(world):
    Path("fewer.jsonl").write_text("".join(world.chats.read_text("utf-8").splitlines(True)[:12]), "utf-8")
    return ["data.sources=fewer.jsonl", "checkpoint.allow_changes=true"]


def test_a_finished_epochs_run_trains_on_new_data(world, fewer):
    run(world.sft, "train.epochs=1")
    run(world.sft, "train.epochs=1", *fewer, "out=fresh")
    first = summary("run")["step"]
    assert "going on" in run(world.sft, "train.epochs=1", *fewer)
    assert column("run", "tokens")[first:] == column("fresh", "tokens")
    assert "nothing to train" in run(world.sft, "train.epochs=1", *fewer)


def test_a_finished_run_of_steps_does_not_say_that_it_goes_on(world, fewer):
    run(world.sft)
    assert "going on" not in run(world.sft, *fewer)


def test_best_and_compare_rank_only_losses_of_one_validation_set(world):
    Path("easy.jsonl").write_text("".join(f'{{"prompt": "{i}", "completion": "a a a a"}}\n' for i in range(30)))
    recipe = [world.sft, "train.eval_every=4", "train.steps=12", "optim.lr=0.01", "checkpoint.keep=9"]
    run(*recipe, "data.sources=easy.jsonl", "train.stop_at=8")
    shutil.copytree("run", "easy")
    run(*recipe, "checkpoint.allow_changes=true")
    assert summary("easy")["val"]["loss"] < summary("run")["val"]["loss"]
    assert folder_from("export", "run", "--checkpoint", "best").name == "model-step-00000012"

    run(*recipe, "data.limit=20", "out=limited")  # other training examples, and the same validation set
    output = run("compare", "easy", "run", "limited")
    assert "do not compare: easy | run, limited" in output
    assert "Lowest validation loss among run, limited:" in output


@pytest.mark.parametrize("run_tokens", [4e5, 2e6, 19e6, 1e8, 1e10])
def test_default_validation_of_text_is_under_5_percent_of_a_run(run_tokens):
    Path("val.bin").write_bytes(bytes(2 * 1_000_001))
    steps = int(run_tokens / 4096)
    windows = Windows(Path("val.bin"), "<u2", 256, validation.default_windows(steps * 4096, 256))
    count = 1 + -(-steps // validation.default_interval(100, steps, 4096, [windows]))
    forward_passes = count * windows.tokens
    assert forward_passes / (forward_passes + 3 * run_tokens) < 0.05
    assert count >= min(steps // 100, 10)


def test_a_run_and_its_eval_validate_on_the_same_sample_of_text(world, monkeypatch):
    monkeypatch.setattr(validation, "SMALLEST_SAMPLE", 32)
    recipe = [world.pretrain, "train={steps: 4, batch_tokens: 192, precision: fp32}"]
    run(*recipe, "out=sampled")
    run(*recipe, "out=whole", "train.eval_every=100")
    assert column("sampled", "loss") == column("whole", "loss")
    assert summary("sampled")["val"]["loss"] != summary("whole")["val"]["loss"]
    assert json.loads(folder_from("eval", "sampled").read_text("utf-8"))["val"] == summary("sampled")["val"]


def test_a_key_that_is_no_longer_written_keeps_the_runs_value_whatever_the_default_becomes(world, monkeypatch):
    first = [world.sft, "model.lora.rank=2", "data.limit=12"]
    run(*first, "out=unbroken")
    run(*first, "train.stop_at=2")
    monkeypatch.setattr(LanguageRecipe, "DEFAULTS", {"optim.weight_decay": 0.5, "data.overlong": "cut"})
    assert "The run keeps what it began with: data.limit=12 model.lora.rank=2" in run(world.sft)
    assert_identical("unbroken", "run")
    assert "data.limit: 12 -> None" in refusal(world.sft, "data.limit=null")
