"""`teacher.url`: a teacher behind a server."""

import json
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

import llama_cpp
import tiny
from harness import assert_identical, folder_from, launch, refusal, run, summary
from mock_server import completion, question_of, serving
from stillhouse.errors import Failure
from stillhouse.models.to_gguf.writing import write_gguf
from stillhouse.targets.answers import server as client

QUESTIONS = [f"What is {number} plus 1?" for number in range(12)]
KEY = "sk-only-for-this-test"


def rightly(request):
    return completion(f"It is {int(question_of(request).split()[2]) + 1}.")


@pytest.fixture
def server():
    with serving(rightly) as found:
        yield found


@pytest.fixture
def recipe(world, server):
    records = [{"question": question, "answer": number + 1} for number, question in enumerate(QUESTIONS)]
    Path("sums.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    data = ["data.sources=sums.jsonl", "data.val_size=3", "cache_dir=cache"]
    return [world.sft, *data, "teacher.name=tutor.gguf", f"teacher.url={server.url}", "answers.max_tokens=9"]


def generated(*arguments):
    return [json.loads(line) for line in folder_from("generate", *arguments).read_text("utf-8").splitlines()]


def last_messages(*arguments):
    return [chat["messages"][-1] for chat in generated(*arguments)]


def test_the_server_is_asked_as_the_recipe_says(recipe, server):
    chats = generated(*recipe, "answers.system=Be brief.", "answers.template_args.enable_thinking=false")
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTIONS[0]}]
    assert chats[0] == {"messages": [*asked, {"role": "assistant", "content": "It is 1."}], "answer": 1}
    (request,) = (request for request in server.requests if request["messages"] == asked)
    assert 0 <= request.pop("seed") < 2**31
    settings = {"max_tokens": 9, "temperature": 1, "top_p": 1, "chat_template_kwargs": {"enable_thinking": False}}
    assert request == {"model": "tutor.gguf", "messages": asked} | settings
    run("generate", *recipe, "answers.template_args.reasoning_effort=none")
    assert server.requests[-1]["reasoning_effort"] == "none"


def test_answers_count_by_the_name_and_the_request_and_not_by_the_address_or_the_student(recipe, server):
    first = generated(*recipe)
    other_student = tiny.save("other", tiny.model(), tiny.byte_fallback_tokenizer())
    with serving(rightly) as moved:
        assert generated(*recipe, f"teacher.url={moved.url}", f"model.name={other_student}", "data.seed=1") == first
        generated(*recipe, f"teacher.url={moved.url}", "answers.check=last_number")
        assert not moved.requests
        generated(*recipe, f"teacher.url={moved.url}", "answers.n=3")
        assert len(moved.requests) == 24
    assert len({request["seed"] for request in server.requests + moved.requests}) == 36
    for change in ("teacher.name=another", "answers.temperature=0.5", "answers.system=Hi", "answers.max_tokens=8"):
        assert "0 answers reused, 12 new" in run("generate", *recipe, change)


def test_no_more_requests_are_open_than_the_batch_size(recipe, server):
    three, waiting, most = threading.Barrier(3, timeout=20), [], []

    def together(request):
        waiting.append(1)
        most.append(len(waiting))
        three.wait()
        waiting.pop()
        return rightly(request)

    server.reply = together
    generated(*recipe, "answers.batch_size=3")
    assert max(most) == 3


@pytest.mark.parametrize(
    "fault",
    [(429, "wait"), (500, "oops"), (200, ""), (200, "<html>"), (200, {"choices": []}), completion("It", "abort")],
    ids=str,
)
def test_a_passing_fault_is_retried_and_a_lasting_one_costs_nothing_twice(recipe, server, fault):
    wanted, seen = generated(*recipe, "cache_dir=smooth"), Counter()

    def at_first(request):
        seen[question_of(request)] += 1
        return fault if seen[question_of(request)] == 1 else rightly(request)

    server.reply = at_first
    assert generated(*recipe, "cache_dir=retried") == wanted
    server.reply = lambda request: fault if question_of(request) == QUESTIONS[7] else rightly(request)
    message = refusal("generate", *recipe, "answers.batch_size=1", kind=Failure)
    assert server.url in message
    assert "7 answers so far are stored" in message
    server.reply, server.requests = rightly, []
    assert generated(*recipe) == wanted
    assert sorted(map(question_of, server.requests)) == sorted(QUESTIONS[7:])


