"""`data.validation`, and which examples a run is validated on without it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import tiny
from harness import folder_from, refusal, run, summary
from stillhouse import TargetCache, load_encoder
from stillhouse.corpus.examples import read_all
from stillhouse.stages.tokens import prepare_tokens
from stillhouse.tasks import lookup

PROMPTS = (tiny.DATA / "prompts.txt").read_text("utf-8").splitlines()[:330:3]
TASKS = ["distill_hidden", "distill_logits", "sft", "pretrain"]


def write(name, texts):
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return name


def splits(recipe, *overrides):
    corpus = prepare_tokens(lookup.load_recipe(recipe, overrides)).corpus
    return {name: read_all(part) for name, part in corpus.splits.items()}


@pytest.mark.parametrize("task", TASKS[:3])
def test_all_of_it_is_scored_and_its_copies_are_dropped_from_training(world, task, capsys):
    files = [f"data.sources={write('t.jsonl', PROMPTS[:50])}", f"data.validation={write('v.jsonl', PROMPTS[45:65])}"]
    found = splits(getattr(world, task), *files, "data.max_len=128")
    assert [example.source for example in found["val"]] == [f"v.jsonl:{line}" for line in range(1, 21)]
    assert [example.source for example in found["train"]] == [f"t.jsonl:{line}" for line in range(1, 46)]
    assert "5 training examples dropped" in capsys.readouterr().out


def test_text_is_scored_whole_and_its_documents_are_dropped_from_training(world):
    book = "It was a long and rainy chapter. " * 3000
    Path("book.txt").write_text(book)
    sources = f"data.sources=[{write('t.jsonl', PROMPTS[:50])}, book.txt]"
    held = [*PROMPTS[45:65], book]
    output = run("prepare", world.pretrain, sources, f"data.validation={write('v.jsonl', held)}", "data.val_size=2")
    for name, texts in (("train", PROMPTS[:45]), ("val", held)):
        ids = np.fromfile(Path(output.splitlines()[-1], f"{name}.bin"), "<u2").tolist()
        assert tiny.tokenizer().decode(ids, skip_special_tokens=True) == "".join(texts)
    assert "6 training documents dropped" in output


def test_ready_made_token_files_take_a_validation_text(world):
    folder = folder_from("prepare", world.pretrain)
    val = splits(world.pretrain, f"data.sources={folder}", f"data.validation={write('v.jsonl', ['a fox'])}")["val"]
    assert tiny.tokenizer().decode(val[0].ids, skip_special_tokens=True) == "a fox"


@pytest.mark.parametrize("task", TASKS)
def test_eval_on_a_file_gives_what_a_run_validated_on_it_gives_and_overwrites_nothing(world, task):
    held = f"data.validation={write('v.jsonl', [*PROMPTS[60:92], PROMPTS[60]])}"
    whole = ["data.val_size=0", "data.val_tokens=0"][: 1 + (task == "pretrain")]
    recipe = [getattr(world, task), f"data.sources={write('t.jsonl', PROMPTS[:50])}", *whole]
    run(*recipe, held, "out=validated")
    run(*recipe, "out=plain")
    own = folder_from("eval", "validated")
    paths = [folder_from("eval", name, held) for name in ("plain", "plain", "validated")]
    assert len({own, *paths}) == 4
    for key in ("val", "val_at_start"):
        assert json.loads(paths[0].read_text("utf-8"))[key]["loss"] == pytest.approx(
            summary("validated")[key]["loss"], rel=2e-3
        )


def test_eval_on_a_file_uses_the_runs_mean_and_needs_neither_its_sources_nor_its_cache(world):
    recipe = [world.distill_hidden, f"data.sources={write('t.jsonl', PROMPTS[:50])}", "cache_dir=cache"]
    run(*recipe)
    mean = torch.tensor(TargetCache(folder_from("cache", *recipe)).meta["mean"])
    assert "trained on 43 of these 50" in run("eval", "run", "data.validation=t.jsonl")
    shutil.rmtree("cache")
    Path("t.jsonl").unlink()

    texts = [f"{n} {n + 1} {n + 2}" for n in range(32)]
    val = json.loads(folder_from("eval", "run", f"data.validation={write('v.jsonl', texts)}").read_text("utf-8"))["val"]
    teacher = tiny.transformers.AutoModel.from_pretrained(world.teacher)
    y = torch.cat([teacher(torch.tensor([ids])).last_hidden_state[0, 1:] for ids in tiny.tokenizer()(texts).input_ids])
    predicted = torch.cat([rows[1:] for rows in load_encoder("run").encode(texts)])
    assert sum(row["prompts"] for row in val["by_length"].values()) == 32
    assert val["r2"] == pytest.approx((1 - (predicted - y).square().sum() / (y - mean).square().sum()).item(), abs=0.01)


def test_a_cache_is_not_taken_for_that_of_another_validation_set(world):
    def sizes(*more):
        return TargetCache(folder_from("cache", world.distill_hidden, "cache_dir=cache", *more)).meta["n_val"]

    assert sizes(f"data.validation={write('v.jsonl', ['one', 'two'])}") == 2
    assert sizes(f"data.validation={write('v.jsonl', ['one', 'two', 'three'])}") == 3
    assert sizes() == 7


@pytest.mark.parametrize("task", TASKS)
def test_a_split_of_a_local_file_is_refused(world, task):
    assert "move it from data.sources to data.validation" in refusal(
        getattr(world, task), "data.sources.0.split=validation"
    )


def test_an_empty_validation_file_is_refused(world):
    assert "nothing to validate on in v.jsonl" in refusal(
        world.distill_hidden, f"data.validation={write('v.jsonl', [' '])}"
    )


def test_no_training_example_moves_to_validation_as_the_data_grows(world):
    before, after = (splits(world.distill_hidden, f"data.sources={write('t.jsonl', PROMPTS[:n])}") for n in (80, 110))
    assert not {example.text for example in before["train"]} & {example.text for example in after["val"]}


def test_compare_says_when_runs_were_validated_on_different_examples(world):
    held = f"data.validation={write('v.jsonl', PROMPTS[100:])}"
    for name, count, more in (("a", 50, [held]), ("b", 60, [held]), ("c", 60, [])):
        run(world.distill_hidden, f"data.sources={write('t.jsonl', PROMPTS[:count])}", *more, f"out={name}")
    assert "different examples" not in run("compare", "a", "b")
    assert "different examples" in run("compare", "b", "c")
