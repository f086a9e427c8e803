"""Choosing the consumer, and what `eval` reports of it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stillhouse import console
from stillhouse.corpus.examples import Example
from stillhouse.errors import UserError
from stillhouse.targets.pipeline.observer import Findings
from stillhouse.targets.shard import Targets
from stillhouse.tasks.distill_hidden.downstream.consumer import Consumer, teachers
from stillhouse.tasks.distill_hidden.downstream.decoder import Decoder, decoder_bytes, has_decoder
from stillhouse.tasks.distill_hidden.downstream.denoiser import Denoiser, denoiser_bytes
from stillhouse.tasks.distill_hidden.recipe import DistillHiddenRecipe

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

SHOWN = {"kl": "decoder's KL", "top1": "same top token", "error": "denoiser's relative squared error"}


def overrides_to_leave_out(recipe: DistillHiddenRecipe) -> list[str]:
    """If training loads the consumer: the overrides that would leave it out."""
    overrides = []
    if recipe.downstream and recipe.downstream.steps != 0:
        overrides.append("downstream=null")
    if recipe.log.decode_probes and has_decoder(recipe.teacher):
        overrides.append("log.decode_probes=false")
    return overrides


def consumer_bytes(recipe: DistillHiddenRecipe, pipeline: dict[str, Any] | None, dtype: torch.dtype) -> float:
    """Also refuses a teacher that has no consumer."""
    if not (recipe.teacher.pipeline if pipeline else recipe.teacher.name):
        raise UserError(f"downstream runs a part of the teacher; set teacher.{'pipeline' if pipeline else 'name'}")
    if pipeline:
        return denoiser_bytes(recipe.teacher, Findings(**pipeline), dtype)
    return decoder_bytes(recipe.teacher, dtype)


def load_consumer(
    recipe: DistillHiddenRecipe, meta: dict[str, Any], special: list[Example], dtype: torch.dtype, device: torch.device
) -> Consumer:
    """`meta` is that of the teacher's cache."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):  # so that a resume draws the same dropout
        if "pipeline" in meta:
            assert recipe.downstream
            return Denoiser(
                recipe.teacher, Findings(**meta["pipeline"]), special, recipe.downstream.sampling, dtype, device
            )
        return Decoder(recipe.teacher, meta["identity"].get("weights"), dtype, device)


def summarise(names: tuple[str, ...], rows: Tensor) -> dict[str, Any]:
    """Each example's row has its weight, and then the weighted metrics of the student and of the mean predictor."""
    totals = rows.sum(0)
    student, mean = (totals[1:] / totals[0]).view(2, -1).tolist()
    return dict(zip(names, student, strict=True)) | {"mean_predictor": dict(zip(names, mean, strict=True))}


def report(verdict: dict[str, Any]) -> None:
    names = [name for name in SHOWN if name in verdict]
    rows = {"mean predictor": verdict["mean_predictor"], "trained": verdict}
    console.table(
        ["downstream", *map(SHOWN.__getitem__, names)], [[k, *map(row.get, names)] for k, row in rows.items()]
    )


def decoded(
    decoder: Decoder, probes: list[Example], states: list[Targets], tokenizer: PreTrainedTokenizerFast, most: int
) -> dict[str, dict[str, str]]:
    """For each probe, what the decoder writes from the teacher's states and from the student's."""

    def text(probe: Example, targets: Targets) -> str:
        return tokenizer.decode(decoder.write(probe, targets["y"], most), skip_special_tokens=True)

    return {
        probe.kind: {"prompt": probe.text, "teacher": text(probe, teachers(probe)), "student": text(probe, own)}
        for probe, own in zip(probes, states, strict=True)
    }


def report_decoded(probes: dict[str, dict[str, str]]) -> None:
    if probes:
        console.say("\nWhat the teacher's decoder writes, from the teacher's states and from the stand-in's:", "bold")
    for texts in probes.values():
        console.say(f"{texts['prompt']}\n  teacher:  {texts['teacher']}\n  stand-in: {texts['student']}")
