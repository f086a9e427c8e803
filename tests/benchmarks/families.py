"""Trains a stand-in for each text encoder of each family of pipelines, and measures its R² through `encode_prompt`."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModel

import tiny_pipelines
from benchmarks.common import absolute, scratch, write_recipe
from harness import run, summary
from stillhouse.errors import UserError
from stillhouse.recipe.teacher import Teacher
from stillhouse.targets.pipeline.observer import Observer

TRAINED, HELD_OUT = 128, 128


def by_position(x):
    """[positions, channels]. Some pipelines return several layers, before or after the positions."""
    if x.ndim == 4:
        x = x.flatten(2) if len(x) == 1 else torch.cat(list(x), -1)
    return x.reshape(-1, x.shape[-1])


def r2_in_the_pipeline(observer, teacher, student, prompts):
    """Over the values of the first returned tensor that the swap changes, at the positions that it changes."""
    observer.set_width(None)
    pairs = []
    for prompt in prompts:
        sides = []
        for encoder in (teacher, student):
            vars(observer.pipeline)[observer.component] = encoder
            sides.append(observer.encode(prompt))
        changed = [(a, b) for a, b in zip(*sides, strict=True) if not torch.equal(a, b)]
        wanted, found = (by_position(x) for x in next((p for p in changed if p[0].ndim > 2), changed[0]))
        differs = wanted != found
        pairs.append([x[differs.any(1)][:, differs.any(0)] for x in (wanted, found)])
    wanted, found = map(torch.cat, zip(*pairs, strict=True))
    return float(1 - (found - wanted).square().sum() / (wanted - wanted.mean(0)).square().sum())


def try_component(family, component, name, prompts):
    teacher = {"pipeline": family, "component": component}
    recipe = write_recipe(
        task="distill_hidden",
        out=f"runs/{family}/{component}",
        model={"name": tiny_pipelines.student(f"students/{name}", name)},
        teacher=teacher,
        data={"sources": "train.txt", "validation": "held.txt", "bundled_prompts": False},
        train={"steps": 2},
        adapter={"width": 16},
        log={"wandb": {"mode": "disabled"}},
    )
    run(recipe)
    student = AutoModel.from_pretrained(f"runs/{family}/{component}/model", trust_remote_code=True)
    observer = Observer(Teacher(**teacher))
    real = observer.parts.class_of(component).from_pretrained(Path(family, component))
    with torch.no_grad():
        outside = r2_in_the_pipeline(observer, real, student, prompts)
    reported = summary(f"runs/{family}/{component}")["val"]["r2"]
    verdict = "passes" if abs(reported - outside) <= 0.03 else "DIFFERS"
    return f"{verdict}: val.r2 {reported:.3f}, in the pipeline {outside:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=absolute)
    parser.add_argument("families", nargs="*", default=list(tiny_pipelines.FAMILIES))
    options = parser.parse_args()
    prompts = options.prompts.read_text("utf-8").splitlines()
    prompts = prompts[:: len(prompts) // (TRAINED + HELD_OUT)][: TRAINED + HELD_OUT]
    held = prompts[:: (TRAINED + HELD_OUT) // HELD_OUT]
    with scratch():
        Path("train.txt").write_text("\n".join(prompts), "utf-8")
        Path("held.txt").write_text("\n".join(held), "utf-8")
        for family in options.families:
            tiny_pipelines.save_text_parts(family, family)
            for component, name in tiny_pipelines.components(family).items():
                try:
                    result = try_component(family, component, name, held)
                except UserError as error:
                    result = f"refused: {error}"
                except Exception as error:
                    result = f"FAILED: {error!r}"
                print(f"{family} {component} {result}", flush=True)


if __name__ == "__main__":
    main()
