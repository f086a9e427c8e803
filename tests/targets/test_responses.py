"""An answer is what the model wrote: under the real templates that TRL ships, and with reasoning or calls."""

import io
import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from benchmarks.templates import tokenizer_for
from harness import folder_from, inspected, refusal, run
from stillhouse.corpus.chat.adapting import adapt
from stillhouse.corpus.chat.chat_tokens import ChatEncoder
from stillhouse.corpus.chat.chats import Chat
from stillhouse.corpus.chat.responses import ResponseReader
from stillhouse.corpus.chat.template import CHATML, Template
from stillhouse.corpus.text.special_tokens import any_of
from stillhouse.recipe.data import Data
from stillhouse.stages.answers import AnswerJob
from stillhouse.targets.meta import write_checked
from stillhouse.tasks.lookup import load_recipe

FILES = sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
TEMPLATES = {file.stem: file.read_text("utf-8") for file in FILES if not file.stem.endswith("_training")}
FAMILIES = [name for name in TEMPLATES if "_v" not in name.removesuffix("_vl")]
ASK = {"role": "user", "content": "Tide?"}
ARGUMENTS = {"port": "Oban, (west)", "code": "75001", "days": 3, "exact": True}
KINDS = {"port": "string", "code": "string", "days": "integer", "exact": "boolean"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in KINDS.items()}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The sea", "parameters": SCHEMA}}]


def call(arguments):
    return {"type": "function", "function": {"name": "tide", "arguments": arguments}}


def as_the_template_writes(template, message):
    """The prompt, what a model would write after it to give this message, and its stop."""
    prompt = template.render([ASK], prompt=True)
    header = template.markers.headers[0] if template.markers.headers else ""
    whole = template.render(adapt(Chat([ASK, message], [0, 1]), template).messages)
    if whole.startswith(prompt):
        text = whole.removeprefix(prompt)
    else:  # the prompt opens or closes a block that the template then leaves out
        turn = (
            whole.partition("Tide?")[2].partition(header.partition("<think>")[0].rstrip("<"))[2].split("</think>")[-1]
        )
        text = ("</think>" if prompt.rstrip().endswith("<think>") else "") + turn.lstrip("\n")
    stop = any_of(template.markers.stops).search(text)
    return prompt, text[: stop.start()] if stop else text, stop.group() if stop else template.markers.answer_end


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompt_is_the_templates_own_and_a_response_is_read_back(name):
    words = tokenizer_for(TEMPLATES[name])
    encoder = ChatEncoder(words, Data())
    template, reader = encoder.template, ResponseReader(encoder.template)
    wanted = words.apply_chat_template([template.written(ASK)], add_generation_prompt=True)["input_ids"]
    assert encoder.question([ASK]) == wanted

    answer = {"role": "assistant", "content": "High.\n\n  At noon."}
    messages = [answer, {"role": "assistant", "content": "", "tool_calls": [call(ARGUMENTS)]}]
    thoughtful = answer | {"reasoning_content": "Moon first."}
    if template.keeps_reasoning and template.render([ASK, thoughtful]).startswith(template.render([ASK], prompt=True)):
        messages.append(thoughtful)
    two_calls = messages[1] | {"tool_calls": [call({}), call({"port": "Wick"})]}
    if "Wick" in template.attempt(adapt(Chat([ASK, two_calls], [0, 1]), template).messages):
        messages.append(two_calls)
    for message in messages:
        found = reader.read(*as_the_template_writes(template, message), TOOLS)
        assert found | {"content": found["content"].strip()} == message


def teacher_that_writes(words, text, record=None, name="teacher"):
    """Saves it with its prompt, and returns the ids of both."""
    record = record or {"messages": [ASK]}
    Path("asked.jsonl").write_text(json.dumps(record))
    messages = [Template(words).written(message) for message in record["messages"]]
    prompt = words.apply_chat_template(messages, record.get("tools"), add_generation_prompt=True)["input_ids"]
    # Letter by letter, as a tokenizer would never split it.
    pieces = any_of(words.get_added_vocab()).pattern
    script = [i for piece in re.findall(f"(?s){pieces}|.", text) for i in words.backend_tokenizer.encode(piece).ids]
    tiny.save(Path(name), tiny.scripted(words, prompt, script), words)
    return prompt, script


