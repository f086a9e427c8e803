"""The `answers` section, and `stillhouse generate`."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from harness import assert_identical, folder_from, inspected, launch, refusal, run, summary
from stillhouse import console
from stillhouse.recipe.answers import Answers
from stillhouse.targets.answers.answerer import Answerer, GumbelNoise

PROMPTS = (tiny.DATA / "prompts.txt").read_text("utf-8").splitlines()[:24]
END = 2


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A model whose answers end after a few tokens, or not at all."""
    model = tiny.model(seed=3, tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight[END] *= 6
    return tiny.save(tmp_path_factory.mktemp("talker"), model)


@pytest.fixture
def recipe(world, talker):
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    settings = ["answers.max_tokens=20", "answers.batch_size=8", "answers.precision=fp32", "cache_dir=cache"]
    return [world.distill_logits, f"teacher.name={talker}", "data.sources=prompts.txt", *settings]


def chats(*arguments):
    return [json.loads(line)["messages"] for line in folder_from("generate", *arguments).open(encoding="utf-8")]


def greedy(folder, prompt):
    tokenizer, model = tiny.tokenizer(), AutoModelForCausalLM.from_pretrained(folder)
    turn = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    if ids[-1] == END:
        return {"role": "assistant", "content": tokenizer.decode(ids[:-1])}
    return {"role": "assistant", "content": tokenizer.decode(ids).rstrip("\ufffd"), "finish_reason": "length"}


@pytest.mark.parametrize("by", ["teacher", "student"])
def test_greedy_answers_are_those_of_transformers(world, talker, recipe, by):
    found = chats(*recipe, "answers.temperature=0", f"answers.by={by}")
    model = talker if by == "teacher" else world.student
    assert found == [[{"role": "user", "content": prompt}, greedy(model, prompt)] for prompt in PROMPTS]


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "qwen3_5_text"])
def test_an_answer_depends_on_neither_batch_nor_order(recipe, family):
    model = tiny.model(family, tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight[END] *= 8
    recipe = [*recipe, f"teacher.name={tiny.save(Path(family), model)}", "answers.max_tokens=36"]
    Path("reversed.txt").write_text("\n".join(PROMPTS[:8][::-1]))
    alone = chats(*recipe, "answers.batch_size=1", "data.sources=reversed.txt", "data.val_size=1", "cache_dir=alone")
    assert chats(*recipe)[:8] == alone[::-1]


@pytest.mark.parametrize("family", tiny.RECURRENT)
def test_a_recurrent_teacher_answers_as_under_transformers(recipe, family):
    folder = tiny.save(Path(family), tiny.model(family, tie_word_embeddings=False))
    found = chats(*recipe, f"teacher.name={folder}", "answers.temperature=0", "data.limit=4", "data.val_size=0")
    assert [answer for _, answer in found] == [greedy(folder, question["content"]) for question, _ in found]


def test_piped_output_shows_progress_before_a_shard_ends(recipe, monkeypatch):
    monkeypatch.setattr(console, "PLAIN_LINE_SECONDS", 0)
    lines = [line for line in run("generate", *recipe).splitlines() if line.startswith("answer shards")]
    assert lines[0] == "answer shards: 0/3  at token 0 of 8 answers"
    assert any("at token 16 of" in line for line in lines)


def test_ranks_answer_as_one_process_does_and_the_seed_matters(recipe):
    file = Path(launch("ddp2", "generate", *recipe, "cache_dir=ranks").splitlines()[-1])
    assert file.read_bytes() == folder_from("generate", *recipe).read_bytes()
    assert chats(*recipe, "answers.seed=1") != chats(*recipe)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.5}])
