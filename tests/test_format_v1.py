"""Files of format version 1 still open and resume. tests/format_v1/README.md says what they are."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from harness import column, run
from stillhouse import TargetCache, load_encoder
from stillhouse.corpus.store import TokenStore
from stillhouse.targets.teacher import Teacher

STORED = Path(__file__).with_name("format_v1")
EXPECTED = json.loads((STORED / "expected.json").read_text("utf-8"))


@pytest.fixture(autouse=True)
def stored(in_a_scratch_folder):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("task", ["distill_hidden", "distill_logits", "sft", "pretrain"])
def test_a_stored_run_resumes_from_its_stored_stages(task, monkeypatch):
    monkeypatch.setattr(Teacher, "__init__", None)
    stages = set(Path("cache").iterdir())
    assert "step-00000002" in run(f"{task}.yaml")
    assert column(f"runs/{task}", "loss") == pytest.approx(EXPECTED[task], rel=1e-3)
    assert {path for path in Path("cache").iterdir() if path.name != ".locks"} == stages


def test_a_stored_encoder_run_keeps_the_released_defaults_and_a_new_run_does_not():
    for stop in (3, 4):  # the second goes on from a checkpoint of today's format
        run("distill_hidden.yaml", f"train.stop_at={stop}")
    assert column("runs/distill_hidden", "loss") == pytest.approx(EXPECTED["distill_hidden"], rel=1e-3)
    for stop in (1, 2):
        run("distill_hidden.yaml", "out=new", f"train.stop_at={stop}")
    recipe = yaml.safe_load(Path("new/recipe.yaml").read_text("utf-8"))
    assert recipe["adapter"]["attention_blocks"] == 1


def test_stored_stores_and_caches_open_whole():
    for folder in Path("cache").glob("tokens-*"):
        store = TokenStore(folder)
        assert sum(int(store.example(row).ids.sum()) for row in range(len(store.index))) == EXPECTED[folder.name]
    for folder in Path("cache").glob("targets-*"):
        assert sum(float(example.y.double().abs().sum()) for example in TargetCache(folder)) == pytest.approx(
            EXPECTED[folder.name]
        )


def test_a_stored_encoder_keeps_its_methods_and_gives_none_for_other_layers():
    load_encoder("encoder").save(Path("again"))
    assert torch.equal(load_encoder("again").encode("a fox")[0], load_encoder("encoder").encode("a fox")[0])
    assert load_encoder("encoder")(torch.tensor([[1, 2]]), output_hidden_states=True).hidden_states[0] is None


def test_a_stored_encoder_loads():
    torch.testing.assert_close(
        load_encoder("encoder").encode("a fox")[0], torch.tensor(EXPECTED["encoder"]), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("task", ["distill_hidden", "distill_logits", "sft", "pretrain"])
def test_a_stored_run_is_exported_evaluated_and_finished(task):
    run("export", f"runs/{task}")
    run("eval", f"runs/{task}")
    run(f"{task}.yaml")
    assert "unfinished" not in run("compare", f"runs/{task}")
    assert list(Path(f"runs/{task}/model").glob("*.safetensors"))
