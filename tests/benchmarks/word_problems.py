"""Writes data/word_problems.jsonl: short sums in model-written sentences, each with its right answer."""

import json
import random

from stillhouse.files import bundled

COUNT = 1400
NAMES = "Ada Ben Chen Dara Emil Fay Gus Hana Ivo Jun Kira Leo Mina Noor Omar Pia Raj Sol Tess Uma".split()  # noqa: SIM905
THINGS = "pens shells stamps beads plums cards coins buttons marbles stickers nails tiles".split()  # noqa: SIM905
# In each, `whole` is the sum or the product of `a` and `b`. The key names the one that is asked for.
SUMS = {
    "whole": [
        "{one} has {a} {things} and finds {b} more. How many {things} does {one} have now?",
        "{one} has {a} {things}, and {other} has {b}. How many do they have together?",
        "{one} has {a} {things}. {other} has {b} more than {one}. How many {things} does {other} have?",
        "A shop sold {a} {things} on Monday and {b} on Tuesday. How many did it sell on both days?",
        "After giving away {a} {things}, {one} has {b} left. How many did {one} have at first?",
    ],
    "b": [
        "{one} had {whole} {things} and lost {a}. How many are left?",
        "{one} has {whole} {things}, and {other} has {a}. How many more does {one} have?",
        "{one} needs {whole} {things} and already has {a}. How many more does {one} need?",
        "A drawer holds {whole} {things}. {a} are red, and the rest are blue. How many are blue?",
        "{one} has {whole} {things}. {other} has {a} fewer. How many {things} does {other} have?",
    ],
}
PRODUCTS = {
    "whole": [
        "{one} buys {a} bags with {b} {things} in each. How many {things} is that?",
        "{one} lays out {things} in {a} rows of {b}. How many {things} are there?",
        "{one} collects {b} {things} a day for {a} days. How many does {one} collect?",
        "{one} has {b} {things}. {other} has {a} times as many. How many does {other} have?",
    ],
    "b": [
        "{one} shares {whole} {things} equally among {a} friends. How many does each friend get?",
        "{one} packs {whole} {things} into boxes of {a}. How many boxes are filled?",
        "{one} pays {whole} cents for {a} {things}. How many cents does one cost?",
        "{one} has {whole} {things}, which is {a} times as many as {other} has. How many does {other} have?",
    ],
}


def problem(draw, sums=SUMS, products=PRODUCTS):
    if draw.random() < 0.55:
        sentences, a, b = sums, draw.randint(2, 10), draw.randint(2, 10)
        numbers = {"a": a, "b": b, "whole": a + b}
    else:
        sentences, a, b = products, draw.randint(2, 6), draw.randint(2, 6)
        numbers = {"a": a, "b": b, "whole": a * b}
    asked, (one, other) = draw.choice(list(sentences)), draw.sample(NAMES, 2)
    question = draw.choice(sentences[asked]).format(one=one, other=other, things=draw.choice(THINGS), **numbers)
    return question, numbers[asked]


def problems(count, **sentences):
    draw, found = random.Random(0), {}
    while len(found) < count:
        found.update([problem(draw, **sentences)])
    return [{"question": question, "answer": answer} for question, answer in found.items()]


if __name__ == "__main__":
    lines = (json.dumps(record) + "\n" for record in problems(COUNT))
    (bundled.ROOT / "data/word_problems.jsonl").write_bytes("".join(lines).encode())
