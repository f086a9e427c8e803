"""Which downstream model a recipe has, and what it costs."""

from typing import Any

import torch

from stillhouse.corpus.examples import Example
from stillhouse.errors import UserError
from stillhouse.targets.outputs import findings_of
from stillhouse.targets.pipeline.observer import Findings
from stillhouse.tasks.distill_hidden.downstream.decoder import Decoder, decoder_bytes, has_decoder
from stillhouse.tasks.distill_hidden.downstream.denoiser import Denoiser, denoiser_bytes
from stillhouse.tasks.distill_hidden.downstream.model import DownstreamModel
from stillhouse.tasks.distill_hidden.recipe import DistillHiddenRecipe


def overrides_to_leave_out(recipe: DistillHiddenRecipe) -> list[str]:
    """If training loads the downstream model: the overrides that would leave it out."""
    overrides = []
    if recipe.downstream and recipe.downstream.steps != 0:
        overrides.append("downstream=null")
    if recipe.log.decode_probes and has_decoder(recipe.teacher):
        overrides.append("log.decode_probes=false")
    return overrides


def model_bytes(recipe: DistillHiddenRecipe, pipeline: Findings | None, dtype: torch.dtype) -> float:
    """Also refuses a teacher that has no downstream model."""
    if not (recipe.teacher.pipeline if pipeline else recipe.teacher.name):
        raise UserError(f"downstream runs a part of the teacher; set teacher.{'pipeline' if pipeline else 'name'}")
    if pipeline:
        return denoiser_bytes(recipe.teacher, pipeline)
    return decoder_bytes(recipe.teacher, dtype)


def load_model(
    recipe: DistillHiddenRecipe,
    meta: dict[str, Any],
    special: list[Example],
    dtype: torch.dtype,
    device: torch.device,
    trains: bool,
) -> DownstreamModel:
    """`meta` is that of the teacher's cache."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):  # so that a resume draws the same dropout
        if found := findings_of(meta):
            assert recipe.downstream
            return Denoiser(recipe.teacher, found, special, recipe.downstream.sampling, device, may_offload=not trains)
        return Decoder(recipe.teacher, meta["identity"].get("weights"), dtype, device)
