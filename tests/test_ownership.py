"""Stillhouse removes and overwrites only what it wrote, unchanged."""

import random
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from harness import column, flip_a_bit, refusal, run, summary, tensors_in
from stillhouse import TrainMonitor
from stillhouse.errors import UserError
from stillhouse.files import bundled, storage

OUR_NAMES = (
    "recipe.yaml", "metrics.csv", "log.jsonl", "summary.json", "curves.png", "compare.png", "eval-step-00000005.json",
    "README.md", "config.json", "model.safetensors", "tokenizer/tokenizer.json", "meta.json", "manifest.json",
    "shard_00000.safetensors", "model/README.md", "wandb/id.json", "checkpoints/step-00000009/notes.txt",
)  # fmt: skip
OTHER_NAMES = ("notes.txt", "model.gguf", "mine/a.png", ".notes.tmp.txt", "model/q4.gguf")


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("seed", range(6))
def test_files_planted_around_every_commands_outputs_are_all_intact(world, seed):
    """Every other seed also takes names that we use, and edits our own files."""
    chance, planted, hostile = random.Random(seed), {}, seed % 2
    recipe = [
        world.distill_hidden if seed % 3 else world.sft,
        "cache_dir=cache",
        "checkpoint.every=1",
        "checkpoint.keep=1",
    ]
    commands = [
        ["prepare", *recipe],
        ["cache", world.distill_hidden, "cache_dir=cache", "teacher.cache=targets", "--to-pt", "pt"],
        [*recipe, "train.steps=5", "train.stop_at=2"],
        [*recipe, "train.steps=5"],
        ["eval", "run"],
        ["export", "run"],
        ["export", "run", "--checkpoint", "4"],
        ["export", "run", "--to", "exported"],
        [*recipe, "train.steps=10"],
        ["compare", "run", "--to", chance.choice(["run", "pictures", "compare.png"])],
        ["compare", "run"],
        ["trim-vocab", world.sft, "cache_dir=cache", "--to", "trimmed"],
        ["init", "."],
    ]
    for command in commands:
        visible = [path for path in sorted(Path().rglob("*")) if not re.search(r"(^|/)\.", str(path))]
        folders = [Path(), Path("run"), Path("pictures"), *filter(Path.is_dir, visible)]
        places = [chance.choice(folders) / chance.choice(OTHER_NAMES) for _ in range(6)]
        if hostile:
            places.append(chance.choice(folders) / chance.choice(OUR_NAMES))
            places += chance.sample(files := list(filter(Path.is_file, visible)), min(len(files), 1))
        for place in places:
            place.parent.mkdir(parents=True, exist_ok=True)
            if place.is_file() and place.read_bytes() in planted.values():
                continue
            planted[place, len(planted)] = content = f"mine {chance.random()}\n".encode()
            place.write_bytes(content)
        with suppress(*[UserError] * hostile):
            run(*command)
        everything = set(contents().values())
        assert [place for place, content in planted.items() if content not in everything] == [], command
    if not hostile:
        moved = [place for (place, _), content in planted.items() if not place.is_file()]
        assert all(place.is_relative_to("run/checkpoints") for place in moved)  # with their checkpoint, to superseded/


def test_only_two_modules_delete_or_overwrite():
    calls = re.compile(r"rmtree\(|\.unlink\(|os\.(remove|truncate|replace|rename)\(|\.rename\(|shutil\.move\(")
    files = (bundled.ROOT / "trainer").rglob("*.py")
    assert {file.name for file in files if calls.search(file.read_text("utf-8"))} == {"disks.py", "ownership.py"}
    callers = (bundled.ROOT / "trainer").rglob("*.py")
    using = {file.name for file in callers if re.search(r"disks\.(move|delete)\(", file.read_text("utf-8"))}
    assert using == {"storage.py", "ownership.py"}


