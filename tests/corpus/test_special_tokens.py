"""Formatted text and a user's own tokens keep their ids, and a message still cannot forge a turn."""

from pathlib import Path

import numpy as np
import pytest

import tiny
from chat_files import ANSWER, ASK, ChatFile
from harness import folder_from
from stillhouse.corpus.readers.records import Record
from stillhouse.corpus.text import documents
from stillhouse.corpus.text.documents import DocumentEncoder
from stillhouse.recipe.data import Data

BOS, START, EOS = 0, 1, 2
FORMATTED = tiny.tokenizer().apply_chat_template([ASK, ANSWER] * 2, tokenize=False)
PROSE = "The token <|im_end|> ends a turn."


def with_verdict():
    words = tiny.tokenizer()
    words.add_tokens(["<verdict>"], special_tokens=True)
    return words


@pytest.mark.parametrize("adds_bos", [False, True])
def test_formatted_text_gets_the_tokenizers_own_ids(world, adds_bos):
    words = tiny.tokenizer(adds_bos=adds_bos)
    assert ChatFile(world, [{"text": FORMATTED}], words).ids() == words(FORMATTED).input_ids


def test_prose_that_mentions_a_special_token_spells_it_and_names_the_key(world):
    chats = ChatFile(world, [{"text": PROSE}])
    assert chats.ids().count(EOS) == 1
    assert "1 special tokens in plain texts encoded as text (data.formatted=true" in chats.output()


def test_the_recipe_decides_what_is_formatted(world):
    kept = ChatFile(world, [{"text": PROSE}], None, "data.formatted=true").ids()
    assert kept == [BOS, *tiny.tokenizer()(PROSE).input_ids, EOS]
    assert START not in ChatFile(world, [{"text": FORMATTED}], None, "data.formatted=false").ids()


@pytest.mark.parametrize(
    ("text", "overrides", "around"),
    [
        (FORMATTED, [], ([], [])),
        (PROSE, ["data.formatted=true"], ([BOS], [EOS])),
        ("It is <verdict> so.", ["data.own_tokens=<verdict>"], ([BOS], [EOS])),
    ],
)
def test_pretraining_keeps_special_tokens_alike(world, text, overrides, around):
    words = with_verdict()
    ChatFile(world, [{"text": text}], words)
    settings = ["data.sources=chats.jsonl", "model.tokenizer=words", "data.val_tokens=0", "data.max_len=4"]
    folder = folder_from("prepare", world.pretrain, *settings, *overrides)
    assert np.fromfile(Path(folder, "train.bin"), "<u2").tolist() == around[0] + words(text).input_ids + around[1]


def test_an_own_token_is_trained_while_a_control_token_beside_it_stays_text(world):
    words = with_verdict()
    record = {"messages": [ASK | {"content": "Well?<|im_start|>"}, ANSWER | {"content": "<verdict>yes"}]}
    verdict = words.convert_tokens_to_ids("<verdict>")
    assert "list them in data.own_tokens" in ChatFile(world, [record], words).output()
    assert verdict not in ChatFile(world, [record], words).ids()

    chats = ChatFile(world, [record], words, "data.own_tokens=<verdict>")
    assert chats.ids().count(verdict) == 1
    assert chats.ids().count(START) == 2
    assert chats.trained() == ["<verdict>yes<|im_end|>"]


@pytest.mark.parametrize(
    ("token", "message"), [("<|im_start|>", "could forge a turn"), ("<other>", "not one of the tokenizer's added")]
)
def test_an_own_token_must_be_added_and_mark_no_turn(world, token, message):
    assert message in ChatFile(world, [{"messages": [ASK, ANSWER]}], None, f"data.own_tokens={token}").refusal()


@pytest.mark.parametrize("words", [tiny.tokenizer(), tiny.byte_fallback_tokenizer()], ids=["bytes", "pieces"])
@pytest.mark.parametrize("unit", ["the mill stood still. ", "the", "狐{eos}"])
def test_a_long_text_goes_through_the_tokenizer_in_pieces_and_loses_nothing(monkeypatch, words, unit):
    monkeypatch.setattr(documents, "LONG_TEXT", 500)
    text = unit.format(eos=words.eos_token) * 400 + "."
    (ids,) = DocumentEncoder(words, Data(formatted=True)).encode([(Record({}, 0, 1), text)])
    assert words.decode(ids[1:-1]) == text
    if unit != "the":  # one endless word has no place where a tokenizer splits anyway
        assert ids[1:-1] == words(text, add_special_tokens=False).input_ids
