"""The command line and the recipe, and the mistakes that people make with them."""

import io
import json
import re
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
import yaml
from rich.console import Console

import reference
import tiny
from harness import MAIN, finish, launch, posix_only, refusal, resolved, run, start
from stillhouse import cli, console
from stillhouse.files import bundled
from stillhouse.tasks.lookup import load_recipe, recipe_schema


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        ("sft", "optim.learning_rate=1", "unknown key optim.learning_rate"),
        ("sft", "train.lr=1", "did you mean optim.lr?"),
        ("sft", "train.steps=many", "train.steps is 'many'"),
        ("sft", "data.sources=chat.jsonl", "chat.jsonl does not exist"),
        ("sft", "data.sources=empty.jsonl", "nothing to train on in empty.jsonl"),
        ("sft", "data.sources=pairs.jsonl", "pairs.jsonl:1: a record with ask, tell"),
        ("sft", "data.sources=[{path: qa.jsonl, columns: {prompt: q, completion: answer}}]", "no column 'q'"),
        ("sft", "data.val_size=1000", "data.val_size is 1000"),
        ("sft", "data.max_len=4096", "reads at most 512 tokens"),
        ("sft", "train.batch_tokens=64", "less than data.max_len"),
        ("sft", "model.name=./nowhere", "./nowhere: no such folder"),
        ("sft", "model.name=some/model", "launch/recipes/pretrain.yaml needs no download"),
        ("sft", "model=null", "model"),
        ("sft", "out=qa.jsonl", "cannot make the folder"),
        ("pretrain", "model.config.hiden_size=8", "did you mean hidden_size?"),
        ("sft", "model.lora.targets=[q_proj, vproj]", "the model has no vproj"),
        ("sft", "model.lora.targets=embed_tokens", "tied to the output head"),
        ("pretrain", "model.config.model_type=bert", "no causal language model"),
        ("pretrain", "model.config.num_key_value_heads=3", "the model does not run"),
        ("pretrain", "model.config.hidden_act=swiglu", "swiglu"),
        (
            "pretrain",
            "data.sources=[{path: qa.jsonl, columns: {prompt: question, completion: answer}}]",
            "is for chats",
        ),
        ("pretrain", "data.sources=empty.jsonl", "too few"),
        ("distill_hidden", "teacher.layers=[9]", "there is no layer 9"),
        ("distill_hidden", "teacher.storage=sampled", "is for task: distill_logits"),
    ],
)
def test_a_mistake_is_named(world, task, overrides, message):
    Path("empty.jsonl").touch()
    Path("qa.jsonl").write_text('{"question": "Why?", "answer": "So."}\n')
    Path("pairs.jsonl").write_text('{"ask": "Why?", "tell": "So."}\n')
    assert message in refusal(getattr(world, task), overrides)


def test_keys_of_another_task_get_a_warning(world):
    assert "warning" not in run("prepare", world.sft)
    assert "data.template has no effect on task: sft" in run("prepare", world.sft, "data.template=Q: {prompt}")


def test_a_recipe_error_exits_with_2_before_torch_is_imported(world):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", MAIN, world.sft, "sed=1"], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert result.stderr.endswith("unknown key sed: did you mean seed?\n")
    assert not re.search(r"Traceback| torch\n", result.stderr)


@pytest.mark.parametrize("config", ["one", "ddp2"])
def test_under_a_launcher_an_error_is_printed_once(world, config):
    output = launch(config, world.sft, "data.val_size=1000", succeeds=False, by=start)
    assert output.count("distinct examples; lower it") == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_may_be_typed_and_saved_as_people_do(encoding):
    text = (
        "task: pretrain\r\nout: ~/runs\r\noptim: {lr: 3e-4}\r\ntrain:\r\ndata: {sources: a.txt, train_tokens: "
        "20_000_000}\r\n"
    )
    Path("a.yaml").write_bytes(text.encode(encoding))
    recipe = load_recipe(Path("a.yaml"), ["--data.val_tokens=1e6", "data.sources[0].filter=score >= 3"])
    assert recipe.optim.lr == 3e-4
    assert recipe.data.train_tokens == 20_000_000
    assert recipe.data.val_tokens == 1_000_000
    assert recipe.out == (Path.home() / "runs").as_posix()
    assert recipe.data.sources[0].filter == "score >= 3"


