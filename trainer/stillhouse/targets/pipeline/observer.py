"""Finding what a pipeline asks of one text encoder, in general and for each prompt."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stillhouse.corpus.examples import Example
from stillhouse.models import loading, tower
from stillhouse.models.modeling_stillhouse import NotLearned, Outputs
from stillhouse.recipe.teacher import Teacher
from stillhouse.targets.pipeline import calling
from stillhouse.targets.pipeline.parts import fetch_parts
from stillhouse.targets.pipeline.recorder import POOLED, AlwaysGrad, Recorder, Request, noise, numbers_of

PROMPT, OTHER_PROMPT = "A red kite over the harbour", "Two foxes asleep in deep snow, seen from above at dawn"
NEGATIVE, OTHER_NEGATIVE = "Blurry, dull", "An overexposed picture with a watermark"
MOST_TOKENS = 2048  # for a pipeline that never cuts a prompt
LONG_PROMPT = " ".join(f"cloud {number}," for number in range(MOST_TOKENS))
NARROW = 8


@dataclass(frozen=True)
class Findings:
    """Plain data, which caches, checkpoints and exports keep."""

    name: str  # a hub id, or an absolute path
    revision: str | None
    arguments: dict[str, Any]  # the recipe's
    kind: str  # the pipeline's class
    component: str
    encoders: dict[str, int]  # the parameters of each
    teacher: dict[str, Any]  # the numbers and switches of the component's config
    reading: dict[str, Any]  # the fields of `Outputs`
    width: int
    pooled_width: int
    sample: dict[str, int]  # how many of a short prompt's tokens are given, read as text, and read as padding


class Observer:
    def __init__(self, teacher: Teacher) -> None:
        self.parts = parts = fetch_parts(teacher)
        self.model = parts.model(teacher)
        self.component = str(self.model.subfolder)
        self.recorders = {name: self._recorder(name) for name in parts.encoders}
        self.recorder = self.recorders[self.component]
        for other in self.recorders.values():
            other.watched = other.watched if other is self.recorder else []
        with calling.following(parts):
            self.pipeline = calling.build_pipeline(parts, dict(self.recorders))
            self._takes = {name: calling.takes(self.pipeline, name) for name in ("device", "negative_prompt")}
            self._choose_arguments(teacher.pipeline_args)
            self._find_rows()
            self.outputs = self._with_discarded(self._find_outputs())
            self.findings = self._describe(teacher)
            self._speed_up()

    def _recorder(self, name: str) -> Recorder:
        config = loading.load_config(self.parts.root / name, self.model)
        is_projected = self.parts.class_of(name).__name__.endswith("WithProjection")
        return Recorder(numbers_of(config) | {"is_projected": is_projected}, tower.depth(config))

    def encode(self, prompt: str, negative: str | None = NEGATIVE, device: torch.device | None = None) -> list[Tensor]:
        """What the denoiser gets from whichever encoders the pipeline now has. None is its default negative."""
        arguments = dict(self._arguments, prompt=prompt)
        device = device or torch.device("cpu")
        if self._takes["device"]:
            arguments["device"] = device
        if negative is not None and self._takes["negative_prompt"]:
            arguments["negative_prompt"] = negative
        for recorder in self.recorders.values():
            recorder.requests.clear()
            recorder.device = device
        with calling.quiet_diffusers():
            return calling.what_the_denoiser_gets(self.pipeline.encode_prompt(**arguments))

    def _record(self, prompt: str, negative: str | None = NEGATIVE) -> list[Request]:
        with torch.enable_grad(), AlwaysGrad():
            used = [x for x in self.encode(prompt, negative) if x.requires_grad]
        torch.autograd.backward(used, [noise(x.shape, x.device)[0].to(x.dtype) for x in used])
        return list(self.recorder.requests)

    def _choose_arguments(self, given: dict[str, Any]) -> None:
        for arguments in calling.ways_to_call(self.pipeline, given):
            self._arguments = arguments
            if any(request.read() for request in self._record(PROMPT)):
                return
        others = [name for name in self.recorders if name != self.component]
        way_out = f"; set teacher.component to {' or '.join(others)}" if others else ""
        raise calling.cannot_follow(self.parts, f"nothing of {self.component} reaches the denoiser{way_out}")

    def _find_rows(self) -> None:
        """Which of the texts that the encoder is given is the prompt, and which the negative."""
        base = self._record(PROMPT, NEGATIVE)
        changed = []
        for other in (self._record(OTHER_PROMPT, NEGATIVE), self._record(PROMPT, OTHER_NEGATIVE)):
            changed.append([i for i, pair in enumerate(zip(base, other, strict=True)) if not Request.equals(*pair)])
        prompts = [i for i in changed[0] if i not in changed[1]] or changed[0]  # a negative may be padded to fit
        if len(prompts) != 1:
            raise calling.cannot_follow(self.parts, f"{self.component} gets each prompt {len(prompts)} times")
        (self._prompt_row,) = prompts
        self._negative_row = next((i for i in changed[1] if i != self._prompt_row), None)

    def _find_outputs(self) -> Outputs:
        short, long = (self._record(prompt)[self._prompt_row] for prompt in (PROMPT, LONG_PROMPT))
        read = short.read()
        # With `clip_skip`, SDXL reads one layer of the prompt and another of the negative.
        used = {name for request in self._record(PROMPT) for name in request.read()}
        layers = [layer for layer in self.recorder.outputs.layers if layer in used]
        pooled = next((name for name in POOLED if name in read), None)
        padding, pad_id = "none", None
        if short.mask is None:
            is_padded = len(short.ids) > 1 and short.ids[-1] == short.ids[-2]
            padding, pad_id = ("unmasked", int(short.ids[-1])) if is_padded else ("none", None)
        elif any((read[layer] & ~short.mask).any() for layer in layers if layer in read):
            padding = "masked"
        max_len = min(len(long.ids), getattr(self.recorder.config, "max_position_embeddings", len(long.ids)))
        if len(long.ids) > 2 * MOST_TOKENS:
            max_len = min(max_len, MOST_TOKENS)
        pad_is_end = pad_id == int(long.ids[-1])
        return Outputs(layers, self.recorder.outputs.depth, padding, max_len, pooled, True, pad_id, pad_is_end)

    def _with_discarded(self, outputs: Outputs) -> Outputs:
        """Finds the outputs without which the pipeline raises, although nothing of them reaches the denoiser."""
        recorder, discarded = self.recorder, []
        recorder.withheld = [name for name in recorder.watched if name not in (*outputs.layers, outputs.pooled)]
        while True:
            try:
                self.encode(PROMPT)
            except NotLearned as error:
                if error.output is None or error.output not in recorder.withheld:
                    raise
                recorder.withheld.remove(error.output)
                discarded.append(error.output)
            else:
                recorder.withheld = []
                return replace(outputs, discarded=discarded)

    def _describe(self, teacher: Teacher) -> Findings:
        outputs, name = self.outputs, self.parts.name
        request = self._record(PROMPT)[self._prompt_row]
        example = self._example(request, PROMPT)
        is_text = example.positions < outputs.text_length(example.ids, example.masked)
        return Findings(
            name=str(Path(name).resolve()) if Path(name).exists() else name,
            revision=teacher.revision,
            arguments=teacher.pipeline_args,
            kind=type(self.pipeline).__name__,
            component=self.component,
            encoders={encoder: self.parts.parameters(encoder) for encoder in self.recorders},
            teacher=self.recorder.config.teacher,
            reading=asdict(outputs),
            width=sum(map(self.recorder.width, outputs.layers)),
            pooled_width=self.recorder.width(outputs.pooled) if outputs.pooled else 0,
            sample={"given": len(request.ids), "text": int(is_text.sum()), "padding": int((~is_text).sum())},
        )

    def _speed_up(self) -> None:
        """Each prompt is recorded, so from here on the states are narrow, if the pipeline reads them alike."""
        self.recorder.watched = list(self.outputs.layers)
        wide = self.prompt(PROMPT)
        self.set_width(NARROW)
        try:
            is_alike = torch.equal(self.prompt(PROMPT).positions, wide.positions)
        except Exception:  # the pipeline relies on the width, and may say so in any way
            is_alike = False
        self.set_width(NARROW if is_alike else None)

    def set_width(self, narrow: int | None) -> None:
        for recorder in self.recorders.values():
            recorder.narrow = narrow

    def prompt(self, text: str) -> Example:
        """The teacher's input for a prompt. Its weights are 1 at the positions that reach the denoiser."""
        return self._example(self._record(text)[self._prompt_row], text)

    def negative(self, text: str | None) -> Example | None:
        """The same for a negative prompt, or with None for the pipeline's default one, if it encodes any."""
        if self._negative_row is None:  # such a pipeline encodes a negative as it does a prompt
            return None if text is None else self.prompt(text)
        requests = self._record(PROMPT, text)
        return self._example(requests[self._negative_row], text or "") if self._negative_row < len(requests) else None

    def examples(self, prompt: str, negative: str) -> list[Example]:
        """One for each text that the encoder is given."""
        return [self._example(request, prompt) for request in self._record(prompt, negative)]

    def _example(self, request: Request, text: str) -> Example:
        """Masked positions go to the end, and are left out from where nothing more is read."""
        ids, read = request.ids, request.read()
        is_read = torch.zeros(len(ids), dtype=torch.bool)
        for layer in self.outputs.layers:
            is_read |= read.get(layer, False)
        order, visible = text_first(request.mask, len(ids))
        ids, is_read = ids[order], is_read[order]
        length = max(visible, int(is_read.nonzero().max()) + 1 if is_read.any() else 0)
        return Example(ids[:length], "a start-up check", is_read[:length].float(), text, masked=length - visible)


def text_first(mask: Tensor | None, length: int) -> tuple[Tensor, int]:
    """The order of positions that puts the masked ones last, and how many are not masked."""
    if mask is None:
        return torch.arange(length), length
    return (~mask).byte().argsort(stable=True), max(int(mask.sum()), 1)
