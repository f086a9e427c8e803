"""Validation is held out: by the prompt's own text, whatever the template and the day."""

import datetime
import json
import shutil
from pathlib import Path

import pytest

import tiny
from harness import assert_identical, folder_from, inspected, refusal, resolved, run
from stillhouse.corpus.chat import template
from stillhouse.corpus.chat.template import CHATML
from stillhouse.corpus.store import TokenStore
from stillhouse.models import tokenizer
from stillhouse.stages import dates
from stillhouse.targets.teacher import Teacher

DATED = "{{ 'Today: ' + strftime_now('%d %b %Y') + '\n' }}" + CHATML
RELEASED = Path(__file__).parents[1] / "format_v1"


def write_chats(chats, name="chats.jsonl"):
    turns = ([{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(chat)] for chat in chats)
    Path(name).write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    return f"data.sources={name}"


def lines_of(*recipe):
    """The lines of the file in training, and in validation, counted from 0."""
    store = TokenStore(folder_from("prepare", *recipe))
    return [(store.index["line"][store.rows[split]] - 1).tolist() for split in ("train", "val")]


@pytest.mark.parametrize("more", [[], ["And?", "No more."]], ids=["one turn", "two turns"])
def test_all_answers_to_a_prompt_are_on_one_side(world, more):
    chats = [(f"Question {n // 4}?", f"Answer {n}.", *more) for n in range(80)]
    train, val = lines_of(world.sft, write_chats(chats), "data.val_size=3")
    assert (len(train), len(val)) == (68, 12)
    assert not {line // 4 for line in train} & {line // 4 for line in val}


def test_chats_that_open_with_the_same_greeting_are_split_by_what_follows(world):
    chats = [("Hi", f"Hello {n}.", f"Question {n // 2}?", f"Answer {n}.") for n in range(40)]
    train, val = lines_of(world.sft, write_chats(chats), "data.val_size=3")
    assert len(val) == 6
    assert not {line // 2 for line in train} & {line // 2 for line in val}


def test_another_answer_to_a_prompt_of_the_validation_set_is_not_trained(world):
    write_chats([("Question 1?", "Another answer.")], "held.jsonl")
    sources = write_chats([(f"Question {n}?", "Answer.") for n in range(3)])
    assert lines_of(world.sft, sources, "data.validation=held.jsonl")[0] == [0, 2]


def test_the_split_and_the_limit_depend_on_neither_template_nor_tokenizer(world):
    tiny.tokenizer(files=("chats.jsonl",), template=DATED).save_pretrained("other")
    chats, prompts = (
        [world.sft, "data.limit=9", "data.max_len=512"],
        [world.distill_hidden, "data.limit=9", "data.max_len=512"],
    )
    assert lines_of(*chats) == lines_of(*chats, "model.tokenizer=other")
    assert lines_of(*prompts) == lines_of(*prompts, "teacher.tokenizer=other", "data.template=chat")


@pytest.fixture
def on_day(monkeypatch):
    def on_day(day):
        class Calendar(datetime.date):
            today = staticmethod(lambda: datetime.date(2031, 3, day))

        monkeypatch.setattr(dates, "date", Calendar)

    tiny.save(Path("dated"), tiny.model(), tiny.tokenizer(DATED))
    on_day(1)
    return on_day


def test_a_run_keeps_the_day_that_it_began_on(world, on_day):
    recipe = [world.sft, "model.name=dated", "cache_dir=cache", "data.probes.who=Who?"]
    run(*recipe, "out=whole")
    run(*recipe, "train.stop_at=2")
    shutil.rmtree("cache")
    on_day(2)
    run(*recipe)
    assert_identical("whole", "run")
    assert resolved("run")["data"]["date"] == "2031-03-01"
    assert "strftime_now" in Path("run/model/chat_template.jinja").read_text("utf-8")
    for more, day in ((["cache_dir=new"], "02 Mar 2031"), (["data.date=2020-12-24"], "24 Dec 2020")):
        assert tiny.tokenizer().decode(inspected(*recipe, *more)[0]["ids"]).startswith(f"Today: {day}\n")


def test_the_day_is_kept_too_where_only_a_student_of_another_family_prints_it(world, on_day):
    tiny.save(Path("other"), tiny.model(), tiny.tokenizer(DATED, files=("chats.jsonl",)))
    recipe = [world.distill_logits, "model.name=other", "cache_dir=cache"]
    run(*recipe, "out=whole")
    run(*recipe, "train.stop_at=2")
    shutil.rmtree("cache")
    on_day(2)
    run(*recipe)
    assert resolved("run")["data"]["date"] == "2031-03-01"
    assert_identical("whole", "run")


def test_yesterdays_answers_and_targets_are_not_made_again(world, on_day, monkeypatch):
    recipe = [world.distill_logits, "teacher.name=dated", "model.name=dated", "cache_dir=cache", "answers.max_tokens=4"]
    recipe += [f"data.sources={world.prompts}", "data.limit=8"]
    run("cache", *recipe)
    on_day(2)
    monkeypatch.setattr(Teacher, "__init__", None)
    run(*recipe)
    assert "0 new" in run("cache", *recipe, "data.limit=6")
    assert resolved("run")["data"]["date"] == "2031-03-01"


def test_a_stored_run_keeps_its_split_without_its_cache_and_a_new_one_does_not():
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("cache"))
    assert "Resuming" in run("sft.yaml")
    run("sft.yaml", "out=new")
    infos = [max(Path(out).glob("checkpoints/step-*/run.json")) for out in ("runs/sft", "new")]
    assert [json.loads(info.read_text("utf-8"))["recipe"]["data"]["split_by"] for info in infos] == ["tokens", "prompt"]


def test_a_run_without_a_fixed_day_is_refused_when_its_split_has_moved(world, on_day, monkeypatch):
    recipe = [world.sft, "model.name=dated", "cache_dir=cache", "data.split_by=tokens", "data.date=null"]
    run(*recipe, "train.stop_at=2")
    shutil.rmtree("cache")
    monkeypatch.setattr(template, "on_day", lambda source, _: tokenizer.on_day(source, "2020-12-24"))
    assert "its validation set" in refusal(*recipe)


def test_a_stored_cache_serves_a_new_run_without_its_sources():
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))
    Path("prompts.txt").rename("away.txt")
    run("distill_hidden.yaml", "out=new", "train.stop_at=2")
    Path("away.txt").rename("prompts.txt")
    assert "Resuming" in run("distill_hidden.yaml", "out=new")
