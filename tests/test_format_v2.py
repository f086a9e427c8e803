"""Files of format version 2 still open, resume and export. tests/format_v2/README.md says what they are."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModel

from harness import column, folder_from, run
from stillhouse import TargetCache, load_encoder
from stillhouse.targets.teacher import Teacher

TESTS = Path(__file__).parent
EXPECTED = json.loads((TESTS / "format_v1/expected.json").read_text("utf-8"))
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


@pytest.fixture
def second():
    shutil.rmtree("cache")
    shutil.copytree(TESTS / "format_v2/cache", "cache")
    return json.loads((TESTS / "format_v2/expected.json").read_text("utf-8"))


def test_stored_caches_open_whole(second):
    for name, expected in second["caches"].items():
        assert contents(TargetCache(f"cache/{name}")) == pytest.approx(expected)


@pytest.mark.parametrize("task", ["distill_hidden", "distill_logits"])
def test_a_stored_cache_is_found_and_grows_without_its_teacher(second, task, monkeypatch):
    monkeypatch.setattr(Teacher, "__init__", None)
    assert folder_from("cache", f"{task}.yaml", "data.val_size=1", "data.split_by=tokens").name in second["caches"]
    assert "0 new" in run("cache", f"{task}.yaml", "data.val_size=1")
    assert "0 new" in run("cache", f"{task}.yaml", "data.val_size=3")


def test_stored_samples_and_answers_are_used_without_their_teacher(second, monkeypatch):
    monkeypatch.setattr(Teacher, "__init__", None)
    run("distill_logits.yaml", "teacher.storage=sampled", "data.val_size=0", "out=sampled")
    assert len(column("sampled", "loss")) == 4
    file = folder_from("generate", "distill_logits.yaml", "answers.max_tokens=4", "data.val_size=0")
    assert [json.loads(line)["messages"][-1]["content"] for line in file.read_bytes().splitlines()] == second["answers"]


def test_a_stored_encoder_loads_with_todays_code_and_with_its_own(second):
    folder = TESTS / "format_v2/encoder"
    for encoder in (load_encoder(folder), AutoModel.from_pretrained(folder, trust_remote_code=True)):
        output = encoder(torch.tensor([second["ids"]]), output_hidden_states=True)
        torch.testing.assert_close(output.hidden_states[-2][0], torch.tensor(second["states"]), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(output.text_embeds[0], torch.tensor(second["pooled"]), atol=1e-4, rtol=1e-4)


def contents(cache):
    """Sums over all that each example has."""
    names = ("ids", "weights", "y", "pooled")
    tensors = [[x for example in cache if (x := getattr(example, name)) is not None] for name in names]
    return [sum(float(x.double().abs().sum()) for x in found) for found in tensors] + [sum(len(e.text) for e in cache)]
