"""Measures what quantizing a GGUF costs: llama.cpp's KL divergence from the f16 file, on the middle of a text."""

import argparse
import re
import subprocess
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.common import SMALL, absolute, scratch
from llama_cpp import program
from stillhouse import console
from stillhouse.models.to_gguf.writing import write_gguf

CONTEXT = 512  # the second half of each chunk is scored
FIGURES = {
    "mean KL": r"Mean +KLD: +(\S+ ± +\S+)",
    "same top token, %": r"Same top p: +(\S+ ± +\S+)",
    "perplexity": r"Mean PPL\(Q\) +: +(\S+)",
    "f16's": r"Mean PPL\(base\) +: +(\S+)",
}


def perplexity(model, *more):
    command = [program("llama-perplexity"), "-m", model, "-f", "text.txt", "-c", CONTEXT]
    command += ["--kl-divergence-base", "f16.logits"]
    return subprocess.run(list(map(str, [*command, *more])), capture_output=True, encoding="utf-8", check=True).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=absolute)
    parser.add_argument("--model", default=SMALL, help="A Hub id.")
    parser.add_argument("--chunks", type=int, default=8)
    arguments = parser.parse_args()
    folder = Path(
        snapshot_download(arguments.model, allow_patterns=["config.json", "tokenizer*", "model*.safetensors"])
    )
    rows = []
    with scratch():
        write_gguf(folder, Path("f16.gguf"), "f16")
        text = arguments.text.read_text("utf-8")
        Path("text.txt").write_text(text[len(text) // 2 :][: 10 * CONTEXT * arguments.chunks], "utf-8")
        perplexity("f16.gguf", "--chunks", arguments.chunks)
        console.say(f"f16 takes {console.size(Path('f16.gguf').stat().st_size)}")
        for kind in ("q8_0", "q4_0"):
            path = Path(f"{kind}.gguf")
            write_gguf(folder, path, kind)
            report = perplexity(path, "--kl-divergence")
            figures = [" ".join(re.search(pattern, report)[1].split()) for pattern in FIGURES.values()]
            rows.append([kind, console.size(path.stat().st_size), *figures])
    console.table(["type", "size", *FIGURES], rows)


if __name__ == "__main__":
    main()
