import json
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import tiny
from harness import column, inspected, refusal, run, summary

UNSEEN = "Zwölf Boxkämpfer 猫 🦊\n  jagen"


@pytest.fixture
def recipe(world):
    Path("few.jsonl").write_text("".join(world.chats.read_text("utf-8").splitlines(True)[:4]), "utf-8")
    return [world.sft, "data.sources=few.jsonl", "data.val_size=1"]


def id_map(folder):
    return {int(old): new for old, new in json.loads(Path(folder, "old_to_new.json").read_text("utf-8")).items()}


@pytest.mark.parametrize(("family", "words"), [("qwen3", tiny.tokenizer), ("gemma2", tiny.byte_fallback_tokenizer)])
def test_a_trimmed_model_splits_the_data_alike_and_keeps_its_logits(recipe, family, words):
    original = tiny.model(family)
    tiny.save(Path("original"), original, words())
    run("trim-vocab", *recipe, "model.name=original", "--to", "trimmed")
    old_to_new = id_map("trimmed")
    model = AutoModelForCausalLM.from_pretrained("trimmed", attn_implementation="eager")
    trimmed = AutoTokenizer.from_pretrained("trimmed")

    assert len(trimmed) == len(old_to_new) == model.config.vocab_size < tiny.VOCABULARY
    assert trimmed.decode(trimmed(UNSEEN).input_ids, skip_special_tokens=True) == UNSEEN
    for before, after in zip(
        inspected(*recipe, "model.name=original"), inspected(*recipe, "model.name=trimmed"), strict=True
    ):
        assert [old_to_new[i] for i in before["ids"]] == after["ids"]
        torch.testing.assert_close(
            model(torch.tensor([after["ids"]])).logits,
            original(torch.tensor([before["ids"]])).logits[..., list(old_to_new)],
        )


def test_size_and_keep_steer_the_trim(recipe):
    Path("keep.txt").write_text("light\n")
    run("trim-vocab", *recipe, "--to", "trimmed", "--size", 300, "--keep", "keep.txt")
    trimmed = AutoTokenizer.from_pretrained("trimmed")
    assert len(trimmed) == 300
    assert trimmed.tokenize(" light") == tiny.tokenizer().tokenize(" light")
    assert "too small" in refusal("trim-vocab", *recipe, "--to", "other", "--size", 100)


def test_other_tokenizers_are_refused(recipe):
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1}))).save_pretrained(
        "pieces"
    )
    assert "WordPiece" in refusal("trim-vocab", *recipe, "model.tokenizer=pieces", "--to", "trimmed")


def test_a_vocab_map_trains_as_the_trimmed_tokenizer_does(recipe, world):
    run("trim-vocab", *recipe, "--to", "trimmed")
    shutil.copytree("trimmed", "elsewhere")
    tiny.tokenizer().save_pretrained("elsewhere")
    mapped = ["model.name=elsewhere", "model.vocab_map=trimmed/old_to_new.json"]
    run(*recipe, "data.probes.p=Why", "model.name=trimmed", "out=own")
    run(*recipe, "data.probes.p=Why", *mapped)
    assert column("run", "loss") == column("own", "loss")
    assert summary("run")["val"] == summary("own")["val"]
    assert id_map("run/model") == id_map("trimmed")
    assert "model.vocab_map" in refusal(*recipe, "model.name=elsewhere", "out=unmapped")

    assert "needs no model.vocab_map" in refusal(*recipe, "model.name=trimmed", mapped[1], "out=twice")

    new_to_old = {new: old for old, new in id_map("trimmed").items()}
    for pieces, whole in zip(
        inspected(world.sft, *mapped, "data.max_len=512"), inspected(world.sft, "data.max_len=512"), strict=True
    ):
        assert tiny.tokenizer().decode([new_to_old[i] for i in pieces["ids"]]) == tiny.tokenizer().decode(whole["ids"])


def test_a_token_that_nothing_spells_is_reported_by_line(recipe):
    Path("map.json").write_text(json.dumps({i: i for i in range(20)}), "utf-8")
    assert "few.jsonl:1: the token" in refusal("prepare", *recipe, "model.vocab_map=map.json")
