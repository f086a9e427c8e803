"""Each walk-through works as it is printed, with tiny models in folders that have the real ones' names."""

import io
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import yaml

import llama_cpp
import tiny
from harness import run, summary
from mock_server import completion, question_of, serving
from stillhouse.files import bundled

SHORTER = {
    "t5_encoder": {
        "adapter": {"layers": [1, 2], "width": 32, "token_embeddings": 8},
        "data": {"max_len": 32},
        "train": {"steps": 6},
        "optim": {"warmup_steps": 1, "decay_steps": 2},
        "downstream": {"steps": 2},
    },
    "tutor": {"data": {"limit": 40, "val_size": 8}, "train": {"epochs": 20}, "optim": {"lr": 0.01}},
}


def bring_files():
    """What the reader does in the new folder, and what makes the runs quick."""
    tiny.save("google/flan-t5-base", tiny.sequence_to_sequence())
    tiny.save("google/flan-t5-small", tiny.model("t5"))
    tiny.save("HuggingFaceTB/SmolLM2-135M-Instruct", tiny.model())
    for name, changes in SHORTER.items():
        file = Path(f"launch/recipes/{name}.yaml")
        recipe = yaml.safe_load(file.read_text("utf-8"))
        for section, keys in changes.items():
            recipe[section] = recipe.get(section, {}) | keys
        file.write_text(yaml.safe_dump(recipe))


def run_line(line, monkeypatch):
    match shlex.split(line):
        case ["cd", folder]:
            os.chdir(folder)
            bring_files()
            return ""
        case ["stillhouse", *arguments]:
            return run(*arguments)
        case ["echo", text, "|", "stillhouse", *arguments]:
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{text}\n".encode())))
            return run(*arguments)
        case ["llama-cli", *arguments]:
            command = [llama_cpp.program("llama-cli"), *arguments, "--threads", "1", "--predict", "60"]
            return subprocess.check_output(command, stdin=subprocess.DEVNULL, encoding="utf-8")
    pytest.fail(f"this test cannot run {line!r}")


def assert_same_wording(shown, printed):
    """The headings of the tables that a page shows, and its lines that begin with a label, are really printed."""
    for paragraph in shown.split("\n\n"):
        first = paragraph.splitlines()[0]
        headings = re.split(" {2,}", first) if "  " in first else re.findall(r"^[\w -]+:", first)
        if first.startswith("Training improved"):  # a tiny random model need not
            headings = ["the model: its"]
        for heading in headings:
            assert heading in printed


def follow(page, monkeypatch):
    """Runs the page's code in order, and returns what each block printed."""
    printed = []
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", (bundled.ROOT / "docs" / page).read_text("utf-8"), re.DOTALL):
        if kind == "sh":
            printed.append("".join(run_line(line, monkeypatch) for line in block.splitlines()))
        elif kind == "python":
            with redirect_stdout(io.StringIO()) as output:
                exec(block, {})
            printed.append(output.getvalue())
        else:
            assert_same_wording(block, printed[-1])
    return printed


def test_the_encoders_walkthrough(monkeypatch):
    printed = follow("walkthrough-encoder.md", monkeypatch)
    assert summary("runs/quick")["finished"]
    assert [line.split(":")[0] for line in printed[-1].splitlines()] == ["teacher", "stand-in"] * 2


def test_the_language_models_walkthrough(monkeypatch):
    records = map(json.loads, (bundled.ROOT / "data/word_problems.jsonl").read_text("utf-8").splitlines())
    results = {record["question"]: record["answer"] for record in records}
    with serving(lambda request: completion(f"It is {results[question_of(request)]}.")) as teacher:
        monkeypatch.setitem(SHORTER["tutor"], "teacher", {"url": teacher.url})
        *_, from_llama_cpp, from_chat, from_transformers = follow("walkthrough-language-model.md", monkeypatch)
    assert len(teacher.requests) == 40 + 8
    assert summary("runs/tutor")["val"]["teacher_accuracy"] == 1
    assert re.fullmatch(r"It is \d+\.", from_chat.strip())
    assert from_chat.strip() == from_transformers.strip()
    assert from_chat.strip() in from_llama_cpp