def test_tokens_are_drawn_with_the_models_probabilities(settings):
    draws, logits = 20_000, torch.tensor([2.0, 1.8, 1.0, 0.0, -1.0, 0.5])
    generator = torch.Generator().manual_seed(0)
    noise = -torch.empty(draws + 6).exponential_(generator=generator).log().unfold(0, 6, 1)
    sampler = GumbelNoise(Answers(**settings), noise, torch.arange(draws)[:, None])
    shares = sampler(None, logits.expand(draws, -1)).argmax(1).bincount(minlength=6) / draws
    kept = 3 if "top_k" in settings else 2 if "top_p" in settings else 6
    wanted = torch.nn.functional.pad((logits[:kept] / settings.get("temperature", 1)).softmax(0), (0, 6 - kept))
    assert torch.allclose(shares, wanted, atol=0.012)


def test_only_new_prompts_are_answered(recipe, monkeypatch):
    before = chats(*recipe)
    Path("prompts.txt").write_text("\n".join(["Who is there?", *PROMPTS]))
    assert "24 answers reused, 1 new" in run("generate", *recipe)
    assert chats(*recipe)[1:] == before
    monkeypatch.setattr(Answerer, "__init__", None)
    Path("prompts.txt").write_text("\n".join(PROMPTS[5:]))
    assert chats(*recipe) == before[5:]


def test_a_stopped_job_and_a_damaged_shard_are_made_whole(recipe, monkeypatch):
    wanted, answer, calls = chats(*recipe, "cache_dir=whole"), Answerer.answer, Counter()

    def stop_in_the_third_batch(self, questions, note):
        calls.update(["batch"])
        if calls["batch"] == 3:
            raise InterruptedError
        return answer(self, questions, note)

    monkeypatch.setattr(Answerer, "answer", stop_in_the_third_batch)
    with pytest.raises(InterruptedError):
        run("generate", *recipe)
    shard, _ = Path("cache").glob("answers-*/*.json")
    shard.write_text(shard.read_text("utf-8").replace("false", "true ", 1).replace('["', '["x', 1), "utf-8")
    assert "8 answers reused, 16 new" in run("generate", *recipe)
    assert chats(*recipe) == wanted


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")])
def test_a_batch_that_runs_out_of_memory_is_halved(recipe, monkeypatch, error):
    wanted, batch = chats(*recipe, "cache_dir=roomy"), Answerer._batch

    def cramped(self, questions, note):
        if len(questions) > 2:
            raise error
        return batch(self, questions, note)

    monkeypatch.setattr(Answerer, "_batch", cramped)
    assert chats(*recipe) == wanted


def test_cut_answers_are_counted_and_not_taught_to_stop(recipe):
    output, written = run("generate", *recipe), chats(*recipe)
    cut = {chat[0]["content"] for chat in written if "finish_reason" in chat[-1]}
    assert 0 < len(cut) < len(written)
    assert f"{len(cut)} were cut at the limit" in output
    answered = [chat for chat in written if chat[-1]["content"]]
    tokenizer = tiny.tokenizer()
    for outputs in (recipe, [recipe[0], f"data.sources={output.splitlines()[-1]}"]):
        examples = inspected(*outputs, "--count", "100")
        assert len(examples) >= len(answered) - 5
        for example in examples:
            last = max(place for place, weight in enumerate(example["weights"]) if weight)
            is_cut = any(f"\n{prompt}<|im_end|>" in tokenizer.decode(example["ids"]) for prompt in cut)
            assert (example["ids"][last] != END) == is_cut


