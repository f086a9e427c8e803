"""Checks what is trained under every chat template that TRL ships.

Each trained turn must end on a token at which the export stops, and have all of its text and calls trained. A chat that
falls short must be refused or counted. The tokenizer is a small one, to which each template's markers are added.
"""

import argparse
import re
import sys
from collections import Counter, defaultdict
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import tiny
from stillhouse.corpus.chat import spans
from stillhouse.corpus.chat.chat_tokens import ChatEncoder
from stillhouse.corpus.chat.chats import parse_record
from stillhouse.corpus.chat.generation import TextGenerator
from stillhouse.corpus.readers.records import Record
from stillhouse.errors import BadRecord, UserError
from stillhouse.recipe.data import Data
from stillhouse.recipe.source import Source

MARKER = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^\uff5c\s]+\uff5c>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>|<\w+_of_\w+>",
)
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Height of the sea", "parameters": PORT}}]


def user(text):
    return {"role": "user", "content": f"ASKED {text}"}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(*ports, text=""):
    functions = {port: {"name": "tide", "arguments": f'{{"port": "{port}"}}'} for port in ports}
    return assistant(text, tool_calls=[{"id": port, "function": function} for port, function in functions.items()])


def result(port):
    return {"role": "tool", "name": "tide", "tool_call_id": port, "content": "RETURNED 3 m"}


# Each chat, and the words that must be trained in it.
CHATS = {
    "one answer": ([user("Hello"), assistant("Morning.")], ["Morning."]),
    "two answers": (
        [
            {"role": "system", "content": "ASKED brief"},
            user("Hi"),
            assistant("Morning."),
            user("Bye"),
            assistant("Go."),
        ],
        ["Morning.", "Go."],
    ),
    "reasoning": ([user("6 x 7?"), assistant("42.", thinking="Six sevens.")], ["Six sevens.", "42."]),
    "inline reasoning": ([user("6 x 7?"), assistant("<think>\nSix sevens.\n</think>\n\n42.")], ["Six sevens.", "42."]),
    "ends on a call": ([user("Tide?"), calling("Oban")], ["tide", "Oban"]),
    "one call": ([user("Tide?"), calling("Oban"), result("Oban"), assistant("High.")], ["tide", "Oban", "High."]),
    "text and a call": (
        [user("Tide?"), calling("Oban", text="Looking."), result("Oban"), assistant("High.")],
        ["Looking.", "Oban", "High."],
    ),
    "two calls": (
        [user("Tides?"), calling("Oban", "Wick"), result("Oban"), result("Wick"), assistant("High.")],
        ["Oban", "Wick", "High."],
    ),
    "calls in a row": (
        [
            *(user("Tides?"), calling("Oban"), result("Oban"), calling("Wick"), result("Wick"), assistant("High.")),
            *(user("And?"), calling("Leith"), result("Leith"), assistant("Low.")),
        ],
        ["Oban", "Wick", "High.", "Leith", "Low."],
    ),
}


def tokenizer_for(template, **settings):
    words = tiny.tokenizer(template, specials=("<BOS>", "<PAD>", "<EOS>"), **settings)
    words.add_tokens(sorted(set(MARKER.findall(template))), special_tokens=True)
    return words


def record_of(messages):
    has_calls = any("tool_calls" in message for message in messages)
    return Record({"messages": messages, "tools": TOOLS if has_calls else None}, 0, 1)


def faults(ids, weights, wanted, generator):
    """What is wrong with one encoded chat, judged from its tokens alone."""
    runs = groupby(zip(ids, weights, strict=True), lambda pair: pair[1] > 0)
    trained = [[i for i, _ in pairs] for is_trained, pairs in runs if is_trained]
    texts = [generator.decode(run, special=True) for run in trained]
    found = set()
    for run, text in zip(trained, texts, strict=True):
        if run[-1] not in generator.stop_ids and not text.rstrip().endswith(tuple(generator.stop_strings)):
            found.add("no stop")
        if "ASKED" in text or "RETURNED" in text:
            found.add("trains another role")
    if not all(any(word in text for text in texts) for word in wanted):
        found.add("not all trained")
    return found, texts


def outcome(encoder, generator, messages, wanted):
    try:
        rendered = encoder.render(parse_record(record_of(messages), Source(path="chats")))
    except BadRecord as error:
        return "refused", [str(error)]
    found, texts = faults(*encoder.encode([rendered])[0], wanted, generator)
    told = set()
    if rendered.counts[spans.NO_STOP]:
        told.add("no stop")
    if rendered.counts[spans.REASONING_STRIPPED] or rendered.counts[spans.TEXT_DROPPED]:
        told.add("not all trained")
    if found != told:
        return "wrong", [*sorted(found ^ told), *texts]
    return "warned" if told else "right", texts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--show", action="store_true", help="print what is trained of each chat")
    parser.add_argument("names", nargs="*", help="templates to check; by default all")
    arguments = parser.parse_args()
    files = sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
    files = [file for file in files if file.stem in arguments.names or not arguments.names]
    totals = defaultdict(Counter)
    for file in files:
        words = tokenizer_for(file.read_text("utf-8"))
        try:
            encoder, generator = ChatEncoder(words, Data()), TextGenerator(words, None, chats=True)
        except UserError as error:
            print(f"{file.stem}: {error}")
            continue
        if arguments.show:
            print(f"{file.stem} stops at {generator.stops}")
        for name, (messages, wanted) in CHATS.items():
            verdict, details = outcome(encoder, generator, messages, wanted)
            totals[name][verdict] += 1
            if arguments.show or verdict == "wrong":
                print(f"{file.stem}, {name}: {verdict} {details}")
    print(f"\n{len(files)} templates")
    for name, counts in totals.items():
        print(f"{name:>18}: " + ", ".join(f"{counts[key]} {key}" for key in ("right", "warned", "refused", "wrong")))
    sys.exit(any(counts["wrong"] for counts in totals.values()))


if __name__ == "__main__":
    main()