@pytest.fixture
def recipe():
    settings = {"task": "sft", "model": {"name": "teacher"}, "teacher": {"name": "teacher"}}
    settings |= {"answers": {"temperature": 0}, "data": {"sources": "asked.jsonl", "val_size": 0, "max_len": 4096}}
    Path("recipe.yaml").write_text(json.dumps(settings))
    return ["recipe.yaml"]


def last_message(*recipe):
    return json.loads(folder_from("generate", *recipe).read_bytes())["messages"][-1]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_trained_ids_are_those_that_transformers_generates(recipe, name):
    words = tokenizer_for(TEMPLATES[name])
    _, text, stop = as_the_template_writes(Template(words), {"role": "assistant", "content": "High water."})
    prompt, script = teacher_that_writes(words, text + stop)
    model = AutoModelForCausalLM.from_pretrained("teacher")
    generated = model.generate(torch.tensor([prompt]), max_new_tokens=len(script), do_sample=False)[0].tolist()

    assert last_message(*recipe)["content"].strip() == "High water."
    (example,) = inspected(*recipe)
    assert example["ids"] == generated
    assert example["weights"] == [0] * len(prompt) + [1] * len(script)


def trained_text(words, *recipe):
    run("generate", *recipe)
    (example,) = inspected(*recipe)
    return words.decode([i for i, weight in zip(example["ids"], example["weights"], strict=True) if weight])


def student_with(template, **settings):
    words = tokenizer_for(template, **settings)
    tiny.save(Path("student"), tiny.model(vocab_size=len(words), max_position_embeddings=4096), words)
    return words


GPT_OSS = "<|channel|>analysis<|message|>Moon first.<|end|><|start|>assistant<|channel|>final<|message|>High.<|return|>"


@pytest.mark.parametrize(
    ("teacher", "text", "student", "trained"),
    [
        ("gptoss", GPT_OSS, TEMPLATES["qwen3"], "<think>\nMoon first.\n</think>\n\nHigh.<|im_end|>"),
        ("qwen3_5_think", "Moon first.\n</think>\n\nHigh.<|im_end|>", TEMPLATES["gptoss"], GPT_OSS),
        ("qwen3_5_think", "Moon first.</think>High.<|im_end|>", CHATML, "High.<|im_end|>"),
    ],
    ids=["from channels", "to channels", "to a template without reasoning"],
)
def test_the_students_template_writes_the_teachers_reasoning(recipe, teacher, text, student, trained):
    teacher_that_writes(tokenizer_for(TEMPLATES[teacher]), text)
    words, recipe = student_with(student), [*recipe, "model.name=student"]
    assert last_message(*recipe) == {"role": "assistant", "content": "High.", "reasoning_content": "Moon first."}
    assert trained_text(words, *recipe) == trained


@pytest.mark.parametrize("has_response_template", [False, True])
def test_the_students_template_writes_the_teachers_call(recipe, has_response_template):
    teachers = tokenizer_for(TEMPLATES["qwen3_5_think"])
    text = (
        "Ask.\n</think>\n\n<tool_call>\n<function=tide>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
    )
    if has_response_template:  # it has a syntax of its own, which only transformers' parser can know
        text = "Ask.</think>CALL tide 3 END"
        calls = {"open_pattern": r"CALL (?P<name>\w+)", "close": "END", "content": "int", "repeats": True}
        calls["transform"] = {"function": {"name": "{name}", "arguments": {"days": "{content}"}}}
        fields = {"thinking": {"open": "<think>", "close": "</think>"}, "tool_calls": calls, "content": {}}
        teachers.response_template = {"start_anchor": "assistant\n", "fields": fields}
    teacher_that_writes(teachers, f"{text}<|im_end|>", {"messages": [ASK], "tools": TOOLS})
    found = trained_text(student_with(TEMPLATES["qwen3"]), *recipe, "model.name=student")
    call = '<tool_call>\n{"name": "tide", "arguments": {"days": 3}}\n</tool_call>'
    assert found == f"<think>\nAsk.\n</think>\n\n{call}<|im_end|>"