def test_every_form_of_prompt_is_answered_and_repeats_differ(recipe):
    ask = {"role": "user", "content": "Who?"}
    history = [{"role": "system", "content": "Be brief."}, ask, {"role": "assistant", "content": "A fox."}, ask]
    records = [
        {"prompt": "Who?"},
        {"question": "Who?"},
        {"instruction": "Who?", "output": "Replaced."},
        {"messages": [ask]},
        {"messages": history},
        {"prompt": "word " * 500},
    ]
    Path("mixed.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = [*recipe, "data.sources=mixed.jsonl", "data.val_size=0"]
    output, written = run("generate", *settings), chats(*settings)
    assert "1 records whose own last answer is replaced" in output
    assert "1 prompts skipped, which leave no room" in output
    assert [chat[:-1] for chat in written[:4]] == [[ask]] * 4
    assert len({chat[-1]["content"] for chat in written[:4]}) > 2
    assert [turn["content"] for turn in written[4][:-1]] == [turn["content"] for turn in history]
    assert written[4][2]["weight"] == 0


def test_sft_trains_on_the_answers_and_resumes_exactly(world, talker, recipe):
    recipe = [world.sft, *recipe[1:]]
    assert "answers" in run("plan", *recipe).lower()
    assert "run `stillhouse generate`" in refusal("inspect", *recipe)
    run(*recipe, "out=whole")
    run(*recipe, "out=resumed", "train.stop_at=2")
    assert "Answering" not in run(*recipe, "out=resumed")
    assert_identical("whole", "resumed")
    assert json.loads(folder_from("eval", "whole").read_text("utf-8"))["val"] == pytest.approx(summary("whole")["val"])
    assert "answers" in refusal(*recipe, "out=whole", "answers.seed=1")


def test_an_on_policy_round_follows_a_round_on_the_teachers_answers(recipe):
    run(*recipe, "out=first")
    on_policy = ["model.name=first/model", "answers.by=student", "distill.divergence=reverse_kl", "train.steps=12"]
    assert "The student's 24 answers" in run(*recipe, *on_policy, "out=second")
    assert summary("second")["val"]["loss"] < summary("second")["val_at_start"]["loss"]
    held = [
        [json.loads(line)["messages"][0] for line in file.open(encoding="utf-8")]
        for file in Path("cache").glob("chats-*/validation.jsonl")
    ]
    assert len(held) == 2
    assert held[0] == held[1] != []


def test_a_validation_set_keeps_its_own_answers(recipe):
    Path("held.jsonl").write_text('{"prompt": "Who?", "completion": "A fox."}\n{"prompt": "Where?"}\n')
    file = folder_from("generate", *recipe, "data.validation=held.jsonl", "data.val_size=null")
    held = [json.loads(line)["messages"] for line in file.with_name("validation.jsonl").open(encoding="utf-8")]
    assert held[0][-1]["content"] == "A fox."
    assert held[1][-1]["role"] == "assistant"
    assert len(file.read_bytes().splitlines()) == len(PROMPTS)


def test_what_cannot_be_answered_is_refused(world):
    assert "answers.by=teacher" in refusal("generate", world.sft)
    assert "needs teacher.name" in refusal("generate", world.sft, "answers.by=teacher")
    assert "answers makes chats" in refusal("generate", world.distill_hidden, "answers.by=teacher")


@pytest.fixture
def other_student(world):
    words = tiny.byte_fallback_tokenizer()
    return tiny.save(Path("other"), tiny.model(vocab_size=len(words), tie_word_embeddings=False), words)


def test_the_same_prompts_are_held_out_whichever_family_answers(recipe, other_student):
    def held_out(by):
        answers = folder_from("generate", *recipe, f"model.name={other_student}", f"answers.by={by}", "data.val_size=6")
        return [
            json.loads(line)["messages"][0] for line in (answers.parent / "validation.jsonl").open(encoding="utf-8")
        ]

    assert held_out("student") == held_out("teacher")


def test_a_students_answers_are_cut_to_fit_a_teacher_of_another_family(recipe, other_student):
    settings = [f"model.name={other_student}", "answers.by=student", "answers.max_tokens=200", "data.max_len=160"]
    written = chats(*recipe, *settings)
    assert {key for chat in written for message in chat for key in message} == {"role", "content", "finish_reason"}
    assert len(written) == len(PROMPTS)
    assert "over max_len" not in run("prepare", *recipe, *settings)


@pytest.mark.parametrize("more", [[], ["teacher.max_memory=10KB"]], ids=["resident", "streamed"])
def test_a_teacher_that_overflows_fp16_answers_as_in_fp32(recipe, more):
    tiny.save(Path("loud"), tiny.loud(tiny.model(tie_word_embeddings=False)))
    recipe = ["generate", *recipe, "teacher.name=loud", "answers.temperature=0", "answers.max_tokens=4", "data.limit=6"]
    assert folder_from(*recipe, "answers.precision=fp16", *more).read_bytes() == folder_from(*recipe).read_bytes()
