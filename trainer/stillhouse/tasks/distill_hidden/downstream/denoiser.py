"""A pipeline's denoiser as the downstream model.

Its calls are recorded while the real pipeline samples with the teacher's states. They are then replayed with whichever
arguments came from the encoder replaced by the student's, so no code here knows a particular model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stillhouse import console
from stillhouse.corpus.examples import Example, Examples, iterate
from stillhouse.corpus.keys import key_of
from stillhouse.engine.meters import release_memory
from stillhouse.engine.precision import DTYPES
from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.models import hub
from stillhouse.models.modeling_stillhouse import Layer, Outputs, StillhouseConfig, TextEncoder
from stillhouse.recipe.teacher import Teacher
from stillhouse.targets.comfyui import COMFYUI
from stillhouse.targets.pipeline import calling
from stillhouse.targets.pipeline.denoiser_type import DENOISERS, stored_precision
from stillhouse.targets.pipeline.observer import Findings, text_first
from stillhouse.targets.pipeline.parts import fetch_parts
from stillhouse.targets.pipeline.recorder import AlwaysGrad
from stillhouse.targets.shard import Targets
from stillhouse.tasks.distill_hidden.downstream.model import teachers

WEIGHTS_SHARE = 0.5  # of the card's free memory; the rest is for a call's activations


def denoiser_dtype(spec: Teacher) -> torch.dtype:
    """Never the training's: some denoisers overflow fp16, whatever their encoders do."""
    return DTYPES[stored_precision(fetch_parts(spec).name, spec.revision) or "bf16"]


def denoiser_bytes(spec: Teacher, found: Findings) -> float:
    """The weights of all parts but the encoder that is replaced. A call's activations come on top."""
    import diffusers

    parts, parameters = fetch_parts(spec), sum(found.encoders.values()) - found.encoders[found.component]
    parts.require_known_libraries()
    hub.complete(parts.name, spec.revision, ("*/config.json",))
    if not any((parts.root / name / "config.json").is_file() for name in DENOISERS):
        raise UserError(f"downstream runs the whole pipeline, and {parts.name} has no denoiser")
    for name, (library, kind) in parts.classes.items():
        if library == "diffusers" and (config := parts.root / name / "config.json").is_file():
            with torch.device("meta"), calling.quiet_diffusers(), calling.following(parts):
                parameters += getattr(diffusers, kind).from_config(storage.read_json(config)).num_parameters()
    return parameters * denoiser_dtype(spec).itemsize


class Call(NamedTuple):
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    output: Tensor


class Enough(Exception):
    """Leaves the pipeline's sampling loop."""


