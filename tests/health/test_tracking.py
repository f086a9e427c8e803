import json
import re
import time
from pathlib import Path

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import faults
import stillhouse
from harness import column, launch_many, run, summary
from stillhouse.health import logbook
from stillhouse.health.tracking import choose_mode

BLOCK, HEADER = 32768, 7


def records(path):
    """wandb's offline file is a LevelDB log of protobuf records."""
    content, at, parts = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(content):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        parts, at = parts + content[at + HEADER : at + HEADER + size], at + HEADER + size
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_resumed_run_on_two_ranks_is_one_wandb_run_with_every_row(world):
    recipe = [
        world.sft,
        "log.wandb.mode=auto",
        "log.wandb.tags=mine",
        "log.every=2",
        "train.steps=6",
        "train.batch_tokens=400",
    ]
    outputs = launch_many("ddp2", {"begun": [*recipe, "train.stop_at=3"], "ended": recipe})
    assert "wandb sync" in outputs["begun"]

    found = [record for file in sorted(Path("run/wandb").glob("offline-run-*/*.wandb")) for record in records(file)]
    starts = [record.run for record in found if record.HasField("run")]
    assert len({start.run_id for start in starts}) == 1
    assert all(start.resume for start in starts)
    assert list(starts[0].tags) == ["sft", "mine"]
    assert starts[0].run_group[:4] == "sft-"
    assert values(starts[0].config.update)["optim.lr"] == 3e-3
    rows = [values(record.history.item) for record in found if record.HasField("history")]
    steps = [row for row in rows if "loss" in row]
    assert [(row["step"], row["loss"]) for row in steps] == list(enumerate(column("run", "loss"), 1))
    assert [
        row["step"] for row in steps if "rank1/grad_norm" in row and "layer/model.model.layers.0/update_ratio" in row
    ] == [2, 4, 6]
    final = values(item for record in found for item in record.summary.update)
    assert final["val/loss"] == summary("run")["val"]["loss"]
    assert re.fullmatch(rf"The validation loss fell from .* to {final['val/loss']:.4g}\.", starts[-1].notes)


def rows_of(run_id):
    files = sorted(Path("run/wandb").glob(f"offline-run-*-{run_id}/*.wandb"))
    rows = [values(record.history.item) for file in files for record in records(file) if record.HasField("history")]
    return [(row["step"], row["lr"]) for row in rows if "loss" in row]


def test_a_run_that_is_made_longer_is_a_new_wandb_run_without_the_old_decay(world, monkeypatch):
    monkeypatch.setattr(logbook, "RESEND_ROWS", 1)
    recipe, noted = [world.sft, "log.wandb.mode=offline"], Path("run/wandb/id.json")
    run(*recipe, "train.steps=10")
    short = json.loads(noted.read_text("utf-8"))
    with faults.exception(9, 0), pytest.raises(ValueError, match="planted"):  # before it has a checkpoint of its own
        run(*recipe, "train.steps=15")
    time.sleep(1)  # wandb names its folders by the second
    run(*recipe, "train.steps=15")
    assert rows_of(json.loads(noted.read_text("utf-8"))) == list(enumerate(column("run", "lr"), 1))
    assert len(rows_of(short)) == 10


def test_the_callers_own_wandb_run_is_left_alone(world, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "theirs")
    with wandb.init(mode="offline", id="theirs", dir=Path("theirs").resolve()) as theirs:
        stillhouse.train(world.sft, ["log.wandb.mode=offline"])
        assert wandb.run is theirs
        theirs.log({"own": 1})
    (file,) = Path("theirs/wandb").glob("offline-run-*/*.wandb")
    rows = [values(record.history.item) for record in records(file) if record.HasField("history")]
    assert [("own" in row, "loss" in row) for row in rows] == [(True, False)]
    assert len(rows_of("*")) == 4


@pytest.mark.parametrize("method", ["start", "log"])
def test_a_wandb_failure_does_not_stop_training(world, monkeypatch, method):
    def fail(*_):
        raise ConnectionError("planted")

    monkeypatch.setattr(f"accelerate.tracking.WandBTracker.{method}", fail)
    assert run(world.sft, "log.wandb.mode=offline").count("wandb failed") == 1
    assert summary("run")["finished"]


def test_without_a_login_it_is_offline(monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", "absent")
    assert choose_mode("auto") == "offline"


def test_the_host_that_wandb_login_stored_is_the_one_that_needs_a_login(monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    Path("netrc").write_text(f"machine localhost:8080\n  login user\n  password {'0' * 40}\n", "utf-8")
    monkeypatch.setenv("NETRC", "netrc")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(Path.cwd()))
    assert choose_mode("auto") == "offline"
    Path("settings").write_text("[default]\nbase_url = http://localhost:8080\n")
    assert choose_mode("auto") == "online"


def test_the_model_is_exported_before_wandb_finishes_and_that_has_a_time_limit(world, monkeypatch):
    seen, finish = {}, wandb.Run.finish

    def outage(self, **named):
        seen.update(exported=Path("run/model/model.safetensors").exists(), limit=self.settings.finish_timeout)
        finish(self, **named)
        raise TimeoutError("planted")

    monkeypatch.setattr(wandb.Run, "finish", outage)
    assert "wandb failed while finishing" in run(world.sft, "log.wandb.mode=offline")
    assert seen == {"exported": True, "limit": 60}


def test_each_trial_of_a_sweep_has_its_own_folder(world, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "trial")
    run(world.sft, "--optim.lr=0.0005")
    assert max(column("run/trial", "lr")) == 5e-4


def test_compare_gives_a_run_that_stopped_between_validations_the_figure_of_its_report(world):
    run(world.sft, "train.eval_every=100", "train.stop_at=3")
    assert f"to {summary('run')['val']['loss']:.4g} (unfinished, step 3)" in run("compare", "run")


@pytest.mark.draws
def test_compare_shows_what_differs_even_of_unfinished_runs(world):
    run(world.sft, "out=slow", "optim.lr=1e-4", "train.eval_every=1", "train.stop_at=3")
    run(world.sft, "out=fast", "train.eval_every=1")
    output = run("compare", "slow", "fast")
    table = {" ".join(words[:-2]): words[-2:] for words in map(str.split, output.splitlines())}
    assert table["optim.lr"] == ["0.0001", "0.003"]
    assert table["step"] == ["3", "4"]
    assert table["final val/loss"][1] == f"{summary('fast')['val']['loss']:.4g}"
    assert "seed" not in table
    assert re.search(r"^slow: validation loss \w+ from [\d.]+ to [\d.]+ \(unfinished, step 3\)$", output, re.M)
    assert output.count("unfinished") == 1
    assert all(Path(name).read_bytes().startswith(b"\x89PNG") for name in ("compare.png", "fast/curves.png"))


def test_compare_fits_a_screen_unless_asked_for_more(world):
    names = [f"a-rather-long-name-{n}" for n in range(8)]
    for n, name in enumerate(names):
        keys = [
            f"{key}={(n + 1) / 1000}"
            for key in ("optim.lr", "optim.eps", "optim.weight_decay", "optim.clip", "adapter.dropout")
        ]
        run(world.distill_hidden, f"out={name}", *keys)
    lines, everything = run("compare", *names).splitlines(), run("compare", *names, "--all")
    assert len(lines) <= 24
    assert max(len(line.rstrip()) for line in lines) <= 80
    assert lines[0].startswith(f"{max(names, key=lambda name: summary(name)['val']['r2'])}: R² ")
    assert all(f"{name}: R²" in everything for name in names)
    assert "best val/first_cosine" in everything
