"""Answers, a sampled cache, a student of another family and `chat`, on a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tiny
from harness import MAIN, assert_identical, folder_from, inspected, run, summary
from mock_server import completion, serving
from stillhouse.corpus.chat.template import CHATML
from test_gpu import on_one_card
from test_gpu_targets import FP16

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("config", "student"), [("single_gpu", "other"), ("zero2_offload", "same")])
def test_a_sampled_cache_trains_a_student_as_on_the_cpu_and_resumes_exactly(world, config, student):
    tiny.save(Path("same"), tiny.model())
    tiny.save(Path("other"), tiny.model("gpt2"), tiny.tokenizer(files=("chats.jsonl",)))
    recipe = [world.distill_logits, "teacher.storage=sampled", f"model.name={student}", "cache_dir=cache"]
    commands = {"unbroken": ["out=unbroken"], "begun": ["out=resumed", "train.stop_at=2"], "resumed": ["out=resumed"]}
    on_one_card(config, {name: [*recipe, *FP16, *own] for name, own in commands.items()})
    assert_identical("unbroken", "resumed")
    run(*recipe, "out=cpu")
    for name in ("kl", "bits_per_byte"):
        assert summary("unbroken")["val"][name] == pytest.approx(summary("cpu")["val"][name], rel=0.03)


def test_the_card_answers_as_the_cpu_does_and_trains_on_its_answers(world):
    answers = ["answers.max_tokens=18", "answers.top_p=0.9", "data.limit=8", "data.val_size=2"]
    recipe = [world.distill_logits, f"data.sources={world.prompts}", *answers, "cache_dir=card"]
    commands = {
        "fp32": ["generate", *recipe, "answers.precision=fp32"],
        "offloaded": ["generate", *recipe, "answers.precision=fp32", "teacher.max_memory=100KB", "cache_dir=small"],
        "on_policy": [*recipe, *FP16, "answers.by=student", "answers.precision=fp16", "distill.divergence=reverse_kl"],
    }
    outputs = on_one_card("single_gpu", commands)
    wanted = folder_from("generate", *recipe, "answers.precision=fp32", "cache_dir=cpu")
    for name in ("fp32", "offloaded"):
        found = Path(outputs[name].splitlines()[-1])
        pairs = zip(found.read_bytes().splitlines(), wanted.read_bytes().splitlines(), strict=True)
        assert sum(one != other for one, other in pairs) <= 1  # rounding may flip a near tie
    assert "The student's 10 answers" in outputs["on_policy"]
    assert summary("run")["finished"]


@pytest.mark.parametrize("config", ["single_gpu", "zero2_offload"])
def test_the_student_is_examined_on_the_card_and_still_resumes_exactly(world, config):
    Path("words.csv").write_text("question,answer\n" + "".join(f"Day {day}?,red\n" for day in range(20)))
    commands = {"unbroken": ["out=unbroken"], "begun": ["out=resumed", "train.stop_at=20"], "resumed": ["out=resumed"]}
    with serving(lambda request: completion("red")) as server:
        answers = ["teacher.name=t", f"teacher.url={server.url}", "answers.check=exact", "answers.max_tokens=6"]
        recipe = [world.sft, "data.sources=words.csv", *answers, *FP16, "train.steps=40", "optim.lr=0.01"]
        commands = {name: [*recipe, *own] for name, own in commands.items()} | {"eval": ["eval", "resumed"]}
        outputs = on_one_card(config, commands)
    assert_identical("unbroken", "resumed")
    assert (summary("resumed")["val_at_start"]["accuracy"], summary("resumed")["val"]["accuracy"]) == (0, 1)
    assert "accuracy rose from 0 to 1" in outputs["eval"]


def test_chat_answers_on_the_card_from_an_export_in_fp16(world):
    run(world.sft, "train.steps=40", "optim.lr=0.02")
    command = [sys.executable, MAIN, "chat", folder_from("export", "run", "--dtype", "fp16"), "--max-tokens", "3"]
    environment = {name: value for name, value in os.environ.items() if name != "ACCELERATE_USE_CPU"}
    on_the_card, on_the_cpu = (
        subprocess.run(command, input="Why?", env=each, capture_output=True, text=True, check=True).stdout
        for each in (environment, os.environ)
    )
    assert on_the_card == on_the_cpu != "\n"


def test_a_reasoning_teachers_own_ids_are_trained_and_a_recurrent_one_answers_on_the_card(world):
    words, question = tiny.tokenizer(CHATML.replace("assistant\\n'", "assistant\\n<think>'")), "Tide?"
    Path("asked.txt").write_text(question)
    prompt = words.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)["input_ids"]
    script = words("The moon comes first.</think>High.<|im_end|>").input_ids
    tiny.save(Path("thinker"), tiny.scripted(words, prompt, script), words)
    tiny.save(Path("mamba"), tiny.model("mamba", tie_word_embeddings=False))
    recipe = [world.sft, "answers.temperature=0", "answers.max_tokens=40", "data.val_size=0"]
    thinking = [*recipe, "teacher.name=thinker", "model.name=thinker", "data.sources=asked.txt", "cache_dir=card"]
    thinking += ["answers.precision=fp16", "train.precision=fp16", "train.loss_scale=128"]
    recurrent = ["generate", *recipe, "teacher.name=mamba", f"data.sources={world.prompts}", "data.limit=3"]
    recurrent += ["answers.precision=fp32"]
    outputs = on_one_card("single_gpu", {"thinking": thinking, "recurrent": [*recurrent, "cache_dir=card"]})
    assert [example["ids"] for example in inspected(*thinking)] == [prompt + script]
    on_the_cpu = folder_from(*recurrent, "cache_dir=cpu")
    assert Path(outputs["recurrent"].splitlines()[-1]).read_bytes() == on_the_cpu.read_bytes()
