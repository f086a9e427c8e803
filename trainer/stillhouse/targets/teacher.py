"""Running the teacher over examples, in batches that depend on those examples and on the device's memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stillhouse.corpus.examples import Example
from stillhouse.engine.meters import unless_out_of_memory
from stillhouse.engine.precision import DTYPES
from stillhouse.errors import Failure
from stillhouse.models import causal, fingerprints, isolation, loading, tower, tracing
from stillhouse.models.frozen_loading import Wanted
from stillhouse.models.kernels import attention
from stillhouse.models.kernels.head import Head
from stillhouse.models.kernels.packing import first_positions
from stillhouse.models.modeling_stillhouse import LAST, Layer
from stillhouse.models.widening import fp32_activations
from stillhouse.recipe import schema
from stillhouse.targets.batching import Batching
from stillhouse.targets.room import Room, batch_tokens
from stillhouse.targets.shard import Targets

if TYPE_CHECKING:
    from transformers import PreTrainedModel

META = torch.device("meta")
USUAL_ACTIVATIONS = 64  # bytes for each token and each of the width, for a model that cannot be traced


def wanted_of(
    folder: Path,
    spec: schema.Pretrained,
    precision: str,
    layers: Sequence[Layer],
    pooled: str | None = None,
    kind: Any = None,
) -> Wanted:
    """`kind` is the class that a pipeline loads it with."""
    config, logits = loading.load_config(folder, spec), schema.HEAD_INPUT in layers
    kind = kind or (loading.language_model_class(config) if logits else loading.tower_class(config))
    return Wanted(kind, folder, spec, DTYPES[precision], [LAST] if logits or pooled else layers, logits)


class Teacher:
    """Computes targets with the teacher model: `layers` side by side, and any `pooled` output."""

    def __init__(
        self,
        folder: Path,
        spec: schema.Teacher,
        precision: str,
        device: torch.device,
        weights: str | None,
        layers: Sequence[Layer],
        pooled: str | None = None,
        kind: Any = None,
    ) -> None:
        self.folder, self.spec, self.precision, self.device = folder, spec, precision, device
        self.layers, self.pooled, self.logits = layers, pooled, schema.HEAD_INPUT in layers
        self.weights = weights  # the weights' fingerprint, under which the targets will be stored
        self.events: Counter[str] = Counter()
        self.is_widened = False
        self._wanted = wanted_of(folder, spec, precision, layers, pooled, kind)
        self._most_tokens = math.inf  # in a batch, once one has run out of memory
        attention.install()
        if not unless_out_of_memory(self._load):
            advice = "remove teacher.quantize, so that it streams" if spec.quantize else "lower teacher.max_memory"
            raise Failure(f"the teacher ran out of memory while loading in {precision}; {advice}")
        self._require_same_weights()
        self.config = self._running(self.model).config
        self._probe_documents = isolation.probe_documents(self.config)

    def _load(self) -> PreTrainedModel:
        self.model, parts, stream = self._wanted.open(self.device)
        self.room = Room(self.model, parts, stream, self.device, self.spec.max_memory)
        return self.model

    def _require_same_weights(self) -> None:
        if self.weights:
            fingerprints.require_weights(self.folder, self.weights, self.spec.weights_file)

    def _running(self, model: PreTrainedModel) -> PreTrainedModel:
        return model if self.logits else loading.tower_of(model)

    def batching(self) -> Batching:
        boundary = loading.length_boundary(self.config.get_text_config().to_dict())
        tokens, tight = batch_tokens(self.spec.batch_tokens, self.room.is_streamed), not self.room.is_streamed
        return Batching(tokens, self.spec.batch_size, tight, boundary=boundary, widened=self.is_widened)

    def inputs(self, example: Example) -> Tensor:
        """The ids that the model reads. An example's last token predicts nothing."""
        return example.ids[:-1] if self.logits else example.ids

    def targets(self, examples: list[Example], batching: Batching) -> list[Targets]:
        self.is_widened = batching.widened  # an earlier shard's overflow must not change this one's rounding
        groups = self._groups_that_fit(examples, batching)
        found = self.run([[examples[i] for i in group] for group in groups], batching.packed)
        if self.is_widened:
            self.events["shards had fp32 activations after overflowing fp16"] += 1
        self._require_same_weights()  # a streamed teacher has been reading its files
        by_index = dict(zip(chain(*groups), chain(*found), strict=True))
        return [by_index[i] for i in range(len(examples))]

    def _groups_that_fit(self, examples: list[Example], planned: Batching) -> list[list[int]]:
        """The planned ones, unless the device has less room now than when the cache was begun."""
        inputs = list(map(self.inputs, examples))
        if not self.room.is_streamed:
            return planned.groups(inputs)
        batching, needed = self.fitted(planned, examples)
        self.room.leave(needed)
        groups = batching.groups(inputs)
        if groups != planned.groups(inputs):
            self.events["shards had smaller batches than planned, for lack of memory"] += 1
        return groups

    def fitted(self, batching: Batching, examples: list[Example], margin: float = 1.0) -> tuple[Batching, int]:
        """Shrunk until each batch of these examples fits `margin` times over. Also the bytes of the largest."""
        inputs = list(map(self.inputs, examples))
        can_shrink, needed = batching.tokens > max(map(len, inputs)), 0
        for group in batching.groups(inputs):
            needed = max(needed, self._bytes_needed([examples[i] for i in group], batching.packed))
            if can_shrink and not self.room.holds(margin * needed):
                return self.fitted(replace(batching, tokens=batching.tokens * 3 // 4), examples, margin)
        return batching, needed

    def _bytes_needed(self, batch: list[Example], packed: bool) -> int:
        values = sum(map(len, map(self.inputs, batch))) * self.config.get_text_config().hidden_size
        activations = USUAL_ACTIVATIONS * values
        with suppress(Exception):  # model code that needs its tensors' values can raise anything
            activations = tracing.peak_bytes(partial(self._on_device, self._hollow, batch, packed, META))
        return self.room.needed_for(activations, values)

    @cached_property
    def _hollow(self) -> PreTrainedModel:
        return self._wanted.skeleton()[0].to(META)

    def run(self, batches: list[list[Example]], packed: bool = False) -> list[list[Targets]]:
        """Each batch's targets."""
        return [self._finite(batch, packed) for batch in batches]

    def _finite(self, batch: list[Example], packed: bool) -> list[Targets]:
        found = self._within_memory(batch, packed)
        if _are_finite(found):
            return found
        if self.precision == "fp16" and not self.is_widened:
            self.is_widened = True
            return self._finite(batch, packed)
        source = next(e.source for e, targets in zip(batch, found, strict=True) if not _are_finite([targets]))
        advice = "set teacher.precision=fp32, or check" if self.precision == "fp16" else "check"
        raise Failure(
            f"{source}: the teacher gives NaN or inf for this example, "
            f"so its shard was not stored; {advice} the teacher's weights"
        )

    def _within_memory(self, batch: list[Example], packed: bool) -> list[Targets]:
        """Out of memory, a streamed teacher gives up the weights that stayed.

        After that a batch is halved, and so is each later one of nearly its size.
        """
        tokens = sum(len(example.ids) for example in batch)
        if len(batch) == 1 or tokens <= self._most_tokens:
            if found := unless_out_of_memory(partial(self.forward, batch, packed), self.room.stream.clear_up):
                return found
            if self.room.can_leave_more:
                self.room.leave(math.inf)
                return self._within_memory(batch, packed)
            if len(batch) == 1:
                raise Failure("the teacher ran out of memory on one example; lower teacher.max_memory or data.max_len")
            self._most_tokens = tokens * 3 // 4
        self.events["batches halved after running out of memory"] += 1
        middle = len(batch) // 2
        return self._within_memory(batch[:middle], packed) + self._within_memory(batch[middle:], packed)

    @contextmanager
    def computing(self) -> Iterator[None]:
        with self.room.reusing_memory(), fp32_activations(self.model) if self.is_widened else nullcontext():
            yield

    @torch.no_grad()
    def forward(self, batch: list[Example], packed: bool) -> list[Targets]:
        outputs = self._on_device(self.model, batch, packed, self.device)
        found: list[Targets] = [{} for _ in batch]
        for name, rows in outputs.items():
            own = rows.cpu().split([len(self._places(e)) for e in batch]) if name == "y" else rows.cpu()
            found = [targets | {name: y} for targets, y in zip(found, own, strict=True)]
        return found

    def _places(self, example: Example) -> Tensor:
        """Which of its inputs have a target."""
        return example.trained if self.logits else example.positions

    def _on_device(self, model: PreTrainedModel, batch: list[Example], packed: bool, device: torch.device) -> Targets:
        """The batch's `y`, with a row for each target, and its `pooled`, with one for each example."""
        model, packed = self._running(model), packed and not any(example.masked for example in batch)
        with self.computing(), attention.using_attention(model, attention.NAME) if packed else nullcontext():
            outputs = self.states(model, batch, packed, device)
        if self.layers:
            offsets = first_positions([len(self.inputs(example)) for example in batch]).tolist()
            index = torch.cat([self._places(example) + offset for example, offset in zip(batch, offsets, strict=True)])
            outputs["y"] = outputs["y"].index_select(0, index.to(device))
        return outputs

    def states(self, model: PreTrainedModel, batch: list[Example], packed: bool, device: torch.device) -> Targets:
        """Here `y` has a row for each input."""
        ids = list(map(self.inputs, batch))
        if self.logits:
            return {"y": causal.hidden_states(model, ids, packed, device)}
        if packed:
            return {"y": tower.packed_states(model, ids, self.layers, device)}
        states, output = tower.states_and_output(model, ids, [e.masked for e in batch], self.layers, device)
        found = {"y": torch.cat(states)} if self.layers else {}
        return found | ({"pooled": output[self.pooled]} if self.pooled else {})

    def _probe_example(self, ids: Tensor) -> Example:
        return Example(ids, "a start-up check", torch.ones(len(ids)) if self.logits else None)

    def _probe(self, batches: list[list[Tensor]], packed: bool = False) -> list[list[Tensor]]:
        found = self.run([list(map(self._probe_example, documents)) for documents in batches], packed)
        return [[targets["y"] if self.layers else targets["pooled"][None] for targets in batch] for batch in found]

    @cached_property
    def is_causal(self) -> bool:
        ids = self._probe_documents[0]
        (before,), (after,) = self._probe([[ids], [isolation.with_other_tail(ids)]])
        return torch.allclose(before[0].float(), after[0].float(), rtol=1e-4, atol=1e-6)

    def can_pack(self, row_tokens: int) -> bool:
        run_packed = partial(self._probe, packed=True)
        return (
            not self.pooled
            and self.is_causal
            and not isolation.obstacle_to_packing(self.config, run_packed, row_tokens)
        )

    def describe(self) -> dict[str, Any]:
        """What the student and the export need to know of this model."""
        return {
            "config": self.config.get_text_config().to_diff_dict(),
            "layers": [LAST] if self.logits else list(self.layers),
            "depth": tower.depth(self.config),
            "causal": self.is_causal,
            "width": self._probe([self._probe_documents[:1]])[0][0].shape[1] if self.layers else 0,
        }

    @contextmanager
    def using_head(self, beside: int = 0) -> Iterator[Head]:
        """The output head on the device, with room for so many bytes beside it."""
        with self.room.holding_head(beside):
            yield causal.head_of(self.model)

    def head(self) -> Head:
        """A copy of the output head on the host, which is checked to give the teacher's logits."""
        with self.computing():
            states, logits = causal.states_and_logits(self.model, self.device)
        with self.using_head() as head:
            causal.require_same_logits(self.model, head, states, logits)
            return head.apply(_for_storage)


def _for_storage(x: Tensor) -> Tensor:
    """In bf16 if that loses nothing. Most checkpoints are bf16 to begin with."""
    x = x.detach().cpu()
    is_exact = all(torch.equal(rows.bfloat16().to(x.dtype), rows) for rows in x.split(4096))
    return x.bfloat16() if is_exact else x


def _are_finite(batch: list[Targets]) -> bool:
    """Also once rounded to bf16, in which they are stored."""
    values = [target for targets in batch for target in targets.values() if target.numel()]
    return all(bool(torch.stack(target.aminmax()).bfloat16().isfinite().all()) for target in values)
