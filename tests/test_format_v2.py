"""Checkpoints of format version 2 still resume and export. tests/format_v2/README.md says what they are."""

import json
import shutil
from pathlib import Path

import pytest

from harness import column, folder_from, run
from stillhouse import load_encoder

TESTS = Path(__file__).parent
EXPECTED = json.loads((TESTS / "format_v1/expected.json").read_text())
TASKS = ("distill_hidden", "sft")


@pytest.fixture(autouse=True)
def stored(in_a_scratch_folder):
    shutil.copytree(TESTS / "format_v1", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))
    shutil.copytree(TESTS / "format_v2/runs", "runs")


@pytest.mark.parametrize("task", TASKS)
def test_a_stored_run_resumes(task):
    output = run(f"{task}.yaml")
    assert "step-00000002" in output
    assert "not as Stillhouse wrote it" not in output
    assert column(f"runs/{task}", "loss") == pytest.approx(EXPECTED[task], rel=1e-3)


def test_a_stored_run_exports_from_what_it_has_kept():
    shutil.rmtree("cache")
    Path("prompts.txt").unlink()
    (states,) = load_encoder(folder_from("export", "runs/distill_hidden")).encode("a fox")
    assert states.shape[1] == len(EXPECTED["encoder"][0])