class Denoiser:
    metric_names: tuple[str, ...] = ("error",)

    def __init__(
        self,
        spec: Teacher,
        found: Findings,
        special: list[Example],
        sampling: dict[str, Any],
        device: torch.device,
        may_offload: bool,
    ) -> None:
        """`special` has the empty and negative prompts, which always get the teacher's states.

        Offloading saves nothing in training, where the backward pass holds on to every layer's weights.
        """
        from diffusers import DiffusionPipeline
        from diffusers.utils import logging

        self.parts, self.arguments = fetch_parts(spec), found.arguments | sampling
        dtype = denoiser_dtype(spec)
        self.encoder = Lookup(found, special, dtype, device)
        logging.disable_progress_bar()
        with calling.quiet_diffusers():
            options = {"revision": spec.revision, "dtype": dtype, found.component: None}
            self.pipeline = DiffusionPipeline.from_pretrained(self.parts.name, **options)
        self.pipeline.set_progress_bar_config(disable=True)
        vars(self.pipeline)[found.component] = self.encoder
        for part in self.pipeline.components.values():
            if isinstance(part, torch.nn.Module):
                part.requires_grad_(False)
        if may_offload and device.type == "cuda":
            self._fit_on(device, denoiser_bytes(spec, found))
        else:
            self.pipeline.to(device)
        self.denoiser = next(part for name in DENOISERS if (part := getattr(self.pipeline, name, None)))
        self._padded_length = found.sample["given"]
        self._calls_in_all: int | None = None

    def _fit_on(self, device: torch.device, weights: float) -> None:
        """Weights that do not fit stay in host memory, and go to the card a layer at a time."""
        release_memory()
        if weights < WEIGHTS_SHARE * torch.cuda.mem_get_info(device)[0]:
            self.pipeline.to(device)
            return
        console.say(f"The pipeline's {console.size(weights)} go through the card a layer at a time")
        self.pipeline.enable_sequential_cpu_offload(device=device)
        with suppress(AttributeError, NotImplementedError):  # not every pipeline has a VAE that decodes in tiles
            self.pipeline.vae.enable_tiling()

    def _can_sample(self, example: Example) -> bool:
        """Whether the pipeline would give its encoder these very ids for the example's text."""
        has_other_padding = self.encoder.outputs.padding == "unmasked" and len(example.ids) < self._padded_length
        return example.kind not in ("empty", "neg", COMFYUI) and not has_other_padding

    def try_out(self, examples: Examples) -> None:
        """Begins to sample, so that a mistake in the arguments shows now and not when the last phase begins."""
        try:
            for example in islice(filter(self._can_sample, iterate(examples)), 1):
                self._record(example, 0, 1)
        except UserError as error:
            raise UserError(f"{error}\nCheck the arguments in downstream.sampling") from error

    def batches(self, examples: list[Example]) -> Iterator[list[int]]:
        return ([i] for i in range(len(examples)))

    def compare(self, examples: list[Example], states: list[Targets], step: int | None) -> Tensor:
        """The squared difference of the denoiser's outputs, over the square of the teacher's.

        Training stops sampling at a random call, and replays only that one.
        """
        (example,), (own,) = examples, states
        generator = np.random.default_rng([*key_of(example), step or 0])
        seed, most = int(generator.integers(2**31)), None
        if not self._can_sample(example):
            return _nothing(own)
        if step is not None:
            self._calls_in_all = self._calls_in_all or len(self._record(example, seed, None))
            most = max(int(generator.integers(self._calls_in_all)) + 1, 2)  # the first call may be the negative's
        calls = self._record(example, seed, most)
        number, ours = self._first_call_with(example, own, seed)
        if not ours:
            raise calling.cannot_follow(self.parts, "the encoder's states do not reach the denoiser's first calls")
        calls = [call for call in calls if _has_the_prompt(call, calls[number], ours)]
        return (
            torch.stack([self._replay(call, ours) for call in (calls if step is None else calls[-1:])])
            .mean()
            .view(1, 1)
        )

    def sample(self, example: Example, states: Targets, seed: int, **more: Any) -> Any:
        self.encoder.answer(example, states)
        generator = torch.Generator().manual_seed(seed)
        without_autocast = torch.autocast(self.encoder.device.type, enabled=False)
        with calling.following(self.parts), calling.quiet_diffusers(), without_autocast, suppress(Enough):
            return self.pipeline(prompt=example.text, generator=generator, **self.arguments | more)
        return None

    def _record(self, example: Example, seed: int, most: int | None) -> list[Call]:
        calls: list[Call] = []

        def note(_: object, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            calls.append(Call((args, kwargs), _flat(output)))
            if len(calls) == most:
                raise Enough

        with torch.no_grad(), self.denoiser.register_forward_hook(note, with_kwargs=True):
            self.sample(example, teachers(example), seed, output_type="latent")
        return calls

    def _first_call_with(self, example: Example, states: Targets, seed: int) -> tuple[int, dict[int, Tensor]]:
        """The number of the first call that gets these states, and its tensors that come from them, by their place."""
        seen: list[dict[int, Tensor]] = []

        def note(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            seen.append({place: x for place, x in enumerate(calling.tensors_in((args, kwargs))) if x.requires_grad})
            if seen[-1] or len(seen) == 2:
                raise Enough

        traced = {name: x if x.requires_grad else x.detach().requires_grad_() for name, x in states.items()}
        with AlwaysGrad(), self.denoiser.register_forward_pre_hook(note, with_kwargs=True):
            self.sample(example, traced, seed, output_type="latent")
        return len(seen) - 1, seen[-1]

    def _replay(self, call: Call, ours: dict[int, Tensor]) -> Tensor:
        places = iter(range(2**31))
        args, kwargs = _map_tensors(call.arguments, lambda x: ours.get(next(places), x))
        with torch.autocast(self.encoder.device.type, enabled=False):
            output = _flat(self.denoiser(*args, **kwargs))
        return (output - call.output).square().sum() / call.output.square().sum()


def _nothing(states: Targets) -> Tensor:
    return 0 * next(iter(states.values())).sum().view(1, 1)


def _has_the_prompt(call: Call, first: Call, ours: dict[int, Tensor]) -> bool:
    """Some pipelines call the denoiser for the prompt and for the negative in turn."""
    one, other = (list(calling.tensors_in(each.arguments)) for each in (call, first))
    return len(one) == len(other) and all(torch.equal(one[place], other[place]) for place in ours)


def _flat(output: Any) -> Tensor:
    return torch.cat([x.flatten() for x in calling.tensors_in(output[0])]).float()


def _map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, dict):
        return {name: _map_tensors(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([_map_tensors(item, change) for item in value])
    return change(value) if isinstance(value, Tensor) else value


class Lookup(TextEncoder):
    """Answers the pipeline with given states. A position without any, as in sampled padding, gets the next one's."""

    def __init__(self, found: Findings, special: list[Example], dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.config = StillhouseConfig(teacher=found.teacher, reading=asdict(Outputs(**found.reading)))
        self.dtype, self.device = dtype, device
        self.add_hook_points()
        self._special = {_text_of(example): (example, teachers(example)) for example in special}
        self._known = self._special

    def answer(self, example: Example, states: Targets) -> None:
        self._known = self._special | {_text_of(example): (example, states)}

    def states(self, ids: Tensor, mask: Tensor | None) -> dict[Layer, Tensor]:
        outputs, tokens, pooled = self.outputs, [], []
        for row, own in enumerate(ids.cpu()):
            order, visible = text_first(None if mask is None else mask[row].bool().cpu(), len(own))
            if not (known := self._known.get(tuple(own[order][:visible].tolist()))):
                raise UserError(
                    "the pipeline encodes a text that the cache does not have; "
                    "if downstream.sampling has a negative prompt, add it to data.negatives"
                )
            example, states = known
            if outputs.layers:
                nearest = torch.searchsorted(example.positions, order.argsort()).clamp(max=len(states["y"]) - 1)
                tokens.append(states["y"].to(ids.device).index_select(0, nearest.to(ids.device)))
            if outputs.pooled:
                pooled.append(states["pooled"].to(ids.device))
        found = (
            dict(zip(outputs.layers, torch.stack(tokens).chunk(len(outputs.layers), -1), strict=True)) if tokens else {}
        )
        found |= {outputs.pooled: torch.stack(pooled)} if outputs.pooled else {}
        return {name: x.to(self.dtype) for name, x in found.items()}


def _text_of(example: Example) -> tuple[int, ...]:
    return tuple(example.ids[: len(example.ids) - example.masked].tolist())
