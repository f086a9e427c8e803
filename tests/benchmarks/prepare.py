"""`prepare` on paragraphs against a loop that encodes one at a time, and its peak memory at ten times the input."""

import argparse
import json
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.common import SMALL, absolute, cost_of, now, scratch, write_recipe
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.text.token_files import prepare_token_files
from stillhouse.stages.first_model import open_tokenizer
from stillhouse.tasks.lookup import load_recipe


def loop(tokenizer):
    with open("1.jsonl") as lines, open("loop.bin", "wb") as file:
        for line in lines:
            ids = tokenizer.encode(json.loads(line)["text"], add_special_tokens=False)
            file.write(np.array([tokenizer.bos_token_id, *ids, tokenizer.eos_token_id], "<u2").tobytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=absolute, nargs="+")
    paragraphs = [
        text for path in parser.parse_args().texts for text in path.read_text("utf-8-sig").split("\n\n") if text.strip()
    ]
    with scratch():
        for times in (1, 10):
            Path(f"{times}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs) * times)
        file = write_recipe(task="pretrain", model={"tokenizer": SMALL}, data={"sources": "1.jsonl"})
        peaks = [cost_of("prepare", file, f"data.sources={times}.jsonl")[1] / 2**20 for times in (1, 10)]
        recipe, ours, theirs = load_recipe(Path(file)), [], []
        for number in range(5):
            (tokenizer, mark), started = open_tokenizer(recipe, recipe.model), now()
            prepare_token_files(Path(f"cache{number}"), Reader(recipe.data, True), recipe.data, tokenizer, mark)
            ours.append(now() - started)
            loop(tokenizer)
            theirs.append(now() - started - ours[-1])
    print(
        f"{len(paragraphs):,} paragraphs: {median(ours):.2f} s against the loop's {median(theirs):.2f} s, "
        f"{median(theirs) / median(ours):.2f}x"
    )
    print(f"peak memory {peaks[0]:.0f} MiB, and {peaks[1]:.0f} MiB at ten times the input")


if __name__ == "__main__":
    main()
