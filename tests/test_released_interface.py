"""A program written against the first release keeps working. test_format_v1.py does the same for what it stored."""

import inspect
import json
import shutil
from functools import reduce
from pathlib import Path

import pytest
import yaml

import stillhouse
from harness import column, folder_from, log, run, summary
from stillhouse.recipe.schema import flatten
from stillhouse.tasks.lookup import recipe_keys

RELEASED = yaml.safe_load(Path(__file__).with_name("released_interface.yaml").read_text("utf-8"))
STORED = Path(__file__).with_name("format_v1")


# Each command with every flag that the release's manual shows, and something that it must print or write.
LINES = {
    "prepare sft.yaml": "cache/tokens-",
    "cache distill_hidden.yaml --to-pt pt": "pt/shard_00000.pt",
    "inspect sft.yaml --count 1": "trained share",
    "inspect sft.yaml --json": '"weights"',
    "plan sft.yaml --gpu-memory 6GiB": "It fits",
    "train sft.yaml out=run": "run/model/model.safetensors",
    "eval run --checkpoint best": "run/eval-step-",
    "export run --checkpoint 4 --to again": "again/model.safetensors",
    "compare run --to curves.png": "curves.png",
    "trim-vocab sft.yaml --to trimmed --size 270 --keep prompts.txt": "trimmed/old_to_new.json",
    "init new": "new/launch/recipes/sft.yaml",
}


def test_every_command_runs_with_its_flags(stored_inputs):
    used = {(line.split()[0], word) for line in LINES for word in line.split()}
    assert {(command, flag) for command, flags in RELEASED["commands"].items() for flag in (command, *flags)} <= used
    for line, expected in LINES.items():
        assert expected in run(*line.split()) or Path(expected).is_file(), line


@pytest.mark.parametrize("task", RELEASED["metrics"])
def test_a_resolved_recipe_of_the_release_with_all_of_its_keys_trains_as_it_did(stored_inputs, task):
    upgrade_steps = ["data.split_by=tokens", *(["adapter.neighbours=0"] if task == "distill_hidden" else [])]
    run(STORED / f"runs/{task}/recipe.yaml", "out=run", "train.stop_at=null", *upgrade_steps)
    assert set(RELEASED["recipe"]) <= {name for name, _ in recipe_keys()}
    assert column("run", "loss") == pytest.approx(
        json.loads((STORED / "expected.json").read_text("utf-8"))[task], rel=1e-3
    )


@pytest.mark.parametrize(("name", "arguments"), RELEASED["names"].items())
def test_every_exported_name_takes_its_arguments_and_needs_no_more(name, arguments):
    signature = inspect.signature(reduce(getattr, name.split("."), stillhouse))
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    assert [parameter.name for parameter in parameters[: len(arguments)]] == arguments
    assert all(parameter.default is not parameter.empty for parameter in parameters[len(arguments) :])


@pytest.fixture
def stored_inputs(in_a_scratch_folder):
    shutil.copytree(STORED, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("cache", "runs"))


@pytest.mark.parametrize(("task", "keys"), RELEASED["metrics"].items())
def test_every_metric_is_written(stored_inputs, task, keys):
    run(f"{task}.yaml", "out=run", "log.every=1")
    assert set(keys["log"]) <= {key for row in log("run") for key in row}
    assert set(keys["summary"]) <= flatten(summary("run")).keys()
    assert Path("run/metrics.csv").read_text("utf-8").startswith(keys["csv"])


@pytest.mark.parametrize(
    ("command", "task"),
    [("prepare", task) for task in RELEASED["metrics"]] + [("cache", "distill_hidden"), ("cache", "distill_logits")],
)
def test_a_stage_made_afresh_has_the_fingerprint_that_the_release_gave_it(stored_inputs, command, task):
    assert (STORED / folder_from(command, f"{task}.yaml", "data.split_by=tokens")).is_dir()
