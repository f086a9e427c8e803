"""Measures a run's export against its T5 teacher on other people's prompts, with transformers alone."""

import argparse
import json
import zipfile
from pathlib import Path

import torch
import yaml
from transformers import AutoModel, AutoTokenizer, T5EncoderModel

from benchmarks.common import absolute


def in_workflow(part):
    """What its text encoders are given, where that has three words or more. Those for music are left out."""
    if isinstance(part, dict):
        kind, values = str(part.get("type")), part.get("widgets_values")
        if "TextEncode" in kind and "AceStep" not in kind and isinstance(values, list):
            yield from (value.strip() for value in values if isinstance(value, str) and len(value.split()) >= 3)
        part = list(part.values())
    for child in part if isinstance(part, list) else ():
        yield from in_workflow(child)


def read(path):
    if path.suffix == ".jsonl":
        return [json.loads(line)["prompt"] for line in path.read_bytes().splitlines()]
    with zipfile.ZipFile(path) as wheel:
        workflows = [json.loads(wheel.read(name)) for name in wheel.namelist() if name.endswith(".json")]
    return list(dict.fromkeys(in_workflow(workflows)))


def r2(found, wanted):
    found, wanted = torch.cat(found), torch.cat(wanted)
    return float(1 - (found - wanted).square().sum() / (wanted - wanted.mean(0)).square().sum())


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=absolute)
    parser.add_argument("prompts", type=absolute, nargs="+", help="JSONL files, or the wheel of ComfyUI's templates")
    arguments = parser.parse_args()
    name = yaml.safe_load(Path(arguments.run, "recipe.yaml").read_text("utf-8"))["teacher"]["name"]
    student = AutoModel.from_pretrained(arguments.run / "model", trust_remote_code=True)
    teacher, tokenizer = T5EncoderModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    for path in arguments.prompts:
        ids = [torch.tensor([row]) for row in tokenizer(read(path)).input_ids]
        found, wanted = ([model(x).last_hidden_state[0] for x in ids] for model in (student, teacher))
        print(f"{path.name}: {len(ids)} prompts, {sum(map(len, found)):,} tokens, R² {r2(found, wanted):.4f}")


if __name__ == "__main__":
    main()