def test_a_malformed_call_is_left_out_and_counted(recipe):
    words, text = tokenizer_for(TEMPLATES["qwen3"]), '<tool_call>\n{"name": "tide", "arguments": {days}}<|im_end|>'
    teacher_that_writes(words, text, {"messages": [ASK], "tools": TOOLS})
    output = run("generate", *recipe)
    assert "1 answers were left out, as a tool call" in output
    assert not Path(output.splitlines()[-1]).read_bytes()


@pytest.mark.parametrize("student", ["llama3_1", "gptoss"])
def test_a_student_of_another_family_is_matched_with_a_teacher_that_reasons(recipe, student):
    answer = "High water comes at noon, and again at midnight."
    teacher_that_writes(
        tokenizer_for(TEMPLATES["qwen3"]), f"<think>\nThe moon comes first.\n</think>\n\n{answer}<|im_end|>"
    )
    student_with(TEMPLATES[student], files=("chats.jsonl",))
    output = run(*recipe, "task=distill_logits", "model.name=student", "train.steps=1", "log.wandb.mode=disabled")
    assert int(re.search(r"(\d+)% of its trained tokens are matched", output)[1]) > 70


@pytest.mark.parametrize("text", ["[THINK]Add them[/THINK]Four.", "    return a + b\n"])
def test_an_answer_keeps_its_special_tokens_and_its_spaces(recipe, text):
    words = tiny.tokenizer()
    words.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    teacher_that_writes(words, f"{text}<|im_end|>")
    assert last_message(*recipe)["content"] == text
    assert trained_text(words, *recipe) == f"{text}<|im_end|>"


@pytest.mark.parametrize(
    ("name", "opening"), [("qwen3_5_think", ""), ("qwen3", "<think>"), ("deepseekv3_v2", "<think>")]
)
def test_an_answer_that_is_cut_inside_its_reasoning_is_left_out_and_counted(recipe, name, opening):
    teacher_that_writes(tokenizer_for(TEMPLATES[name]), f"{opening}The moon comes first.</think>High water.")
    output = run("generate", *recipe, "answers.max_tokens=12")
    assert "1 answers were left out, as they end inside their reasoning" in output
    assert not Path(output.splitlines()[-1]).read_bytes()
    assert "raise answers.max_tokens" in refusal(*recipe, "answers.max_tokens=12")
    later = last_message(*recipe, f"answers.max_tokens={len(opening) + 33}")
    assert (later["content"], later["finish_reason"]) == ("High", "length")


@pytest.mark.parametrize(
    ("name", "text"), [("gptoss", GPT_OSS), ("qwen3_5_think", "Moon first.</think>High.<|im_end|>")]
)
def test_chat_asks_with_the_generation_prompt_and_keeps_reasoning_out_of_its_output(name, text, monkeypatch, capsys):
    teacher_that_writes(tokenizer_for(TEMPLATES[name]), text.replace("first", "first, " * 9 + "then"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Tide?"))
    assert run("chat", "teacher", "--temperature", 0) == "High.\n"
    assert f"Moon {'first, ' * 9}then.\n" in capsys.readouterr().err


def test_a_stored_answer_that_lost_its_spaces_is_written_again(recipe):
    teacher_that_writes(tiny.tokenizer(), "    pass<|im_end|>")
    run("generate", *recipe)
    (shard,) = Path("cache").glob("answers-*/*.json")
    stored = json.loads(shard.read_text("utf-8"))["answers"]
    flattened = {key: [text.strip(), cut, n] for key, (text, cut, n, _) in stored.items()}
    job = AnswerJob(load_recipe(Path(recipe[0]), recipe[1:]))
    first_format = Path("cache", f"answers-{job.answerer.older.fingerprint}")
    write_checked(first_format / "old.json", {"version": 1, "answers": flattened})
    shard.unlink()
    assert last_message(*recipe, "data.seed=1")["content"] == "    pass"
