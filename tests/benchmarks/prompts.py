"""Measures the size and the variety of the bundled prompts, and lists those that nearly repeat an earlier one."""

import argparse
import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from stillhouse.corpus import bundled_prompts

NEAR = 0.5  # of a prompt's phrases are in one other prompt


def phrases(text):
    """Each run of four words. In Chinese and Japanese, a character counts as a word."""
    words = re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", text.lower())
    return set(zip(words, words[1:], words[2:], words[3:], strict=False)) or {tuple(words) or text}


def near_copies(prompts):
    holders = defaultdict(list)
    for prompt in prompts:
        own = phrases(prompt.text)
        shared = Counter(other for phrase in own for other in holders[phrase])
        if shared and shared.most_common(1)[0][1] >= NEAR * len(own):
            yield prompt
        for phrase in own:
            holders[phrase].append(prompt)


def describe(name, texts, tokenizer):
    ids = tokenizer(texts).input_ids
    lengths, all_phrases = list(map(len, ids)), [phrase for text in texts for phrase in phrases(text)]
    print(
        f"{name}: {len(texts):,} prompts, {sum(lengths):,} tokens, {len(set().union(*ids)):,} different ones; "
        f"median {np.median(lengths):.0f}, longest {max(lengths)}; "
        f"{len(set(all_phrases)) / len(all_phrases):.0%} of the four-word phrases are different"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, help="files with a prompt on each line, to compare with")
    tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-base")
    parts = {part: list(bundled_prompts.read(part)) for part in ("test", "train")}
    for part, prompts in parts.items():
        describe(part, [prompt.text for prompt in prompts], tokenizer)
    for file in parser.parse_args().others:
        describe(file.name, file.read_text("utf-8").splitlines(), tokenizer)
    for prompt in near_copies([*parts["train"], *parts["test"]]):
        print(f"near copy: {bundled_prompts.file_names()[prompt.file]}:{prompt.line} {prompt.text!r:.70}")


if __name__ == "__main__":
    main()
