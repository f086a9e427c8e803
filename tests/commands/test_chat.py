"""`stillhouse chat`, and `export --dtype`."""

import copy
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import pre_tokenizers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import tiny
from harness import MAIN, folder_from, posix_only, refusal, run, tensors_in
from stillhouse import console, load_encoder
from stillhouse.corpus.chat.generation import TextGenerator
from stillhouse.errors import UserError
from stillhouse.models.casting import cast_export


@pytest.fixture(scope="module")
def trained(world, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "run"
    run(world.sft, f"out={out}", "train.steps=40", "optim.lr=0.02")
    return out


@pytest.fixture
def say(monkeypatch):
    def say(typed, *arguments):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return run("chat", *arguments, "--max-tokens", 12)

    return say


def by_transformers(folder, questions, messages=()):
    model, words = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    messages, printed = list(messages), ""
    for question in questions:
        messages.append({"role": "user", "content": question})
        ids = words.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        written = model.generate(ids, max_new_tokens=12, tokenizer=words)[0, ids.shape[1] :]
        messages.append({"role": "assistant", "content": words.decode(written, skip_special_tokens=True)})
        printed += console.printable(messages[-1]["content"]) + "\n"
    return printed


def test_piped_lines_are_the_turns_of_one_conversation(trained, say):
    wanted = by_transformers(trained / "model", ["Why?", "And how?"])
    assert say("\ufeffWhy?\r\n\nAnd how?", trained) == wanted
    shutil.copytree(trained / "model", "moved")
    assert say("Why?\nAnd how?\n", "moved") == wanted
    system = [{"role": "system", "content": "Be brief."}]
    found = say("Why?\nAnd how?\n", trained, "--whole", "--system", "Be brief.")
    assert found == by_transformers(trained / "model", ["Why?\nAnd how?"], system)


def test_a_trimmed_model_answers_alike_through_its_own_tokenizer_and_through_a_map(world, trained, say):
    run("trim-vocab", world.sft, f"model.name={trained / 'model'}", "--to", "trimmed")
    wanted = by_transformers("trimmed", ["Why?"])
    assert say("Why?", "trimmed") == wanted
    AutoTokenizer.from_pretrained(trained / "model").save_pretrained("trimmed")
    assert say("Why?", "trimmed") == wanted


@posix_only
def test_a_terminal_gets_a_prompt_and_ctrl_d_leaves(trained):
    ours, theirs = os.openpty()
    os.write(ours, b"Why?\n\x04")
    command = [sys.executable, MAIN, "chat", trained, "--max-tokens", "12"]
    result = subprocess.run(command, stdin=theirs, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"> {by_transformers(trained / 'model', ['Why?'])}> "


def test_an_unfinished_lora_is_read_from_its_checkpoint(world, say):
    run(world.sft, "model.lora.rank=2", "train.stop_at=2")
    found = say("Why?", "run")
    assert not Path("run/model").exists()
    assert found == by_transformers(folder_from("export", "run"), ["Why?"])


def test_a_pretrained_model_continues_the_text(world, say):
    run(world.pretrain)
    model, words = AutoModelForCausalLM.from_pretrained("run/model"), AutoTokenizer.from_pretrained("run/model")
    ids = model.generate(torch.tensor([words(words.bos_token + "The mill").input_ids]), max_new_tokens=12)
    wanted = console.printable(words.decode(ids[0], skip_special_tokens=True))
    assert say("The mill", "run") == say("The mill", "run/model") == wanted + "\n"
    assert say("The mill", "run", "--temperature", 5) != wanted + "\n"
    with pytest.raises(UserError, match="takes no --system"):
        say("The mill", "run", "--system", "Be brief.")


def test_a_text_is_continued_from_the_ids_that_training_would_give_it():
    words = copy.deepcopy(tiny.byte_fallback_tokenizer())
    words.backend_tokenizer.normalizer = None
    words.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")  # as Llama 2's does
    assert TextGenerator(words, None, chats=False).prompt("a cat") == words("a cat").input_ids


def test_a_full_context_forgets_the_oldest_turns_and_one_message_too_long_is_refused(trained, say, capsys):
    say("the mill by the river " * 15 + "\n" + ("a fox in the snow " * 25 + "\n") * 4, trained)
    assert "oldest exchange is forgotten" in capsys.readouterr().err
    with pytest.raises(UserError, match="reads at most 512 tokens"):
        say("word " * 600, trained)


def test_streaming_shows_whole_characters_and_no_part_of_a_stop():
    words = tiny.tokenizer(specials=("<s>", "<pad>", "</s>"))  # it spells <|im_end|> with several tokens
    script, model = words("A 🦊 <| x<|im_end|> more").input_ids, tiny.model()

    def scripted(ids, logits):
        return torch.nn.functional.one_hot(torch.tensor([script[ids.shape[1] - 1]]), logits.shape[1]).float()

    pieces = []
    text = TextGenerator(words, None, chats=True).write(model, [5], 40, pieces.append, logits_processor=[scripted])
    assert text == "".join(pieces) == "A 🦊 <| x"
    assert len(pieces) > 3


def test_an_encoder_cannot_chat(world):
    run(world.distill_hidden)
    assert "is a text encoder" in refusal("chat", "run")
    assert "is a text encoder" in refusal("chat", "run/model")
    assert "nowhere" in refusal("chat", "nowhere")


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_an_export_in_16_bits_is_the_rounded_one(trained, name, dtype):
    folder = folder_from("export", trained, "--dtype", name)
    assert folder.name == f"model-{name}"
    whole, rounded = tensors_in(trained / "model"), tensors_in(folder)
    assert all(whole[key].dtype == torch.float32 and torch.equal(rounded[key], whole[key].to(dtype)) for key in whole)
    assert AutoModelForCausalLM.from_pretrained(folder, dtype="auto").dtype == dtype


def test_an_encoder_in_16_bits_keeps_its_adapter_in_fp32(world):
    run(world.distill_hidden)
    folder = folder_from("export", "run", "--dtype", "bf16")
    assert {tensor.dtype for tensor in tensors_in(folder).values()} == {torch.float32, torch.bfloat16}
    ids = torch.tensor([[5, 6, 7]])
    found = AutoModel.from_pretrained(folder, trust_remote_code=True, dtype="auto")(ids).last_hidden_state
    assert torch.equal(found, load_encoder("run", dtype=torch.bfloat16)(ids).last_hidden_state)


def test_shards_are_cast_and_an_overflow_is_refused():
    model = tiny.model()
    model.save_pretrained("shards", max_shard_size="50KB")
    cast_export(Path("shards"), torch.bfloat16)
    size = json.loads(Path("shards/model.safetensors.index.json").read_text("utf-8"))["metadata"]["total_size"]
    assert size == 2 * model.num_parameters()
    model.model.norm.weight.data[0] = 1e6
    model.save_pretrained("large")
    with pytest.raises(UserError, match="use --dtype bf16"):
        cast_export(Path("large"), torch.float16)


def test_input_that_is_not_utf_8_is_refused(trained, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("café\n".encode("cp1252")), "utf-8"))
    assert "not UTF-8" in refusal("chat", trained)
