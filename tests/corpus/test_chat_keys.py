"""A key that changes what a chat means is honoured or refused, and any other is named."""

import pytest

import tiny
from chat_files import ANSWER, ASK, WRONG, ChatFile

RIGHT = ["A fox.<|im_end|>"]
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    "switch",
    [
        {"loss": False},
        {"Train": "False"},
        {"training": 0},
        {"trainable": "no"},
        {"loss_mask": 0},
        {"masked": True},
        {"label": False},
        {"train": False, "weight": 0},
    ],
)
def test_a_turn_that_is_switched_off_is_not_trained(world, switch):
    assert ChatFile(world, [{"messages": [ASK, WRONG | switch, ASK, ANSWER | {"loss": None}]}]).trained() == RIGHT


def test_a_turn_that_is_switched_on_is_trained(world):
    chats = ChatFile(world, [{"messages": [ASK | {"train": True}, ANSWER | {"masked": False}]}])
    assert chats.trained() == ["What is it?<|im_end|>", *RIGHT]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [ASK, WRONG, ASK], "completion": [ANSWER]},
        {"prompt": [ASK, WRONG, ASK], "completion": "A fox.", "label": True},
        {"messages": [ASK, WRONG, ASK], "response": "A fox."},
        {"messages": [ASK, WRONG, ASK], "chosen": {"from": "gpt", "value": "A fox."}, "rejected": WRONG},
        {"prompt": [ASK, WRONG, ASK], "chosen": [ANSWER], "rejected": [WRONG]},
        {"prompt": "What is it?", "chosen": [ASK, WRONG, ASK, ANSWER]},
        {"chosen": [ASK, WRONG, ASK, ANSWER], "rejected": [ASK, WRONG, ASK, WRONG]},
    ],
)
def test_the_answers_in_a_prompt_are_read_and_not_trained(world, record):
    chats = ChatFile(world, [record])
    assert chats.ids() == tiny.tokenizer().apply_chat_template([ASK, WRONG, ASK, ANSWER])["input_ids"]
    assert chats.trained() == RIGHT


@pytest.mark.parametrize(
    "record",
    [
        {"system": "Be brief.", "question": "What is it?", "chosen": "A fox.", "rejected": "A hen."},
        {"system": "Be brief.", "instruction": "What is it?", "output": None, "chosen": "A fox."},
        {"prompt": [SYSTEM, ASK], "chosen": [ASK, ANSWER]},
        {"messages": [SYSTEM, ASK, ANSWER], "chosen": [SYSTEM, ASK, ANSWER], "images": []},
    ],
)
def test_the_chosen_answer_follows_its_system_message(world, record):
    assert ChatFile(world, [record]).ids() == tiny.tokenizer().apply_chat_template([SYSTEM, ASK, ANSWER])["input_ids"]


@pytest.mark.parametrize(
    "record",
    [
        *({"messages": [ASK, ANSWER | {key: "Red."}]} for key in ("thinking", "reasoning", "reasoning_content")),
        {"messages": [ASK, ANSWER | {"reasoning": "Red.", "reasoning_content": "Red."}]},
        {"messages": [ASK, ANSWER | {"content": [{"type": "thinking", "thinking": "Red."}, "A fox."]}]},
        {"messages": [ASK, ANSWER | {"content": [{"type": "reasoning", "text": "Red."}, "A fox."]}]},
        {"messages": [ASK, ANSWER | {"content": [{"type": "thinking", "thinking": [{"text": "Red."}]}, "A fox."]}]},
        {"messages": [ASK, ANSWER | {"content": [{"thought": True, "text": "Red."}, "A fox."]}]},
        {"prompt": "What is it?", "thinking": "Red.", "completion": "A fox."},
    ],
)
def test_reasoning_is_read_wherever_it_is_written(world, record):
    chats = ChatFile(world, [record], None, "data.reasoning=inline")
    assert chats.trained() == ["<think>\nRed.\n</think>\n\nA fox.<|im_end|>"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [ASK, WRONG], "label": False}, "`filter: label`"),
        ({"prompt": "What?", "completion": "A hen.", "kto_tag": "0"}, "`filter: kto_tag`"),
        ({"messages": [ASK, ANSWER], "weight": 0.5}, 'a "weight" of its own'),
        ({"messages": [ASK, ANSWER], "loss_mask": [0, 1]}, 'a list under "loss_mask"'),
        ({"messages": [ASK, WRONG], "chosen": "A fox."}, 'another under "chosen"'),
        ({"messages": [ASK, ANSWER], "images": ["den.png"]}, '"images"; only text can be trained on'),
        ({"instruction": "What?", "output": "A fox.", "audio": {"path": "a.wav"}}, '"audio"; only text'),
        ({"text": "A fox.", "video": "den.mp4"}, '"video"; only text'),
        ({"messages": [ASK | {"images": ["den.png"]}, ANSWER]}, 'turn 1 has "images"; only text'),
        ({"messages": [ASK | {"content": [{"image": "den.png"}]}, ANSWER]}, 'a part of turn 1 has "image"'),
        ({"text": "What is it?", "role": "prompter", "parent_id": None}, "it is one turn of a chat"),
        ({"messages": [ASK, ANSWER | {"loss": "maybe"}]}, "turn 2 has loss 'maybe'; expected true or false"),
        ({"messages": [ASK, ANSWER | {"loss": False, "weight": 1}]}, "loss and weight, which disagree"),
        ({"messages": [ASK, ANSWER | {"mask": 1}]}, 'turn 2 has "mask"'),
        ({"messages": [ASK, ANSWER | {"channel": "analysis"}]}, "turn 2 is on the channel 'analysis'"),
        ({"messages": [ASK, ANSWER | {"content": [{"text": "A", "train": False}]}]}, "a weight on one of its parts"),
    ],
)
def test_what_cannot_be_honoured_is_refused(world, record, message):
    assert message in ChatFile(world, [record]).refusal()


def test_the_ways_out_of_a_refusal_work(world):
    records = [{"messages": [ASK, WRONG], "label": False}, {"messages": [ASK, ANSWER], "label": True}]
    assert ChatFile(world, records, None, "data.sources=[{path: chats.jsonl, filter: label}]").trained() == RIGHT
    record = {"messages": [ASK, ANSWER | {"mask": 1}], "Images": ["den.png"]}
    assert ChatFile(world, [record], None, "data.ignore_keys=[images, Mask]").trained() == RIGHT


def test_a_class_in_a_table_of_named_columns_is_no_verdict(world):
    source = "data.sources=[{path: chats.jsonl, columns: {prompt: q, completion: a}}]"
    assert ChatFile(world, [{"q": "What?", "a": "A fox.", "label": 0, "weight": 6}], None, source).trained() == RIGHT


def test_unread_keys_in_messages_are_named_once_with_their_count(world):
    record = {"messages": [ASK | {"mood": "calm", "refusal": None}, ANSWER | {"Mood": "sure", "weight": 1}]}
    lines = [line.strip() for line in ChatFile(world, [record] * 2).output().splitlines() if "unread" in line]
    assert lines == ["4 messages with the unread key 'mood'"]
