"""Driving Stillhouse from Python, and with a task of one's own. The example is the one in docs/python.md."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pydantic
import pytest
import torch
import torch.nn.functional as F
import yaml
from transformers import AutoModelForCausalLM

import stillhouse
from harness import (
    assert_identical,
    column,
    finish,
    folder_from,
    inspected,
    log,
    refusal,
    resolved,
    run,
    start,
    summary,
)
from stillhouse.files import bundled
from stillhouse.recipe import roles
from stillhouse.recipe.source import Source
from stillhouse.tasks.lookup import load_recipe

PAGE = (bundled.ROOT / "docs/python.md").read_text("utf-8")
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
# In place of the page's task: one that reads chats, and counts its starts.
COUNTING = """
class Bigrams(stillhouse.Task):
    starts = 0

    def build(self):
        self.module = Table(self.config.vocab_size, self.config.vocab_size)

    def state_dict(self):
        return {"starts": self.starts + 1}

    def load_state_dict(self, state):
        self.starts = state["starts"]

    def export(self, folder):
        (folder / "starts.txt").write_text(str(self.starts))
"""


@pytest.fixture(autouse=True)
def own_modules(in_a_scratch_folder, monkeypatch):
    Path("smoothed.py").write_text(BLOCKS[1])
    Path("bigrams.py").write_text(BLOCKS[2] + COUNTING)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("smoothed", "bigrams"):
        sys.modules.pop(name, None)


def test_the_pages_commands_work_as_printed(world, capsys):
    Path("bigrams.py").write_text(BLOCKS[2])
    Path("launch/recipes").mkdir(parents=True)
    shutil.copy(world.sft, "launch/recipes/sft.yaml")
    shutil.copy(world.pretrain, "launch/recipes/pretrain.yaml")
    exec(BLOCKS[0], {})
    assert capsys.readouterr().out.endswith(f"{summary('runs/slower')['val']['loss']}\n")
    for line in re.findall(r"```bash\nstillhouse (.*)\n", PAGE):
        run(*line.split())
    assert resolved("runs/smoothed")["smoothing"] == 0.2
    assert torch.load("runs/bigrams/model/table.pt").isfinite().all()


def test_a_path_and_a_dict_train_alike_and_return_the_summary(world):
    tree = yaml.safe_load(world.sft.read_text("utf-8")) | {"out": Path("from_dict"), "guard": None, "seed": np.int64(0)}
    before = str(tree)
    assert stillhouse.train(world.sft) == summary("run")
    assert stillhouse.train(tree, ["log.every=1"]) == summary("from_dict")
    assert str(tree) == before
    assert_identical("run", "from_dict")
    assert stillhouse.train(str(world.sft)) == summary("run")  # which is finished by now


def test_a_mistake_is_an_ordinary_exception(world):
    with pytest.raises(stillhouse.UserError, match=r"did you mean optim\.lr"):
        stillhouse.train(world.sft, ["train.lr=1"])


def test_it_works_in_a_thread_and_leaves_torchs_settings_alone(world):
    threads = torch.get_num_threads()
    with ThreadPoolExecutor() as pool:
        found = pool.submit(stillhouse.train, world.sft, ["train.deterministic=true", "train.threads=3"]).result()
    assert found["finished"]
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.get_num_threads() == threads


def test_the_example_trains_on_the_loss_that_it_defines(world):
    run(
        world.sft,
        "task=smoothed:Smoothed",
        "smoothing=0.3",
        "data.val_size=0",
        "train.epochs=1",
        "train.batch_tokens=4096",
        "log.every=1",
    )
    model, total, weight = AutoModelForCausalLM.from_pretrained(world.student), 0, 0
    for example in inspected(world.sft, "data.val_size=0"):
        ids, weights = torch.tensor(example["ids"]), torch.tensor(example["weights"])
        total += (
            F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none", label_smoothing=0.3)
            @ weights[1:]
        )
        weight += weights.sum()
    (total / weight).backward()
    assert column("run", "loss") == pytest.approx([(total / weight).item()], rel=1e-5)
    assert column("run", "grad_norm") == pytest.approx(
        [torch.nn.utils.get_total_norm(p.grad for p in model.parameters()).item()], rel=1e-4
    )
    assert resolved("run")["smoothing"] == 0.3


def test_a_tasks_own_keys_are_checked_and_guard_its_resume(world):
    recipe = [world.sft, "task=smoothed:Smoothed"]
    assert "did you mean smoothing?" in refusal(*recipe, "smothing=0.2")
    run(*recipe, "train.stop_at=2")
    assert "smoothing: 0.1 -> 0.2" in refusal(*recipe, "smoothing=0.2")


def test_a_task_from_scratch_resumes_with_its_state_and_exports_from_elsewhere(world, monkeypatch):
    recipe = [world.sft, "task=bigrams:Bigrams", "optim.lr=0.1"]
    run(*recipe, "out=unbroken")
    run(*recipe, "train.stop_at=2")
    run(*recipe)
    assert column("run", "loss") == column("unbroken", "loss")
    assert summary("run")["val"]["loss"] < summary("run")["val_at_start"]["loss"]
    sys.path.remove(str(Path.cwd()))
    del sys.modules["bigrams"]
    monkeypatch.chdir("unbroken")
    assert "bigrams:Bigrams" in refusal("export", "../run", "--to", "again")
    assert "bigrams" not in sys.modules
    assert (folder_from("export", "../run", "--to", "again", "--trust-remote-code") / "starts.txt").read_text(
        "utf-8"
    ) == "2"


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("stf", "it should be distill_hidden, distill_logits, pretrain, sft, or module:Class"),
        ("nowhere:Task", "there is no module nowhere"),
        ("smoothed:F", "has no subclass of stillhouse.Task called F"),
        ("stillhouse:Task", "must define build, export"),
    ],
)
def test_a_task_that_cannot_be_loaded_is_named(world, task, message):
    assert message in refusal(world.sft, f"task={task}")


@pytest.mark.parametrize("config", ["ddp2", "zero2"])
def test_a_script_trains_twice_under_a_launcher_with_its_own_task(world, config):
    Path("script.py").write_text(
        "import json, os, pathlib, stillhouse\n"
        "from smoothed import Smoothed\n"
        f"common = ['{world.sft}', ['task=smoothed:Smoothed', 'log.every=1', 'optim.eps=1e-5']]\n"
        "stillhouse.train(common[0], [*common[1], 'train.stop_at=2'])\n"
        "pathlib.Path(os.environ['RANK'] + '.json').write_text(json.dumps(stillhouse.train(*common)))\n"
    )
    finish(start(config, "script.py"))
    assert [json.loads(Path(f"{rank}.json").read_text("utf-8")) for rank in (0, 1)] == [summary("run")] * 2
    assert any("rank1/grad_norm" in row for row in log("run"))
    run(world.sft, "task=smoothed:Smoothed", "optim.eps=1e-5", "out=alone")
    assert column("run", "loss") == pytest.approx(column("alone", "loss"), rel=1e-4)


def test_a_recipe_cannot_be_changed_in_place(world):
    recipe = load_recipe(world.sft)
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        recipe.train.steps = 9
    assert recipe.updated({"train.steps": 9}).train.steps == 9
    assert recipe.train.steps == 4


def test_a_new_key_of_a_source_changes_no_fingerprint_until_it_is_set():
    class Later(Source):
        comment: str = roles.key("", "It shapes nothing.")
        encoding: str = roles.key("utf-8", "It shapes all.", shapes=roles.ALL_KINDS, unstated="utf-8")

    today = roles.cache_settings(Source(path="a"), roles.CHATS)
    assert roles.cache_settings(Later(path="a", comment="mine"), roles.CHATS) == today
    assert roles.cache_settings(Later(path="a", encoding="latin-1"), roles.CHATS) == today | {"encoding": "latin-1"}
