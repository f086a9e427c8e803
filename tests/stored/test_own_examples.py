"""A folder that is given away holds its own examples and no others, and an export names none of its maker's paths."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import tiny
import tiny_pipelines
from harness import folder_from, run, summary
from stillhouse import TargetCache, load_encoder
from stillhouse.targets.shard import Shard
from stillhouse.targets.teacher import Teacher

PUBLIC = [f"a public prompt {i}" for i in range(20)]
MIXED = [prompt for i, public in enumerate(PUBLIC) for prompt in (public, f"SECRET {i}", f"SECRET again {i}")]
FIRST_FORMAT = Path(__file__).parents[1] / "format_v1"


def write(prompts):
    Path("p.jsonl").write_text("\n".join(json.dumps({"prompt": prompt, "completion": "Yes."}) for prompt in prompts))


def readable_in(folder, words):
    """The text of every row of every shard."""
    shards = [Shard(file) for file in Path(folder).glob("*_*.safetensors")]
    return "\n".join(words.decode(shard.read("ids").tolist()) for shard in shards)


def targets_in(folder):
    return {tuple(e.ids.tolist()): [x for x in (e.y, e.pooled) if x is not None] for e in TargetCache(folder)}


def disk(pattern):
    files = (file for folder in Path("cache").glob(pattern) for file in folder.rglob("*") if file.is_file())
    return sum({file.stat().st_ino: file.stat().st_size for file in files}.values())


@pytest.mark.parametrize(
    ("task", "storage"),
    [("distill_hidden", "bf16"), ("distill_hidden", "int8"), ("distill_logits", "sampled"), ("pipeline", "bf16")],
)
@pytest.mark.parametrize("place", ["cache_dir=cache", "teacher.cache=to_give"])
def test_removed_examples_are_not_in_the_new_cache_and_the_rest_keep_their_bits(
    world, monkeypatch, task, storage, place
):
    if task == "pipeline":
        pipeline = tiny_pipelines.save_text_parts("pipe", "StableDiffusionXL")
        file = tiny_pipelines.write_recipe(Path(), pipeline, "clip+", component="text_encoder_2")
    else:
        file = getattr(world, task)
    recipe = [file, "cache_dir=cache", "data.sources=p.jsonl", "data.val_size=0", f"teacher.storage={storage}"]
    write(MIXED)
    whole = folder_from("cache", *recipe)
    words = tiny_pipelines.tokenizer("clip") if task == "pipeline" else tiny.tokenizer()
    assert "SECRET" in readable_in(whole, words)
    write(PUBLIC)
    monkeypatch.setattr(Teacher, "__init__", None)
    smaller = folder_from("cache", *recipe, place)
    assert "SECRET" not in readable_in(smaller, words)
    assert not [file for file in smaller.rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()]
    before, after = targets_in(whole), targets_in(smaller)
    torch.testing.assert_close(after, {ids: before[ids] for ids in after}, atol=0, rtol=0)


def test_rows_are_copied_out_of_a_shard_of_the_first_format(monkeypatch):
    shutil.copytree(FIRST_FORMAT, ".", dirs_exist_ok=True)
    monkeypatch.setattr(Teacher, "__init__", None)
    for task in ("distill_hidden", "distill_logits"):
        before = targets_in(folder_from("cache", f"{task}.yaml"))
        shutil.rmtree(folder_from("cache", f"{task}.yaml"))
        smaller = TargetCache(folder_from("cache", f"{task}.yaml", "data.limit=1", "data.val_size=0"))
        assert sum(file["examples"] for file in smaller.meta["files"]) == len(smaller)
        after = targets_in(smaller.folder)
        torch.testing.assert_close(after, {ids: before[ids] for ids in after}, atol=0, rtol=0)


def test_a_copy_that_was_killed_is_made_again(world):
    recipe = [world.distill_hidden, "cache_dir=cache", "data.sources=p.jsonl"]
    write(MIXED)
    run("cache", *recipe)
    write(PUBLIC)
    folder = folder_from("cache", *recipe)
    unbroken = {file: file.read_bytes() for file in folder.glob("*.*") if file.is_file()}
    for file in (folder / "meta.json", *folder.glob("reused_*")):
        file.unlink()
    assert "0 new" in run("cache", *recipe)
    assert {file: file.read_bytes() for file in unbroken} == unbroken


def test_features_and_answers_hold_only_their_own_too(world):
    Path("p.txt").write_text("\n".join(MIXED))
    encoder = [world.distill_hidden, "cache_dir=cache", "data.sources=p.txt"]
    answers = ["generate", world.distill_logits, "cache_dir=cache", "data.sources=p.txt", "answers.max_tokens=4"]
    run(*encoder, "out=first")
    run(*answers)
    earlier = set(Path("cache").iterdir())
    Path("p.txt").write_text("\n".join(PUBLIC))
    run(*encoder, "out=second")
    assert "20 answers reused, 0 new" in run(*answers)
    (features,), (stored,) = (set(Path("cache").glob(f"{kind}-*")) - earlier for kind in ("features", "answers"))
    assert "public" in readable_in(features, tiny.tokenizer())
    assert "SECRET" not in readable_in(features, tiny.tokenizer())
    assert sum(len(json.loads(file.read_text("utf-8"))["answers"]) for file in stored.glob("*.json")) == len(PUBLIC)


def test_growth_after_a_removal_links_the_copy_and_not_the_original(world):
    tiny.save(Path("wide"), tiny.model(hidden_size=512))
    recipe = ["cache", world.distill_hidden, "cache_dir=cache", "data.sources=p.jsonl", "teacher.name=wide"]
    sizes = []
    for prompts in (MIXED, PUBLIC, [*PUBLIC, "one more", "and another"]):
        write(prompts)
        run(*recipe)
        sizes.append(disk("targets-*"))
    assert sizes[2] - sizes[1] < 0.25 * (sizes[1] - sizes[0])


def test_a_prompt_that_changes_its_split_does_not_cost_a_copy_of_its_shard(world):
    recipe = ["cache", world.distill_logits, "cache_dir=cache", "data.sources=p.jsonl", "teacher.storage=sampled"]
    write(MIXED)
    first = folder_from(*recipe, "data.val_size=10")
    second = folder_from(*recipe, "data.val_size=11")
    assert {file.stat().st_ino for file in first.glob("*.safetensors")} < {
        file.stat().st_ino for file in second.glob("*.safetensors")
    }


def paths_in(folder, top):
    return [file.name for file in Path(folder).rglob("*") if file.is_file() and str(top).encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("task", "more"),
    [
        ("sft", ["model.lora.rank=2"]),
        ("distill_logits", []),
        ("distill_hidden", ["model.lora.rank=2"]),
        ("pretrain", []),
    ],
)
def test_an_export_names_no_absolute_path(world, tmp_path, task, more):
    run(getattr(world, task), f"out={tmp_path / 'run'}", *more)
    assert paths_in("run/model", world.folder.parent) == []
    assert task == "pretrain" or "./student" in Path("run/model/README.md").read_text("utf-8")


def test_a_carried_pipeline_cache_follows_its_pipeline_and_the_export_needs_neither(tmp_path, monkeypatch):
    pipeline = tiny_pipelines.save_text_parts(tmp_path / "rented/pipe", "ZImage")
    recipe = tiny_pipelines.write_recipe(Path(), pipeline, "qwen3")
    run("cache", recipe, "teacher.cache=carried")
    shutil.move(pipeline, "flux")
    Path("flux/text_encoder/model.safetensors").unlink()
    output = run(recipe, "teacher.cache=carried", f"teacher.pipeline={tmp_path / 'flux'}")
    assert f"DiffusionPipeline.from_pretrained({json.dumps((tmp_path / 'flux').as_posix())}" in output
    assert summary("run")["finished"]
    assert paths_in("run/model", tmp_path) == []

    expected = load_encoder("run").encode("a fox")
    shutil.move("run/model", "given")
    shutil.rmtree("flux")
    monkeypatch.chdir("given")
    torch.testing.assert_close(load_encoder(".").encode("a fox"), expected)