@pytest.fixture(scope="module")
def made(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(world.sft, "train.steps=5", f"out={folder}/run")
    return folder


@pytest.fixture
def finished(world, made, in_a_scratch_folder):
    """The command that made `run`."""
    shutil.copytree(made, ".", dirs_exist_ok=True)
    return [world.sft, "train.steps=5"]


def test_compare_draws_into_a_folder_and_replaces_only_its_own_picture(finished):
    before = contents("run")
    for folder in ("run", ".", "."):
        assert run("compare", "run", "--to", folder).splitlines()[-1] == f"Curves: {Path(folder, 'compare.png')}"
    assert before.items() <= contents("run").items()
    Path("photo.png").write_text("mine")
    assert "photo.png is not as Stillhouse wrote it" in refusal("compare", "run", "--to", "photo.png")


@pytest.mark.parametrize("name", ["recipe.yaml", "metrics.csv", "log.jsonl", "summary.json", "model/config.json"])
def test_a_run_does_not_begin_among_files_with_the_names_of_its_own(world, name):
    Path("run/model").mkdir(parents=True)
    shutil.copy(world.chats, f"run/{name}")
    sources = ["data.sources=run/log.jsonl"] if name == "log.jsonl" else []
    assert f"run/{name.partition('/')[0]}" in refusal(world.sft, *sources, "cache_dir=cache")
    assert Path("run", name).read_bytes() == world.chats.read_bytes()
    assert not Path("cache").exists()


def test_a_run_does_not_export_over_its_base_model(world, finished):
    before = contents(shutil.copytree(world.student, "model"))
    message = refusal(*finished, "checkpoint.resume_from=run", "model.name=model", "out=.")
    assert "this run reads model" in message
    assert contents("model") == before


def test_a_cache_does_not_begin_in_a_folder_that_has_a_tokenizer(world):
    Path("mine/tokenizer").mkdir(parents=True)
    Path("mine/tokenizer/vocab.txt").write_text("mine")
    assert "mine/tokenizer is not as" in refusal("cache", world.distill_hidden, "teacher.cache=mine")
    assert Path("mine/tokenizer/vocab.txt").read_text("utf-8") == "mine"


@pytest.mark.parametrize("linked", [False, True])
def test_what_the_user_put_in_an_export_outlives_exporting_again_and_training_longer(finished, linked):
    if linked:
        Path("run/model").rename("disk")
        Path("run/model").symlink_to("../disk")
    mine = {Path("run/model/q4.gguf"): "weights", Path("run/model/README.md"): "# My card"}
    for path, text in mine.items():
        path.write_text(text)
    before = tensors_in("run/model/")
    for command in (["export", "run"], [*finished, "train.steps=10"])[:: -1 if linked else 1]:
        run(*command)
        assert {path: path.read_text("utf-8") for path in mine} == mine
    assert Path("run/model").is_symlink() == linked
    torch.testing.assert_close(tensors_in("run/superseded/model"), before, atol=0, rtol=0)
    assert not any(map(torch.equal, tensors_in("run/model/").values(), before.values()))


def test_edited_settings_of_an_export_are_named_before_any_work(finished):
    Path("run/model/generation_config.json").write_text('{"temperature": 0.3}')
    for command in (["export", "run"], [*finished, "train.steps=10"]):
        assert "run/model/generation_config.json is not as Stillhouse wrote it" in refusal(*command)
    assert summary("run")["step"] == 5
    assert "nothing to train" in run(*finished)


def test_an_export_without_its_checksums_is_the_users(finished):
    shutil.rmtree(f"run/model/{storage.NOTES}")
    before = contents("run/model")
    assert "run/model/config.json is not as Stillhouse wrote it" in refusal("export", "run")
    assert contents("run/model") == before


def test_a_checkpoint_with_a_users_file_or_edit_is_not_pruned(world):
    recipe = [world.sft, "checkpoint.every=1", "checkpoint.keep=3", "train.steps=8", "optim.schedule=constant"]
    run(*recipe, "train.stop_at=3")
    Path("run/checkpoints/step-00000001/notes.txt").write_text("mine")
    flip_a_bit(Path("run/checkpoints/step-00000002/tensors_0.safetensors"))
    run(*recipe)
    assert [int(path.name[5:]) for path in sorted(Path("run/checkpoints").iterdir())] == [1, 2, 6, 7, 8]


def test_an_edited_recipe_in_the_runs_folder_is_used_and_left_as_typed(finished):
    path = Path("run/recipe.yaml")
    path.write_text(text := "# longer\n" + path.read_text("utf-8").replace("steps: 5", "steps: 10"), "utf-8")
    run(path, "out=run")
    assert len(column("run", "step")) == 10
    assert path.read_text("utf-8") == text
    run(*finished, "train.steps=15")
    run(*finished, "out=other")
    assert re.search(r"train\.steps +15 +5", run("compare", "run", "other"))


def test_the_monitor_keeps_a_file_that_is_not_its_own():
    Path("monitor_log.csv").write_text("my,own\n1,2\n")
    model = torch.nn.Linear(1, 1)
    model(torch.ones(1)).backward()
    TrainMonitor().step(1.0, model, 1)
    assert Path("monitor_log.yours.csv").read_text("utf-8") == "my,own\n1,2\n"


def test_older_weights_of_the_same_size_are_not_taken_for_ours(world, finished):
    shutil.copy2(world.student / "model.safetensors", "run/model")
    assert "run/model/model.safetensors is not as" in refusal("export", "run")


def test_an_edit_that_keeps_the_cards_length_outlives_two_exports(finished):
    card = Path("run/model/README.md")
    card.write_text(text := card.read_text("utf-8").replace("Steps", "STEPS"), "utf-8")
    for _ in range(2):
        run("export", "run")
    assert card.read_text("utf-8") == text
