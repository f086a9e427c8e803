"""Training with no data set, the report on the bundled test prompts, and a student for any padded length."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
import torch
import yaml
from transformers import AutoModel

import tiny
import tiny_pipelines
from benchmarks.prompts import near_copies
from benchmarks.real_prompts import r2
from harness import assert_identical, folder_from, log, opened_task, refusal, resolved, run, summary
from stillhouse import TargetCache, load_encoder
from stillhouse.corpus import bundled_prompts
from stillhouse.targets.teacher import Teacher
from tiny_pipelines import load_text_parts, write_recipe

TESTED = {
    file.stem: [json.loads(line)["prompt"] for line in file.read_text("utf-8").splitlines()]
    for file in sorted(bundled_prompts.FOLDER.glob("test/*"))
}
NO_SOURCES = ["data.sources=[]", "data.limit=60"]


def texts(cache, kind):
    return {example.text for example in cache if example.kind == kind}


def test_no_prompt_is_a_near_copy_of_another_and_a_copy_would_be_found():
    prompts = [*bundled_prompts.read("train"), *bundled_prompts.read("test")]
    copy = prompts[0]._replace(text=f"{prompts[0].text.upper()}, at night")
    assert list(near_copies([*prompts, copy])) == [copy]


@pytest.mark.parametrize("padding", ["none", "masked"])
def test_with_no_sources_the_report_leads_with_the_exports_r2_on_each_kind(world, padding):
    output = run(world.distill_hidden, *NO_SOURCES, f"teacher.padding={padding}")
    teacher, student, wanted = AutoModel.from_pretrained(world.teacher), load_encoder("run"), {}
    for kind, prompts in TESTED.items():
        ids = [torch.tensor([row]) for row in tiny.tokenizer()(prompts, truncation=True, max_length=32).input_ids]
        with torch.no_grad():
            wanted[kind] = r2(*([model(x).last_hidden_state[0, 1:] for x in ids] for model in (student, teacher)))
    found = summary("run")["val"]["bundled"]
    assert found == pytest.approx({"r2": fmean(wanted.values())} | wanted, abs=0.005)

    card, compared = Path("run/model/README.md").read_text("utf-8"), run("compare", "run")
    assert re.search(rf"the model: its R² on the bundled test prompts .* {found['r2']:.4g}", output)
    assert re.match(rf"run: R² on the bundled test prompts .* {found['r2']:.4g}", compared)
    assert card.index(f"{found['r2']:.4g}") < card.index("on prompts like the training ones")
    assert output.index("typing errors") < output.index("prompts like the training ones")
    assert all(kind in compared and kind.replace("_", " ") in card for kind in TESTED)
    assert list(log("run")[-1])[1] == "val/bundled/r2"


def test_the_users_prompts_are_a_third_of_what_is_drawn_and_a_test_prompt_never_is(world):
    Path("own.txt").write_text(f"my cat\nmy own red barn\n{TESTED['short'][0]}\n", "utf-8")
    task = opened_task(world.distill_hidden, "data.sources=own.txt", "data.bundled_prompts=true", "data.limit=60")
    sampler, drawn = task.sampler(), Counter()
    for example in (draw.read() for _ in range(100) for draw in sampler.next_step()):
        drawn[example.text] += len(example.ids) * (example.kind == "pool")
    assert (drawn["my cat"] + drawn["my own red barn"]) / drawn.total() == pytest.approx(1 / 3, abs=0.01)
    assert TESTED["short"][0] not in drawn
    assert len(+drawn) == 60


def test_many_prompts_of_the_users_are_a_third_of_the_limit_and_of_the_validation(world):
    more = ["data.bundled_prompts=true", "data.limit=60", "data.val_size=9"]
    cache = TargetCache(folder_from("cache", world.distill_hidden, *more))
    own = Counter(example.kind for example in cache if example.source.startswith(str(world.prompts)))
    assert own == {"pool": 20, "val": 3}


def test_the_test_set_travels_in_the_cache_and_its_run_resumes_exactly(world, monkeypatch):
    run("cache", world.distill_hidden, *NO_SOURCES, "teacher.cache=carried")
    monkeypatch.setattr(Teacher, "targets", None)
    monkeypatch.setattr(bundled_prompts, "fingerprint", lambda: "of another release")
    alone = [world.distill_hidden, "teacher={cache: carried}", "data={}", "adapter.train_student=true"]
    for more in (["out=whole"], ["out=parts", "train.stop_at=2"], ["out=parts"]):
        run(*alone, *more)
    assert_identical("whole", "parts")
    assert summary("whole")["val"]["bundled"].keys() == {"r2", *TESTED}


def test_a_named_cache_of_a_quick_run_grows_for_a_longer_one(world):
    recipe = [world.distill_hidden, *NO_SOURCES, "teacher.cache=named", "cache_dir=cache"]
    run("cache", *recipe)
    assert ", 1 new" in run("cache", *recipe, "data.probes.cat=my cat")
    grown = TargetCache(folder_from("cache", *recipe, "data.limit=70"))
    assert len(texts(grown, "pool")) == 70


def test_a_templates_tokens_are_not_scored(world):
    template, words = "Draw this picture now:\n{prompt}\nThat is all", tiny.tokenizer()
    run(world.distill_hidden, *NO_SOURCES, f"data.template={template}", "data.max_len=128", "train.batch_tokens=256")
    before, after = (
        len(words(part, add_special_tokens=not i).input_ids) for i, part in enumerate(template.split("{prompt}"))
    )
    ids = [torch.tensor([words(template.format(prompt=prompt)).input_ids]) for prompt in TESTED["short"]]
    with torch.no_grad():
        models = load_encoder("run"), AutoModel.from_pretrained(world.teacher)
        wanted = r2(*([model(x).last_hidden_state[0, before:-after] for x in ids] for model in models))
    assert summary("run")["val"]["bundled"]["short"] == pytest.approx(wanted, abs=0.005)


def test_a_negative_that_is_a_test_prompt_is_trained_and_not_tested(world):
    negative = TESTED["negatives"][0]
    cache = TargetCache(folder_from("cache", world.distill_hidden, *NO_SOURCES, f"data.negatives={[negative]}"))
    assert texts(cache, "neg") == {negative}
    assert negative not in texts(cache, "negatives")


def test_a_source_that_gives_nothing_is_refused_beside_them(world):
    Path("empty.txt").write_text("\n\n")
    more = ["data.sources=empty.txt", "data.bundled_prompts=true", "data.limit=60"]
    message = refusal(world.distill_hidden, *more)
    assert "nothing to train on in empty.txt" in message
    assert "data.limit" not in message


def test_a_named_cache_of_the_users_prompts_still_serves_a_recipe_without_sources(world):
    run("cache", world.distill_hidden, "teacher.cache=carried")
    run(world.distill_hidden, "teacher.cache=carried", "data.sources=[]")
    assert "Data: that of the teacher's cache" in Path("run/model/README.md").read_text("utf-8")
    assert "bundled" not in summary("run")["val"]


def test_a_run_keeps_its_prompts_when_a_release_brings_others_and_a_new_run_gets_those(world, monkeypatch):
    recipe = [world.distill_hidden, *NO_SOURCES, "cache_dir=cache"]
    run(*recipe, "train.stop_at=2")
    monkeypatch.setattr(bundled_prompts, "fingerprint", lambda: "of another release")
    assert "Caching the teacher" not in run(*recipe)
    assert ", 0 new" in run("cache", *recipe)
    assert len(list(Path("cache").glob("targets-*"))) == 2


def test_a_limit_makes_the_run_short(world):
    run(world.distill_hidden, *NO_SOURCES, "train={}", "optim={}")
    assert summary("run")["steps"] == 12


def test_they_are_refused_for_another_task(world):
    assert "is for task: distill_hidden" in refusal(world.sft, "data.bundled_prompts=true")
    assert "reads unmasked padding" in refusal(world.distill_hidden, "data.vary_padding=true")


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    folder, short = tmp_path_factory.mktemp("flux"), {"max_sequence_length": 64}
    recipe = write_recipe(folder, tiny_pipelines.save_text_parts(folder / "pipe", "Flux"), "t5", pipeline_args=short)
    settings = yaml.safe_load(recipe.read_text("utf-8"))
    del settings["data"]["bundled_prompts"]
    settings["data"]["limit"] = 120
    recipe.write_text(yaml.safe_dump(settings), "utf-8")
    run(recipe)
    return folder


def test_a_pipeline_gets_them_by_default_at_many_lengths(flux):
    cache = list(TargetCache(folder_from("cache", flux / "recipe.yaml")))
    assert texts(cache, "video") == set(TESTED["video"])
    assert {len(example.ids) for example in cache if example.kind in ("val", *TESTED)} == {64}
    pad = tiny_pipelines.tokenizer("t5").pad_token_id
    own = [example.ids for example in cache if example.kind == "pool" and "train.txt" in example.source]
    assert {(bool(ids[-1] == pad), len(ids) == 64) for ids in own} >= {(False, False), (True, False), (True, True)}
    assert {len(example.ids) for example in cache if example.kind == "empty" and (example.ids == pad).all()} == {
        1,
        8,
        16,
        32,
        64,
    }


def test_each_training_prompt_is_also_read_without_padding(flux):
    pad = tiny_pipelines.tokenizer("t5").pad_token_id
    cache = [example for example in TargetCache(folder_from("cache", flux / "recipe.yaml")) if example.kind == "pool"]
    assert {example.text for example in cache if example.ids[-1] != pad} == texts(cache, "pool")


def test_with_a_map_of_its_own_the_padding_takes_nothing_from_the_text(world):
    recipe = [world.distill_hidden, "train.steps=1", "data.vary_padding=false", "data.max_len=96"]
    recipe += ["data.bundled_prompts=true", "data.limit=60", "train.batch_tokens=96"]
    run(*recipe, "out=unpadded", "data.vary_padding=auto")
    run(*recipe, "teacher.padding=unmasked", "out=apart")
    run(*recipe, "teacher.padding=unmasked", "adapter.padding_map=false", "out=shared")
    unpadded, apart, shared = (summary(out)["val_at_start"]["bundled"]["r2"] for out in ("unpadded", "apart", "shared"))
    assert shared < apart == pytest.approx(unpadded, abs=0.01)  # this teacher is causal, so its text reads no padding


def test_eval_shows_the_r2_that_the_pipeline_gets_at_each_length(flux):
    found = json.loads(folder_from("eval", flux / "run").read_text("utf-8"))["val"]["by_padded_length"]
    assert list(found) == ["0", "8", "16", "32", "64"]
    words, models = (
        tiny_pipelines.tokenizer("t5"),
        (load_encoder(flux / "run"), load_text_parts(flux / "pipe", "Flux").text_encoder_2),
    )
    prompts = [prompt for own in TESTED.values() for prompt in own][::4]
    rows = words(prompts, truncation=True, max_length=64).input_ids
    for length in (0, 64):
        ids = [(torch.tensor([row + [words.pad_token_id] * (length - len(row))]), len(row) - 1) for row in rows]
        with torch.no_grad():
            states = ([model(x)[0][0, 1:end] for x, end in ids] for model in models)
            assert found[str(length)] == pytest.approx(r2(*states), abs=0.005)


def test_an_input_longer_than_any_in_training_runs(flux):
    pipe = load_text_parts(flux / "pipe", "Flux", text_encoder_2=load_encoder(flux / "run"))
    states = pipe.encode_prompt("a fox " * 100, max_sequence_length=512)[0]
    assert states.shape[1] == 512
    assert states.isfinite().all()


def test_a_cache_at_one_length_serves_its_own_run_and_no_new_one_that_can_have_more(world):
    recipe = [world.distill_hidden, "teacher.padding=unmasked", "cache_dir=cache"]
    run(*recipe, "data.vary_padding=false", "train.stop_at=2", "out=begun")
    assert "Caching the teacher" not in run(*recipe, "out=begun")
    run(*recipe)
    assert (resolved("begun")["data"]["vary_padding"], resolved("run")["data"]["vary_padding"]) == (False, True)
    shutil.rmtree("cache")
    assert "is finished" in run(*recipe, "out=begun")