def test_remote_code_runs_only_if_the_recipe_allows_it(world):
    folder = tiny.save(Path("custom"), tiny.model())
    (folder / "mine.py").write_text(
        "import pathlib\nimport transformers\npathlib.Path('ran').touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'mine'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text("utf-8")) | classes), "utf-8"
    )
    assert "trust_remote_code" in refusal(world.sft, "model.name=custom")
    assert not Path("ran").exists()
    run(world.sft, "model.name=custom", "model.trust_remote_code=true")
    assert Path("ran").exists()


def test_no_arguments_mean_the_demo():
    command, file, *overrides = cli.with_command([])
    recipe = load_recipe(Path(file), overrides)
    assert command == "train"
    assert recipe.task == "distill_hidden"
    assert recipe.out == "runs/demo"
    assert Path(recipe.data.sources[0].path).is_file()
    assert "did you mean train?" in refusal("trian")


@pytest.mark.parametrize("file", sorted(bundled.ROOT.glob("launch/recipes/*.yaml")), ids=lambda file: file.stem)
def test_every_shipped_recipe_is_valid(file):
    for source in load_recipe(file).data.sources:
        assert (bundled.ROOT / source.path).exists() or file.stem in ("fineweb_dclm", "shakespeare_char")


@pytest.mark.parametrize("file", sorted(bundled.ROOT.glob("accelerate_configs/*.yaml")), ids=lambda file: file.stem)
@posix_only
def test_every_shipped_config_is_valid(file):
    from accelerate.commands.config.config_args import load_config_from_file
    from deepspeed.runtime.zero.config import get_zero_config

    if name := load_config_from_file(str(file)).deepspeed_config.get("deepspeed_config_file"):
        assert get_zero_config(json.loads((bundled.ROOT / name).read_text("utf-8"))).stage == 2


def test_a_gpu_config_needs_no_count_of_cards(world):
    """`num_processes: auto` goes through the real launcher, which here finds no card and starts what it is told."""
    output = finish(start("zero2_offload", MAIN, "plan", world.sft))
    assert "ZeRO-2 with offload" in output


def test_the_sweeps_parameters_are_recipe_keys():
    for key, choices in yaml.safe_load((bundled.ROOT / "launch/sweep.yaml").read_text("utf-8"))["parameters"].items():
        assert load_recipe(bundled.DEMO, [f"--{key}={choices['values'][0]}"]).flat()[key] == choices["values"][0]


def test_the_recipe_reference_is_current():
    assert (bundled.ROOT / "docs/recipe.md").read_text("utf-8") == reference.page(), "run `python tests/reference.py`"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("optim.learning_rate", "optim.lr"),
        ("optim.learnig_rate", "optim.lr"),
        ("train.batch_size", "train.batch_tokens"),
        ("train.max_steps", "train.steps"),
        ("train.step", "train.steps"),
        ("output_dir", "out"),
        ("model.lora.r", "model.lora.rank"),
        ("data.max_seq_length", "data.max_len"),
        ("trian.steps", "train"),
        ("teacher.load_in_4bit", "teacher.quantize"),
        ("teacher.model_name", "teacher.name"),
        ("teacher.model", "teacher.name"),
        ("teacher.dtype", "teacher.precision"),
        ("teacher", "teacher.name"),
        ("model.path", "model.name"),
        ("train.seed", "seed"),
        ("answers.max_length", "answers.max_tokens"),
        ("distill.alpha", "distill.ce_weight"),
        ("optim.banana", None),
        ("flash_attention", None),
    ],
)
def test_a_hint_knows_other_trainers_words_and_is_never_far(world, typed, meant):
    message = refusal(world.sft, f"{typed}=1")
    assert message.endswith(f"did you mean {meant}?" if meant else "lists the keys")