def test_a_killed_job_keeps_each_answer_that_had_arrived(recipe, server):
    held_up = threading.Event()

    def up_to_the_sixth(request):
        if question_of(request) == QUESTIONS[5]:
            held_up.set()
            time.sleep(3)
        return rightly(request)

    server.reply = up_to_the_sixth
    with subprocess.Popen([sys.executable, "-m", "stillhouse", "generate", *recipe, "answers.batch_size=1"]) as job:
        assert held_up.wait(120)
        job.kill()
    (journal,) = Path("cache").glob("replies-*/replies.jsonl")
    with journal.open("ab") as file:
        file.write(b'\n["half a line')
    server.reply = rightly
    assert "5 answers reused, 7 new" in run("generate", *recipe)
    assert "12 answers reused" in run("generate", *recipe, "data.seed=1")


def test_a_stored_reply_of_this_format_is_found_and_an_altered_one_is_not(recipe):
    run("generate", *recipe)
    (journal,) = Path("cache").glob("replies-*/replies.jsonl")
    assert journal.parent.name == "replies-23d5641116acd975-4dbfa4324884bcfc"
    journal.write_bytes(journal.read_bytes().replace(b"It is 3.", b"It is 4."))
    assert "11 answers reused, 1 new" in run("generate", *recipe, "data.seed=1")


def test_a_server_that_is_gone_or_mistyped_is_named(recipe, server, monkeypatch):
    assert "ends in /v1" in refusal("generate", *recipe, f"teacher.url={server.url.removesuffix('/v1')}")
    monkeypatch.setattr(client, "RETRIES", 0)
    with serving(rightly) as gone:
        pass
    assert "Is its server running?" in refusal("generate", *recipe, f"teacher.url={gone.url}", kind=Failure)


def test_a_prompt_that_the_server_refuses_is_named_or_skipped(recipe, server):
    server.reply = lambda request: (400, "too long") if question_of(request) == QUESTIONS[2] else rightly(request)
    assert "sums.jsonl:3: " in refusal("generate", *recipe)
    assert len(generated(*recipe, "data.bad_records=skip")) == 11
    server.reply = lambda request: (400, "no such field")
    assert "most prompts" in refusal("generate", *recipe, "data.bad_records=skip", "answers.top_k=5", kind=Failure)


def test_a_cut_answer_has_no_last_number(recipe, server):
    server.reply = lambda got: completion("First, 3", "length") if question_of(got) == QUESTIONS[2] else rightly(got)
    assert [chat["answer"] for chat in generated(*recipe, "answers.check=last_number")] == [1, 2, *range(4, 13)]


def test_the_limit_is_renamed_for_a_server_that_asks_for_that(recipe, server):
    error = {"error": {"message": "Use max_completion_tokens", "param": "max_tokens", "code": "unsupported_parameter"}}
    server.reply = lambda request: (400, error) if "max_tokens" in request else rightly(request)
    assert len(generated(*recipe)) == 12
    assert server.requests[-1]["max_completion_tokens"] == 9


def test_reasoning_calls_and_endings_are_kept_apart(recipe, server):
    call = {"id": "a1", "type": "function", "function": {"name": "add", "arguments": '{"to": 1}'}}
    replies = [
        completion("One.", reasoning_content="llama.cpp's"),
        completion("Two.", reasoning="Ollama's and vLLM's"),
        completion("<think>\nunparsed\n</think>\n\nThree."),
        completion(None, "tool_calls", tool_calls=[call]),
        completion("Fi", "length"),
        completion("", "length", reasoning_content="on and on"),
        completion("<think>on and", "length"),
        completion(None, "length", tool_calls=[call | {"function": {"name": "add", "arguments": '{"to'}}]),
        completion(""),
        completion(None),
        completion("Bad", "content_filter"),
        completion("Twelve.", None),
    ]
    server.reply = lambda request: replies[QUESTIONS.index(question_of(request))]
    assert [{**message, "role": None} for message in last_messages(*recipe)] == [
        {"role": None, "content": "One.", "reasoning_content": "llama.cpp's"},
        {"role": None, "content": "Two.", "reasoning_content": "Ollama's and vLLM's"},
        {"role": None, "content": "Three.", "reasoning_content": "unparsed"},
        {"role": None, "content": "", "tool_calls": [call]},
        {"role": None, "content": "Fi", "finish_reason": "length"},
        {"role": None, "content": "Twelve."},
    ]
    printed = " ".join(run("generate", *recipe).split())
    for count in ("2 answers were left out, as they end inside", "1 answers were left out, as a tool call"):
        assert count in printed
    assert "2 answers were left out, as they are empty" in printed


