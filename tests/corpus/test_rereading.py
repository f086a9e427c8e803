"""Tokens and targets that an earlier release stored are not reused where it misread the sources."""

import shutil
from pathlib import Path

import pytest

from harness import folder_from, inspected, run
from stillhouse import TargetCache
from stillhouse.corpus import prompts, rereading
from stillhouse.corpus.text import spool

RELEASED = Path(__file__).parents[1] / "format_v1"


@pytest.fixture
def as_an_earlier_release(monkeypatch):
    """Runs a command with a reader that mistakes one word."""

    def as_an_earlier_release(*arguments):
        with monkeypatch.context() as earlier:
            earlier.setattr(rereading, "READING", 1)
            for module in (prompts, spool):
                earlier.setattr(
                    module, "only_text", lambda *given, read=module.only_text: read(*given).replace("fox", "f")
                )
            return folder_from(*arguments)

    Path("p.txt").write_text("\n".join(["a fox at dawn", *(f"a cat of {n} summers" for n in range(30))]))
    return as_an_earlier_release


@pytest.mark.parametrize("task", ["distill_hidden", "pretrain"])
def test_misread_tokens_are_made_again_once(world, as_an_earlier_release, task):
    recipe = [getattr(world, task), "data.sources=p.txt"]
    stale = as_an_earlier_release("prepare", *recipe, "cache_dir=cache")
    assert "read the sources otherwise" in run("prepare", *recipe, "cache_dir=cache")
    assert "earlier release" not in run("prepare", *recipe, "cache_dir=cache")
    found, afresh = ([row["ids"] for row in inspected(*recipe, f"cache_dir={name}")] for name in ("cache", "afresh"))
    assert found == afresh
    assert stale.is_dir()


@pytest.mark.parametrize("place", ["cache_dir=cache", "teacher.cache=mine"])
def test_a_cache_of_misread_examples_is_only_the_start_of_a_right_one(world, as_an_earlier_release, place):
    recipe = [world.distill_hidden, "data.sources=p.txt", "cache_dir=cache", place]
    stale = as_an_earlier_release("cache", *recipe)
    output = run("cache", *recipe)
    right = TargetCache(output.splitlines()[-1])
    assert "a fox at dawn" in [example.text for example in right]
    assert "33 examples reused, 1 new" in output
    assert right.meta["fingerprint"] != TargetCache(stale).meta["fingerprint"]
    assert folder_from("cache", *recipe) == right.folder


def test_what_the_release_read_rightly_is_checked_once_and_kept():
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    assert "read once more" in run("prepare", "sft.yaml", "data.split_by=tokens")
    output = run("prepare", "sft.yaml", "data.split_by=tokens")
    assert "read once more" not in output
    assert (RELEASED / output.splitlines()[-1]).is_dir()
