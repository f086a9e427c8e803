"""tutor.yaml from end to end, beside the same without its check and beside `distill_logits` on the same answers.

Each student is then scored as a q8_0 file in llama.cpp, by a grader of this script's own.
Start the teacher's server first.
"""

import argparse
import json
import re
import time
from contextlib import chdir
from multiprocessing.pool import ThreadPool
from operator import attrgetter
from pathlib import Path

import yaml

import llama_cpp
from benchmarks import word_problems
from benchmarks.common import SMALL
from benchmarks.distillation import train
from harness import folder_from
from stillhouse.files import bundled
from stillhouse.models import locate
from stillhouse.models.to_gguf.writing import write_gguf
from stillhouse.recipe.model import Pretrained

TEACHER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RECIPE, QUESTIONS = bundled.ROOT / "launch/recipes/tutor.yaml", bundled.ROOT / "data/word_problems.jsonl"
SETTINGS = yaml.safe_load(RECIPE.read_text("utf-8"))
SLOTS = ["--parallel", 8, "--ctx-size", 4096]
# No training question has these sentences.
OTHER_SUMS = {
    "whole": [
        "A jar has {a} {things} in it, and {one} drops in another {b}. What is the total?",
        "{one} counted {a} {things} in the morning and {b} at night. How many were counted that day?",
    ],
    "b": [
        "Out of {whole} {things}, {one} hands {a} to {other}. How many does {one} keep?",
        "There were {whole} {things} on a table until {a} fell off. How many stayed on it?",
    ],
}
OTHER_PRODUCTS = {
    "whole": ["Each of {a} children brings {b} {things}. How many {things} do they bring?"],
    "b": ["{whole} {things} are split into {a} equal piles. How many are in a pile?"],
}


def gguf_of(name):
    if not (path := Path(f"{Path(name).name}-q8_0.gguf")).exists():
        write_gguf(locate.fetch_model(Pretrained(name=name)), path, "q8_0")
    return path


def timed(label, work, *arguments):
    started, result = time.monotonic(), work(*arguments)
    print(f"{label}: {(time.monotonic() - started) / 60:.1f} minutes", flush=True)
    return result


def accuracy(url, records, system):
    """A student that `sft` trained is sent no system message, since its template has that."""

    def is_right(record):
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": record["question"]})
        request = {"model": SETTINGS["teacher"]["name"], "max_tokens": SETTINGS["answers"]["max_tokens"]}
        reply = llama_cpp.ask(f"{url}/chat/completions", messages=messages, temperature=0, **request)
        numbers = re.findall(r"-?\d+(?:\.\d+)?", reply["choices"][0]["message"]["content"].replace(",", ""))
        return bool(numbers) and float(numbers[-1]) == record["answer"]

    with ThreadPool(8) as pool:
        return sum(pool.map(is_right, records)) / len(records)


def score(name, url, tests, system=None):
    found = [f"{accuracy(url, records, system):.1%} {kind}" for kind, records in tests.items()]
    print(f"{name}: {', '.join(found)}", flush=True)


def score_file(name, file, tests, system=None):
    with llama_cpp.serving(file, *SLOTS) as address:
        score(f"{name}, in llama.cpp", f"{address}/v1", tests, system)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the runs are kept, so that a stopped comparison goes on")
    parser.add_argument("--url", default=SETTINGS["teacher"]["url"], help="where the teacher is served")
    folder, url = attrgetter("folder", "url")(parser.parse_args())
    folder.mkdir(parents=True, exist_ok=True)
    with chdir(folder):
        sources, system = f"data.sources={QUESTIONS}", SETTINGS["answers"]["system"]
        chats = timed("answering", folder_from, "generate", RECIPE, sources, f"teacher.url={url}").parent
        val = timed("sft", train, "checked", RECIPE, sources)["val"]
        print({name: value for name, value in val.items() if "accuracy" in name}, flush=True)

        asked = {question for _, question, _, _ in val["answers"][1:]}
        records = map(json.loads, QUESTIONS.read_text("utf-8").splitlines())
        tests = {
            "held out": [record for record in records if record["question"] in asked],
            "in other sentences": word_problems.problems(100, sums=OTHER_SUMS, products=OTHER_PRODUCTS),
        }
        score_file("checked", folder_from("export", "checked", "--gguf", "q8_0"), tests)
        score_file("the student before", gguf_of(SMALL), tests, system)
        score("the teacher", url, tests, system)

        timed("sft without the check", train, "unchecked", RECIPE, sources, "answers.check=null")
        score_file("unchecked", folder_from("export", "unchecked", "--gguf", "q8_0"), tests)

        same = {name: SETTINGS[name] for name in ("model", "train", "optim")}
        data = {"sources": str(chats / "train-0.jsonl"), "validation": str(chats / "validation.jsonl"), "max_len": 512}
        timed("logits", train, "logits", same | {"task": "distill_logits", "teacher": {"name": TEACHER}, "data": data})
        score_file("logits", folder_from("export", "logits", "--gguf", "q8_0"), tests, system)


if __name__ == "__main__":
    main()