def test_without_key_env_nothing_of_the_environment_is_sent(recipe, server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}\nX-Api-Key: {KEY}")
    with serving(rightly) as elsewhere:
        for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(name, elsewhere.url)
        monkeypatch.setenv("no_proxy", "")
        generated(*recipe)
    assert not elsewhere.requests
    assert KEY not in str(server.headers)
    assert not any("authorization" in headers for headers in server.headers)


def test_the_key_goes_to_the_url_and_into_no_file_or_message(recipe, server, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    printed = run(*recipe, "teacher.key_env=MY_KEY", "log.wandb.mode=offline")
    assert {headers["authorization"] for headers in server.headers} == {f"Bearer {KEY}"}
    assert KEY not in printed
    assert not [file for file in Path().rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]

    anew = ["generate", *recipe, "cache_dir=new"]
    server.reply = lambda request: (401, f"{KEY} is wrong")
    assert "*** is wrong" in refusal(*anew, "teacher.key_env=MY_KEY")
    with serving(rightly) as elsewhere:
        server.reply = lambda request: (307, "", {"location": f"{elsewhere.url}/chat/completions"})
        assert "307" in refusal(*anew, "teacher.key_env=MY_KEY")
    assert not elsewhere.requests
    for pasted in (f"teacher.key_env={KEY}", "teacher.key_env=hf_only", "teacher.url=http://me:only@127.0.0.1/v1"):
        assert "only" not in refusal(*recipe, "out=other", pasted)  # although nothing is left to ask


@pytest.mark.parametrize("flags", [[], ["--trust-remote-code"]])
def test_a_stored_run_never_says_whom_to_ask_or_which_key_to_send(recipe, server, monkeypatch, flags):
    monkeypatch.setenv("MY_KEY", KEY)
    Path("tutor.gguf").touch()
    run(*recipe, "teacher.key_env=MY_KEY", "answers.check=last_number")
    server.requests, server.headers = [], []
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "the teacher's is 1" in " ".join(run("eval", "../run", *flags).split())
    Path("new.csv").write_text("Question,Answer\nWhat is 50 plus 1?,51\n")
    assert "add teacher.url" in " ".join(run("eval", "../run", "data.validation=new.csv", *flags).split())
    assert not server.requests
    run("eval", "../run", "data.validation=new.csv", f"teacher.url={server.url}", *flags)
    assert [headers.get("authorization") for headers in server.headers] == [None]


def test_logits_cannot_come_from_a_server(world, recipe):
    assert "a server gives only text" in refusal(world.distill_logits, *recipe[1:])
    assert "add answers.by=teacher" in refusal(*recipe[:-1])


def test_two_ranks_ask_once_and_a_resume_needs_no_server(recipe, server):
    checked = [*recipe, "answers.check=last_number"]
    assert "yet to be answered" in run("plan", *checked)
    launch("ddp2", *checked, "out=ranks")
    assert len(server.requests) == 12
    server.reply = None
    run(*checked, "out=whole")
    run(*checked, "train.stop_at=2")
    run(*checked)
    assert_identical("whole", "run")
    assert summary("ranks")["val_at_start"]["answers"] == summary("run")["val_at_start"]["answers"]


def test_llama_cpp_reads_a_system_message_with_any_characters(recipe):
    system = "R\u00e9ponds\u00a0: \"oui\"\u200d\u3000\\ 'x'\n\t\U0001f98a"
    run(*recipe, f"answers.system={json.dumps(system, ensure_ascii=False)}")
    with llama_cpp.serving(folder_from("export", "run", "--gguf", "f16")) as address:
        rendered = llama_cpp.ask(f"{address}/apply-template", messages=[{"role": "user", "content": "Hi"}])
    assert f"system\n{system}<|im_end|>" in rendered["prompt"]


def test_a_real_llama_server_gives_the_answers_of_the_same_model_in_transformers(recipe):
    model, words = tiny.model(seed=3, tie_word_embeddings=False), tiny.tokenizer()
    is_a_word = torch.tensor([bool(re.fullmatch(" ?[a-z]+", words.decode([i]))) for i in range(len(words))])
    model.lm_head.weight.data *= 10 * is_a_word[:, None]  # the server fails on bytes that are no text
    teacher = tiny.save("teacher", model)
    write_gguf(Path(teacher), Path("teacher.gguf"), "f16")
    greedy = [*recipe, "answers.temperature=0", "answers.max_tokens=4", "answers.system=Be brief."]
    with llama_cpp.serving(Path("teacher.gguf")) as address:
        served = last_messages(*greedy, f"teacher.url={address}/v1")
    local = last_messages(*greedy, "teacher.url=null", f"teacher.name={teacher}", "answers.precision=fp32")
    assert served == local
