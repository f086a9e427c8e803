"""Choosing the consumer, and what `eval` reports of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stillhouse import console
from stillhouse.corpus.examples import Example
from stillhouse.errors import UserError
from stillhouse.targets.pipeline.observer import Findings
from stillhouse.tasks.distill_hidden.downstream.consumer import Consumer
from stillhouse.tasks.distill_hidden.downstream.decoder import Decoder, decoder_bytes
from stillhouse.tasks.distill_hidden.downstream.denoiser import Denoiser, denoiser_bytes
from stillhouse.tasks.distill_hidden.recipe import DistillHiddenRecipe

SHOWN = {"kl": "decoder's KL", "top1": "same top token", "error": "denoiser's relative squared error"}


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
    assert recipe.downstream
    with torch.random.fork_rng([device] if device.type == "cuda" else []):  # so that a resume draws the same dropout
        if "pipeline" in meta:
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
