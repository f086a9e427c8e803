"""Asking well, keeping the right answers, and `val.accuracy`."""

import json
import re
import shutil
from decimal import Decimal
from pathlib import Path

import pytest
import torch
from scipy.stats import binomtest
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from harness import folder_from, inspected, launch, log, refusal, run, summary
from mock_server import completion, question_of, serving
from stillhouse.corpus.chat.checks import last_number
from stillhouse.targets.answers.answerer import Answerer
from stillhouse.tasks.accuracy import interval

WORDS = ["red", "blue", "green"]
RECORDS = [{"question": f"Day {n}: say {WORDS[n % 3]}", "answer": WORDS[n % 3], "id": n} for n in range(60)]
EVEN = "def even(answer, record):\n    return (len(answer) + record['id']) % 2 == 0\n"


def write_records(records=RECORDS, name="words.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def local(world):
    write_records(RECORDS[:12])
    Path("grader.py").write_text(EVEN)
    data = ["data.sources=words.jsonl", "data.val_size=4", "cache_dir=cache"]
    return [world.sft, *data, f"teacher.name={world.teacher}", "answers.max_tokens=6", "answers.precision=fp32"]


@pytest.fixture
def served(world):
    """Its teacher is wrong on each fifth day."""

    def reply(request):
        day, word = re.findall(r"\w+", question_of(request))[1::2]
        return completion(word if int(day) % 5 else "grey")

    write_records()
    data = ["data.sources=words.jsonl", "data.val_size=20", "cache_dir=cache"]
    with serving(reply) as server:
        yield [world.sft, *data, "teacher.name=t", f"teacher.url={server.url}", "answers.max_tokens=6"]


def generated(*arguments):
    return [json.loads(line) for line in folder_from("generate", *arguments).read_text("utf-8").splitlines()]


def said(*arguments):
    return " ".join(run(*arguments).split())


def greedy(folder, question, most=6):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    output = model.generate(torch.tensor([inputs["input_ids"]]), max_new_tokens=most, do_sample=False)
    return tokenizer.decode(output[0, len(inputs["input_ids"]) :]).removesuffix("<|im_end|>").rstrip("\ufffd")


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("48/2 = <<48/2=24>>24\n#### 72", "72"),
        ("It costs $1,250.50.", "1250.5"),
        ("So 10-3", "3"),
        ("x = -4.", "-4"),
        ("a loss of \u2212$5", "-5"),
        ("\\boxed{3/4}", "0.75"),
        ("about .5", "0.5"),
        ("Done.5", "5"),
        ("1,2,3", "3"),
        ("1e-05", "0.00001"),
        ("**18.00** dollars", "18"),
        ("\\boxed{\\frac{3}{4}}", "0.75"),
        ("-\\dfrac{1}{2}", "-0.5"),
        ("3\\frac{1}{2}", "3.5"),
        ("3 1/2 cups", "3.5"),
        ("$1{,}000$", "1000"),
        ("12\\,500", "12500"),
        ("it is \u20134", "-4"),
        ("pages 3\u20134", "4"),
        ("12 m^2", "12"),
        ("12 \\text{ cm}^{3}", "12"),
        ("none", None),
    ],
)
def test_the_last_number(text, number):
    assert last_number(text) == (number and Decimal(number))


@pytest.mark.parametrize(("right", "count"), [(0, 5), (5, 5), (124, 200), (1, 3)])
def test_the_interval_is_wilsons(right, count):
    assert interval(right, count) == pytest.approx(binomtest(right, count).proportion_ci(method="wilson"), abs=1e-4)


def test_raising_n_writes_only_the_new_tries_and_other_columns_stay(local):
    once = generated(*local)
    assert [{name: chat[name] for name in ("answer", "id")} for chat in once] == [
        {"answer": record["answer"], "id": record["id"]} for record in RECORDS[:12]
    ]
    assert "12 answers reused, 24 new" in run("generate", *local, "answers.n=3")
    thrice = generated(*local, "answers.n=3")
    assert thrice[::3] == once
    assert len({json.dumps(chat) for chat in thrice}) == 36


