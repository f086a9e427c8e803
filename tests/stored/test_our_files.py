"""Telling our files from the user's, by content and not by file times."""

import shutil
from pathlib import Path

import pytest

from harness import inspected, run


def test_an_edited_checkpoint_is_not_pruned_in_a_copy_with_new_file_times(world):
    recipe = [world.sft, "checkpoint.every=1", "train.steps=10"]
    run(*recipe, "train.stop_at=3")
    mine = Path("checkpoints/step-00000002/kept/tokenizer/chat_template.jinja")
    Path("run", mine).write_text("my own template")
    shutil.copytree("run", "copy", copy_function=shutil.copyfile)
    Path("copy/checkpoints/step-00000002/manifest.json").touch()
    run(*recipe, "out=copy")
    assert Path("copy", mine).read_text("utf-8") == "my own template"
    assert not Path("copy/checkpoints/step-00000003").exists()


@pytest.mark.parametrize("source", [".", "**/*.json*", "*"])
@pytest.mark.parametrize("out", ["runs/a", "."])
def test_a_folder_or_a_pattern_never_takes_in_our_caches_or_runs(world, source, out):
    shutil.copy(world.chats, "chats.jsonl")
    recipe = [world.distill_logits, f"data.sources={source}", "cache_dir=cache"]
    before = inspected(*recipe)
    run(*recipe, "out=runs/unbroken", "teacher.cache=named")
    run("export", "runs/unbroken", "--to", "exported")
    run("eval", "runs/unbroken")
    run(*recipe, f"out={out}", "train.stop_at=2")
    assert inspected(*recipe) == before
    assert "Resuming" in run(*recipe, f"out={out}")


def test_the_users_files_in_a_run_and_answers_that_are_named_are_read(world):
    run(world.sft)
    shutil.copy(world.chats, "run/mine.jsonl")
    assert len(inspected(world.sft, "data.sources=run")) == len(inspected(world.sft))
    file = run("generate", world.distill_logits, f"data.sources={world.prompts}", "answers.max_tokens=2", "cache_dir=c")
    assert inspected(world.sft, f"data.sources={Path(file.splitlines()[-1]).with_name('train-*.jsonl')}")
