"""Only the user's own recipe, argument or flag lets code run. A stored folder never does."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

import tiny
import tiny_pipelines
from harness import folder_from, refusal, resolved, run, tensors_in
from stillhouse import UserError, load_encoder
from stillhouse.targets.meta import write_checked

CODE = """import pathlib
import transformers
pathlib.Path({marker!r}).touch()
class Own(transformers.LlamaForCausalLM): pass
class Tower(transformers.LlamaModel): pass
"""


def edit(file, change):
    content = json.loads(Path(file).read_text("utf-8"))
    change(content)
    Path(file).write_text(json.dumps(content))


@pytest.fixture
def marker(monkeypatch):
    """The model in `theirs` has code of its own, which makes this file."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(Path("modules").resolve()))
    marker, folder = Path("marker").resolve(), tiny.save(Path("theirs"), tiny.model())
    (folder / "own.py").write_text(CODE.format(marker=str(marker)))
    classes = {"AutoModelForCausalLM": "own.Own", "AutoModel": "own.Tower"}
    edit(folder / "config.json", lambda config: config.update(auto_map=classes))
    yield marker
    forget_the_code()


def forget_the_code():
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def test_a_cache_fills_in_only_the_keys_that_describe_it(world, marker):
    folder = folder_from("cache", world.distill_hidden, "teacher.cache=given")
    meta = json.loads((folder / "meta.json").read_text("utf-8"))
    meta["identity"] |= {"model.name": "theirs", "model.trust_remote_code": True, "optim.lr": 9.0}
    (folder / "meta.json").unlink()
    write_checked(folder / "meta.json", meta)
    run(world.distill_hidden, "teacher={cache: given}", "data={}")
    recipe = resolved("run")
    assert not marker.exists()
    assert (recipe["model"]["name"], recipe["optim"]["lr"]) == (world.student.as_posix(), 3e-3)
    assert recipe["data"]["negatives"] == ["blurry"]


@pytest.mark.parametrize(
    "command", [["chat", "--max-tokens", 2], ["eval"], ["export", "--to", "again"]], ids=lambda c: c[0]
)
def test_a_runs_model_runs_its_code_only_with_the_flag(world, marker, monkeypatch, command):
    run(world.sft, "model.name=theirs", "model.trust_remote_code=true")
    marker.unlink()
    forget_the_code()
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    message = refusal(command[0], "run", *command[1:])
    assert "own.py" in message
    assert "--trust-remote-code" in message
    assert not marker.exists()
    run(command[0], "run", *command[1:], "--trust-remote-code")
    assert marker.exists()


def test_a_run_that_was_trusting_but_has_no_code_needs_no_flag(world):
    run(world.sft, "model.trust_remote_code=true")
    torch.testing.assert_close(tensors_in(folder_from("export", "run", "--to", "again")), tensors_in("run/model"))


def test_an_export_needs_no_trust_in_the_teacher(world, marker):
    run(world.distill_hidden, "teacher.name=theirs", "teacher.trust_remote_code=true", "cache_dir=cache")
    run("export", "run", "--to", "again")
    assert "own.py" in refusal("eval", "run")
    run("eval", "run", "teacher.trust_remote_code=true")


@pytest.mark.parametrize(
    "names",
    [
        {"config_module": "dynamic_module_utils", "config_class": "get_class_from_dynamic_module"},
        {"module": "transformers.pipelines", "class": "pipeline"},
        {"class": "repeat_kv"},
        {"attention": "someone/kernel"},
    ],
)
def test_an_encoders_config_can_name_only_a_models_classes(world, marker, names):
    run(world.distill_hidden)
    arguments = {"class_reference": "own.Own", "pretrained_model_name_or_path": "theirs"}
    edit("run/model/config.json", lambda config: config["student"].update(names))
    edit(
        "run/model/config.json",
        lambda config: config["student"].update({"config": arguments} if len(names) > 1 else {}),
    )
    with pytest.raises(UserError, match="this encoder's"):
        load_encoder("run")
    assert not marker.exists()


def test_an_encoder_whose_student_has_code_loads_only_if_trusted(world, marker):
    run(world.distill_hidden, "model.name=theirs", "model.trust_remote_code=true", "cache_dir=cache")
    marker.unlink()
    forget_the_code()
    with pytest.raises(UserError, match=r"own\.py"):
        load_encoder("run")
    assert not marker.exists()
    assert len(load_encoder("run", trust_remote_code=True).encode("a fox")) == 1


def test_a_pipelines_index_can_name_no_module_to_import(marker):
    recipe = tiny_pipelines.write_recipe(Path(), tiny_pipelines.save_whole_flux("pipe"), "t5")
    shutil.copy("theirs/own.py", "planted.py")
    edit("pipe/model_index.json", lambda index: index.update(scheduler=["planted", "Own"]))
    assert "planted.Own, which is code that we do not run" in refusal(recipe, "downstream.steps=1")


def test_eval_writes_only_into_a_cache_that_exists_or_into_the_run(world):
    run(world.sft, "cache_dir=somewhere")
    shutil.rmtree("somewhere")
    run("eval", "run")
    assert not Path("somewhere").exists()
    assert list(Path("run/cache").glob("tokens-*"))