def test_equal_answers_are_dropped(local):
    assert "24 answers were dropped" in run("generate", *local, "answers.n=3", "answers.top_k=1")
    assert len(generated(*local, "answers.n=3", "answers.top_k=1")) == 12
    assert "raise answers.temperature" in refusal("generate", *local, "answers.n=3", "answers.temperature=0")


@pytest.mark.parametrize("task", ["sft", "distill_logits"])
def test_only_answers_that_pass_are_trained_and_no_check_asks_again(local, task, monkeypatch):
    recipe = [*local, f"task={task}", "answers.n=2"]
    everything = generated(*recipe)
    monkeypatch.setattr(Answerer, "__init__", None)
    for remainder in (0, 1):
        Path("grader.py").write_text(EVEN.replace("== 0", f"== {remainder}"))
        wanted = [chat for chat in everything if (len(chat["messages"][-1]["content"]) + chat["id"]) % 2 == remainder]
        assert generated(*recipe, "answers.check=grader:even") == wanted
        assert len(inspected(*recipe, "answers.check=grader:even")) == len(wanted)
        without = 12 - len({chat["id"] for chat in wanted})
        line = f"{len(wanted)} of 24 answers pass grader:even, and {without} of 12 prompts got none"
        assert line in said("generate", *recipe, "answers.check=grader:even")


def test_an_edited_check_gets_its_own_teachers_cache(local):
    recipe = ["cache", *local, "task=distill_logits", "answers.check=grader:even"]
    before = folder_from(*recipe)
    Path("grader.py").write_text(EVEN.replace("== 0", "!= 0"))
    assert folder_from(*recipe) != before


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / (record['id'] - 4) > 0", "words.jsonl:5: grader:even raised ZeroDivisionError"),
        ("pass", "words.jsonl:1: grader:even returned None"),
        ("return 0.5", "should return True or False"),
    ],
)
def test_a_check_that_fails_names_the_record(local, body, message):
    Path("grader.py").write_text(f"def even(answer, record):\n    {body}\n")
    assert message in refusal("generate", *local, "answers.check=grader:even")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["answers.check=last_number"], "words.jsonl:1: 'answer' has no number: 'red'"),
        (["answers.check=exact", "answers.reference=label"], "has only question, answer, id"),
        (["answers.check=nowhere:even"], "no module nowhere"),
        (["answers.check=grader:odd"], "no function called odd"),
        (["answers.check=grader.py:even"], "grader:is_right for grader.py"),
        (["answers.template_args.enable_thinkng=false"], "has no enable_thinkng"),
    ],
)
def test_what_cannot_work_is_refused_before_the_teacher_is_asked(local, more, message):
    assert message in refusal("generate", *local, *more)
    assert not list(Path("cache").glob("answers-*"))


@pytest.mark.parametrize("reference", ["3,5", "1.250,5", "12 000", "(4)", "4-"])
def test_an_ambiguous_reference_is_refused(local, reference):
    Path("halves.csv").write_text(f"question;answer\nHalf of 7?;{reference}\nHalf of 8?;4\n")
    more = ["data.sources=halves.csv", "data.val_size=0", "answers.check=last_number"]
    assert f"halves.csv:2: 'answer' is '{reference}'" in refusal("generate", *local, *more)


def test_an_empty_reference_is_named(local):
    Path("halves.csv").write_text("question,answer\nHalf of 6?,3\nHalf of 8?,\n")
    more = ["data.sources=halves.csv", "data.val_size=0", "answers.check=last_number"]
    assert "halves.csv:3: 'answer' is empty" in refusal("generate", *local, *more)


def test_if_nothing_passes_three_failures_are_shown(local):
    message = refusal(*local, "answers.check=exact")
    assert re.findall(r"words.jsonl:(\d+): 'Day", message) == ["1", "2", "3"]
    assert "'answer': 'blue'" in message
    assert message.count("answer: ") == 3


def test_a_question_and_an_answer_are_a_chat(world):
    write_records(RECORDS[:12])
    named = "data.sources=[{path: words.jsonl, columns: {prompt: question, completion: answer}}]"
    assert inspected(world.sft, "data.sources=words.jsonl") == inspected(world.sft, named)


