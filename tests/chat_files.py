"""Writing chats to a file, and reading back what the command line makes of them."""

import json
from itertools import groupby
from pathlib import Path

import tiny
from harness import inspected, refusal, run

ASK, ANSWER = {"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "A fox."}
WRONG = {"role": "assistant", "content": "A hen."}


class ChatFile:
    def __init__(self, world, records, words=None, *overrides):
        self.words = words or tiny.tokenizer()
        self.words.save_pretrained("words")
        Path("chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        settings = ["data.sources=chats.jsonl", "data.val_size=0", "data.max_len=400", "model.tokenizer=words"]
        self.recipe = [world.sft, *settings, "cache_dir=cache", *overrides]

    def ids(self):
        """Of all examples, in one list."""
        return [i for example in inspected(*self.recipe) for i in example["ids"]]

    def trained(self):
        """The text of each stretch of trained tokens."""
        texts = []
        for example in inspected(*self.recipe):
            runs = groupby(zip(example["ids"], example["weights"], strict=True), lambda pair: pair[1])
            texts += [self.words.decode([i for i, _ in pairs]) for weight, pairs in runs if weight]
        return texts

    def output(self):
        return run("prepare", *self.recipe)

    def refusal(self):
        return refusal("prepare", *self.recipe)