@pytest.mark.parametrize(
    ("typed", "hint"), [("sft", "train launch/recipes/sft.yaml"), ("merge", "mean export?"), ("banana", "--help")]
)
def test_so_does_a_hint_for_a_command(typed, hint):
    assert hint in refusal(typed)


def test_an_overrides_value_may_follow_a_space(world):
    spaced = ["--optim.lr", "1e-4", "--count", "1", "--teacher.layers", "-1", "--json", "--seed=1"]
    assert cli.with_command(["inspect", "r", *spaced])[2:] == [
        *("--optim.lr=1e-4", "--count", "1", "--teacher.layers=-1", "--json", "--seed=1")
    ]
    assert cli.with_command(["--seed", "1"])[-1] == "--seed=1"
    assert "train.steps is 'many'" in refusal(world.sft, "--train.steps", "many")
    assert "is not an override" in refusal(world.sft, "--train.steps")


def test_the_version_is_the_packages():
    project = tomllib.loads((bundled.ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert run("--version") == f"stillhouse {project['version']}\n"


def test_init_writes_a_schema_that_takes_our_recipes_and_finds_mistakes():
    run("init", "mine")
    schema = json.loads(Path("mine/launch/recipes/recipe.schema.json").read_text("utf-8"))
    assert schema == json.loads(json.dumps(recipe_schema())), "run `python tests/reference.py`"
    check = jsonschema.Draft202012Validator(schema)
    check.check_schema(schema)
    for file in Path("mine/launch/recipes").glob("*.yaml"):
        assert file.read_text("utf-8").startswith("# yaml-language-server: $schema=recipe.schema.json\n")
        check.validate(yaml.safe_load(file.read_text("utf-8")))
        check.validate(load_recipe(file).as_tree())
    short = {"task": "sft", "model": {"name": "m", "lora": True}, "data": {"sources": "a.jsonl"}, "optim": None}
    check.validate(short)
    check.validate(short | {"task": "mine:Task", "smoothing": 0.1})
    for mistake in ({"optim": {"learning_rate": 1}}, {"optim": {"lr": "fast"}}, {"task": "dpo"}, {"sed": 1}):
        assert not check.is_valid(short | mistake)


def test_init_never_overwrites_an_edited_file():
    run("init", "mine")
    Path("mine/launch/recipes/sft.yaml").write_text("edited")
    assert "differs" in refusal("init", "mine")
    assert Path("mine/launch/recipes/sft.yaml").read_text("utf-8") == "edited"


def test_the_time_left_follows_a_new_pace(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(cli.console, "time", clock)
    now = 0
    with cli.console.progress("training", 100) as show:
        for step in range(1, 93):
            now += 1 if step <= 90 else 60
            show(step, new_pace=step == 91)
    assert capsys.readouterr().out.splitlines()[-1] == "training: 92/100, 0:08:00 left"


@pytest.mark.parametrize(
    "typed", ["seed=7 RECIPE", "--seed 7 RECIPE", "train seed=7 RECIPE", "seed=7 train RECIPE", "seed=1 RECIPE seed=7"]
)
def test_an_override_may_come_before_the_recipe(world, typed):
    run(*(world.sft if word == "RECIPE" else word for word in typed.split()))
    assert (resolved("run")["task"], resolved("run")["seed"]) == ("sft", 7)


def test_the_value_of_an_option_is_no_override():
    assert cli.with_command(["chat", "--system", "a=b", "run"]) == ["chat", "run", "--system", "a=b"]


def test_the_progress_bar_shows_the_time_left_in_80_columns(monkeypatch):
    screen = Console(file=io.StringIO(), force_terminal=True, width=80, color_system=None)
    monkeypatch.setattr(console, "terminal", screen)
    with console.progress("training", 100_000) as show:
        for step in (1, 2, 3):
            time.sleep(0.01)
            show(step, "loss 0.002338, gradient norm 0.0363, 21,633 tokens/s")
    assert re.search(r"training .* 3/100000 +\d+:\d\d:\d\d loss 0.002338", screen.file.getvalue())