THINKING = "{% if add_generation_prompt and enable_thinking is false %}Quick: {% endif %}"
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"


@pytest.mark.parametrize("task", ["sft", "distill_logits"])
@pytest.mark.parametrize("start", ["", NO_SYSTEM], ids=["with a system turn", "without"])
def test_the_export_asks_as_the_teacher_was_asked(local, task, start):
    system, question = 'Say "it\'s" {{ so }} %}\nin 中文 \\n', {"role": "user", "content": RECORDS[0]["question"]}
    Path("own.jinja").write_text(start + tiny.tokenizer().chat_template + THINKING)
    presets = [f"answers.system={json.dumps(system)}", "answers.template_args.enable_thinking=false"]
    recipe = [*local, f"task={task}", "data.chat_template=own.jinja", *presets]
    run(*recipe)
    exported, plain = AutoTokenizer.from_pretrained("run/model"), tiny.tokenizer()
    asked = [{"role": "system", "content": system}, question]
    asked = [question | {"content": f"{system}\n\n{question['content']}"}] if start else asked
    wanted = plain.apply_chat_template(asked, add_generation_prompt=True, tokenize=False) + "Quick: "
    assert exported.apply_chat_template([question], add_generation_prompt=True, tokenize=False) == wanted
    assert any(plain.decode(example["ids"]).startswith(wanted) for example in inspected(*recipe))
    own = [{"role": "system", "content": "Mine"}, question]
    assert system not in exported.apply_chat_template(own, tokenize=False)


def test_the_accuracy_is_what_the_export_gets_on_all_validation_prompts(served):
    recipe = [*served, "answers.check=exact", "answers.system=Be brief.", "train.steps=60", "train.eval_every=30"]
    printed = said(*recipe, "optim.lr=1e-2", "log.wandb.mode=offline")
    start, val = summary("run")["val_at_start"], summary("run")["val"]
    questions = [question for _, question, _, _ in val["answers"][1:]]
    held = [record for record in RECORDS if record["question"] in questions]
    assert len(held) == 20
    assert [row[2] for row in val["answers"][1:]] == [greedy("run/model", question) for question in questions]
    assert val["accuracy"] == sum(greedy("run/model", r["question"]) == r["answer"] for r in held) / 20
    assert val["teacher_accuracy"] == sum(bool(record["id"] % 5) for record in held) / 20 < 1
    assert start["accuracy"] == 0 < val["accuracy_low"] < val["accuracy"] <= val["accuracy_high"]
    assert [row["step"] for row in log("run") if "val/accuracy" in row] == [0, 60]

    lead = f"accuracy rose from 0 to {val['accuracy']:g} (95% interval {val['accuracy_low']:.2f} to"
    assert f"Training improved the model: its {lead}" in printed
    tables = list(Path("run/wandb").rglob("answers*.table.json"))
    assert val["answers"][1:] in [json.loads(table.read_bytes())["data"] for table in tables]
    assert json.loads(folder_from("eval", "run").read_bytes())["val"]["answers"] == val["answers"]
    run(*recipe, "train.steps=2", "answers.n=2", "out=short")
    for more in ([], ["--all"]):
        compared = said("compare", "short", "run", *more)
        assert compared.startswith(f"run: {lead}")
        assert "Highest accuracy: run" in compared
        assert "teacher_accuracy" in compared


def test_a_run_without_a_check_can_be_scored_afterwards_and_on_another_file(served):
    run(*served)
    assert "accuracy" not in summary("run")["val"]
    assert len(json.loads(folder_from("eval", "run", "answers.check=exact").read_bytes())["val"]["answers"]) == 21
    write_records(RECORDS[:5], "five.jsonl")
    result = json.loads(folder_from("eval", "run", "answers.check=exact", "data.validation=five.jsonl").read_bytes())
    assert (result["val"]["teacher_accuracy"], result["val_at_start"]["accuracy"]) == (0.8, 0)


