"""Answers with their ids, and a run whose best step is its start, still open. See tests/format_v3/README.md."""

import json
import shutil
from pathlib import Path

import pytest

from harness import folder_from, inspected, run
from stillhouse.targets.teacher import Teacher

TESTS = Path(__file__).parent
EXPECTED = json.loads((TESTS / "format_v3/expected.json").read_text("utf-8"))


@pytest.fixture(autouse=True)
def stored(in_a_scratch_folder):
    shutil.copytree(TESTS / "format_v1", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs", "cache"))
    shutil.copytree(TESTS / "format_v3", ".", dirs_exist_ok=True)


def test_stored_answers_give_their_ids_without_their_teacher(monkeypatch):
    monkeypatch.setattr(Teacher, "__init__", None)
    recipe = ["distill_logits.yaml", "answers.max_tokens=4", "data.val_size=0"]
    run("generate", *recipe)
    assert [example["ids"] for example in inspected(*recipe)] == EXPECTED["ids"]


def test_a_stored_run_gives_its_best_step_on_its_own_split():
    result = json.loads(folder_from("eval", "runs/distill_hidden").read_text("utf-8"))
    assert result["step"] == 0
    assert result["val"]["r2"] == pytest.approx(EXPECTED["r2"], abs=0.01)
    assert folder_from("export", "runs/distill_hidden").name == "model"
