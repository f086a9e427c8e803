"""Flux.1 in a real ComfyUI, with flan-t5-base in scaled fp8 standing for T5-XXL: the student against the original."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import torch
from transformers import AutoTokenizer, T5EncoderModel

import in_comfyui as there
import one_files
import tiny_comfyui
import tiny_pipelines
from benchmarks.common import absolute
from harness import summary
from stillhouse.corpus import bundled_prompts
from stillhouse.node import families

TEACHER, FILE = "google/flan-t5-base", "ComfyUI/models/text_encoders/t5_fp8_scaled.safetensors"
OURS = {"name": "comfyui", "type": "flux", "other": "clip_l.safetensors"}


def save_files():
    """Returns what ComfyUI must be told to build an encoder of this size."""
    teacher = T5EncoderModel.from_pretrained(TEACHER)
    tiny_pipelines.save_text_parts("flux", "Flux")
    for part, folder in (
        (teacher.config, "flux/text_encoder_2"),
        (AutoTokenizer.from_pretrained(TEACHER), "flux/tokenizer_2"),
    ):
        shutil.rmtree(folder)
        part.save_pretrained(folder)
    Path(FILE).parent.mkdir(parents=True, exist_ok=True)
    one_files.scaled(FILE, {name: weight.data for name, weight in teacher.named_parameters()})
    tiny_comfyui.save_clip_l(Path(FILE).with_name(OURS["other"]))
    sizes = {key: getattr(teacher.config, key) for key in (*tiny_comfyui.T5, "vocab_size")}
    flux = families.BY_TITLE["Flux.1"]
    return {"file": Path(FILE).name, "classes": flux.classes, "key": flux.key, "sizes": sizes}


def stillhouse(*arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "stillhouse", *map(str, arguments)], check=True)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=absolute, help="to work in; a second call goes on from there")
    parser.add_argument("prompts", type=absolute, help="more to score: JSONL with a `prompt` in each line")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    words = AutoTokenizer.from_pretrained(TEACHER)
    sets = {
        "the bundled test prompts": [prompt.text for prompt in bundled_prompts.read("test")],
        arguments.prompts.name: [json.loads(line)["prompt"] for line in arguments.prompts.read_bytes().splitlines()],
    }
    with chdir(arguments.folder), torch.no_grad():
        theirs = save_files()
        seconds = stillhouse(
            tiny_comfyui.RECIPE, "teacher.pipeline=flux", f"teacher.weights={FILE}", *arguments.overrides
        )
        stillhouse("export", "runs/comfyui", "--comfyui", "ComfyUI")
        print(f"The run took {seconds / 60:.1f} minutes, and reports {summary('runs/comfyui')['val']['comfyui']}")
        states = {}
        for side, make, options in (("student", there.student, OURS), ("original", there.original, theirs)):
            with there.running(absolute("ComfyUI")) as call:
                print(side, call(there.cost_of_an_encode, make, options, sets[arguments.prompts.name][0]))
                states[side] = {
                    name: [x for x, _ in call(there.encode_all, make, options, texts)] for name, texts in sets.items()
                }
    for name, texts in sets.items():
        sides = [states[side][name] for side in ("student", "original")]
        ends = [len(ids) - 1 for ids in words(texts).input_ids]
        own = ([x[1:end] for x, end in zip(side, ends, strict=True)] for side in sides)
        print(f"{name}: R² {tiny_comfyui.r2(*own):.3f} of their own tokens, and {tiny_comfyui.r2(*sides):.3f} of all")


if __name__ == "__main__":
    main()
