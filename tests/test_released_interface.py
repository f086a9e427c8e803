"""A program written against release 0.1.0 keeps working. test_format_v1.py does the same for what it stored."""

import inspect
import json
import shutil
from functools import reduce
from pathlib import Path

import pytest
import typer
import yaml

import stillhouse
from harness import folder_from, log, run, summary
from stillhouse import cli
from stillhouse.recipe.schema import flatten
from stillhouse.tasks.lookup import recipe_keys

RELEASED = yaml.safe_load(Path(__file__).with_name("released_interface.yaml").read_text())
STORED = Path(__file__).with_name("format_v1")


@pytest.mark.parametrize(("command", "flags"), RELEASED["commands"].items())
def test_every_command_has_its_flags(command, flags):
    parameters = typer.main.get_command(cli.app).commands[command].params
    assert set(flags) <= {flag for parameter in parameters for flag in parameter.opts}


def test_every_recipe_key_has_its_default():
    defaults = {name: json.loads(json.dumps(field.default, default=str)) for name, field in recipe_keys()}
    assert {name: defaults[name] for name in RELEASED["recipe"]} == RELEASED["recipe"]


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
    assert Path("run/metrics.csv").read_text().startswith(keys["csv"])


@pytest.mark.parametrize(
    ("command", "task"),
    [("prepare", task) for task in RELEASED["metrics"]] + [("cache", "distill_hidden"), ("cache", "distill_logits")],
)
def test_a_stage_made_afresh_has_the_fingerprint_that_the_release_gave_it(stored_inputs, command, task):
    assert (STORED / folder_from(command, f"{task}.yaml", "data.split_by=tokens")).is_dir()