def test_eval_needs_no_answer_from_the_teacher(served):
    run(*served, "answers.check=exact", "train.steps=60", "optim.lr=1e-2")
    new = [{"question": f"Day {n}: say {WORDS[n % 3]}", "answer": WORDS[n % 3]} for n in range(60, 90, 5)]
    write_records(new, "new.jsonl")
    right = sum(greedy("run/model", record["question"]) == record["answer"] for record in new)
    assert right
    for teacher in ([], [key for key in served[1:] if key.startswith("teacher.url")]):  # absent, and always wrong
        result = json.loads(folder_from("eval", "run", "data.validation=new.jsonl", *teacher).read_bytes())
        assert (result["val_at_start"]["accuracy"], result["val"]["accuracy"]) == (0, right / 6)
    shutil.rmtree("cache")
    assert json.loads(folder_from("eval", "run").read_bytes())["val"]["answers"] == summary("run")["val"]["answers"]


def test_eval_with_another_check_is_not_set_against_the_runs_own_start(served):
    run(*served, "answers.check=exact")
    Path("kind.py").write_text("def lenient(answer, record):\n    return answer != 'grey'\n")
    own, other = folder_from("eval", "run"), folder_from("eval", "run", "answers.check=kind:lenient")
    assert json.loads(own.read_bytes())["val"]["accuracy"] == 0
    result = json.loads(other.read_bytes())
    assert (result["val_at_start"], result["val"]["accuracy"]) == ({}, 1)


def test_a_students_answer_that_makes_the_check_raise_is_wrong(served):
    Path("strict.py").write_text(f"def known(answer, record):\n    return {[*WORDS, 'grey']}.index(answer) < 3\n")
    assert re.search(
        r"count as wrong: words.jsonl:\d+: strict:known raised", said(*served, "answers.check=strict:known")
    )
    assert summary("run")["finished"]
    assert summary("run")["val_at_start"]["accuracy"] == 0


def test_prompts_count_although_the_teacher_got_none_of_them_right(served):
    write_records(RECORDS[::5], "hard.jsonl")
    run(*served, "answers.check=exact", "data.validation=hard.jsonl")
    assert (summary("run")["val"]["teacher_accuracy"], len(summary("run")["val"]["answers"])) == (0, 13)
    run("eval", "run")
    run("compare", "run")


@pytest.mark.parametrize("more", [["task=distill_logits"], ["model.lora.rank=2"], ["answers.by=student"]], ids=str)
def test_each_kind_of_student_is_scored_as_its_export_answers(local, more):
    run(*local, "answers.check=grader:even", "answers.n=3", *more)
    val = summary("run")["val"]
    assert [row[2] for row in val["answers"][1:]] == [greedy("run/model", row[1]) for row in val["answers"][1:]]
    assert ("teacher_accuracy" in val) == (more != ["answers.by=student"])


def test_the_export_answers_as_it_was_scored_although_its_model_came_with_a_penalty(local):
    model = tiny.model()
    model.generation_config.update(do_sample=True, temperature=0.7, repetition_penalty=5.0)
    run(*local, f"model.name={tiny.save('penalised', model)}", "answers.check=grader:even", "answers.n=3")
    assert json.loads(Path("run/model/generation_config.json").read_bytes())["do_sample"] is False
    table = summary("run")["val"]["answers"][1:]
    assert [row[2] for row in table] == [greedy("run/model", row[1]) for row in table]


def test_under_zero_2_each_rank_answers_its_share(served):
    recipe = [*served, "answers.check=exact", "data.val_size=40"]
    launch("zero2", *recipe, "out=ranks")
    run(*recipe)
    assert summary("ranks")["val_at_start"]["answers"] == summary("run")["val_at_start"]["answers"]


def test_a_stored_runs_check_runs_only_if_it_is_trusted(local):
    Path("grader.py").write_text(f"open('ran', 'w').close()\n{EVEN}")
    recipe = [*local, "answers.n=3"]
    run(*recipe, "answers.check=grader:even", "train.stop_at=2")
    Path("grader.py").write_text(f"open('ran again', 'w').close()\n{EVEN}")
    assert "--trust-remote-code" in refusal("eval", "run")
    run("export", "run", "--to", "exported")
    assert "would change the run" in refusal(*recipe)
    assert not Path("ran again").exists()
    run("eval", "run", "--trust-remote-code")
    assert Path("ran again").exists()
