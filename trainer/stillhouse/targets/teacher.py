"""Running the teacher over examples, in batches that depend on those examples alone."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate import cpu_offload
from torch import Tensor

from stillhouse import console
from stillhouse.corpus.batching import group_by_length
from stillhouse.corpus.examples import Example
from stillhouse.engine.meters import in_halves, release_memory
from stillhouse.engine.precision import DTYPES
from stillhouse.engine.ranks import host_memory_share
from stillhouse.errors import Failure
from stillhouse.models import causal, isolation, loading, locate, tower
from stillhouse.models.kernels import attention
from stillhouse.models.kernels.head import Head
from stillhouse.models.kernels.packing import first_positions
from stillhouse.models.modeling_stillhouse import LAST, Layer
from stillhouse.recipe import schema
from stillhouse.targets.shard import Targets

if TYPE_CHECKING:
    from transformers import PreTrainedModel

RESIDENT_BATCH_TOKENS, OFFLOADED_BATCH_TOKENS = 2048, 16384
MOST_SHARING = 8  # a packed batch's examples have at most this many times its budget of tokens
WEIGHTS_SHARE = 0.7  # of free memory; the rest is for activations


@dataclass
class Batching:
    tokens: int
    size: int | None
    tight: bool  # whether padding is kept small, at the price of more batches
    packed: bool = False
    boundary: int | None = None  # examples of more tokens than this never share a batch with the others

    def groups(self, inputs: list[Tensor]) -> list[list[int]]:
        """The indices of each batch."""
        sides: dict[bool, list[int]] = {}
        for i, ids in enumerate(inputs):
            sides.setdefault(self.boundary is not None and len(ids) > self.boundary, []).append(i)
        tight, groups = self.tight and not self.packed, []
        for side in sides.values():
            # A packed row has a beginning that all share only once. Attention still sees it once for each example.
            shared = _shared_beginning([inputs[i] for i in side]) if self.packed else 0
            sizes = [max(len(inputs[i]) - shared, len(inputs[i]) // MOST_SHARING, 1) for i in side]
            groups += [[side[i] for i in group] for group in group_by_length(sizes, self.tokens, self.size, tight)]
        return groups


def _shared_beginning(inputs: list[Tensor]) -> int:
    shortest = min(map(len, inputs))
    starts = torch.stack([ids[:shortest] for ids in inputs])
    return int((starts == starts[0]).all(0).cumprod(0).sum())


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
    ) -> None:
        self.folder, self.spec, self.precision, self.device = folder, spec, precision, device
        self.layers, self.pooled, self.logits = layers, pooled, schema.HEAD_INPUT in layers
        self.weights = weights  # the weights' fingerprint, under which the targets will be stored
        self.events: Counter[str] = Counter()
        self._offload_folder = tempfile.TemporaryDirectory(prefix="stillhouse-offload-")
        attention.install()
        self._loaded: dict[str, PreTrainedModel] = {}  # keyed by precision; holds at most one model
        self.config = self._tower(self.model).config
        self.offloaded = any(parameter.device.type != device.type for parameter in self.model.parameters())
        self._probe_documents = isolation.probe_documents(self.config)

    @property
    def model(self) -> PreTrainedModel:
        return self._in(self.precision)

    def _in(self, precision: str) -> PreTrainedModel:
        """The model in this precision. It replaces a copy in any other precision, as the GPU has no room for both."""
        if precision not in self._loaded:
            self._loaded.clear()
            release_memory()
            try:
                self._loaded[precision] = self._load(precision)
            except torch.OutOfMemoryError:
                if self.spec.quantize:
                    advice = "remove teacher.quantize, so that it streams"
                else:
                    advice = "lower teacher.max_memory"
                raise Failure(f"the teacher ran out of memory while loading in {precision}; {advice}") from None
            if self.weights:
                locate.require_weights(self.folder, self.weights)
        return self._loaded[precision]

    def _load(self, precision: str) -> PreTrainedModel:
        """Weights that do not fit on the device stay, unrounded, in host memory or on disk, and stream in by layer."""
        host = int(host_memory_share() * WEIGHTS_SHARE)
        limit = self.spec.max_memory
        if self.device.type == "cuda":
            free = int(torch.cuda.mem_get_info(self.device)[0] * WEIGHTS_SHARE)
            memory: dict[int | str, int] = {self.device.index or 0: int(free if limit is None else limit), "cpu": host}
        else:
            memory = {"cpu": int(host if limit is None else limit)}
        placement: dict[str, object] = {"device_map": {"": self.device}}
        if not self.spec.quantize:  # bitsandbytes weights cannot be offloaded
            placement = {
                "device_map": "sequential",
                "max_memory": memory,
                "offload_folder": f"{self._offload_folder.name}/{precision}",
            }
        model = self._load_weights(DTYPES[precision], placement).eval().requires_grad_(False)
        places = {parameter.device.type for parameter in model.parameters()}
        if self.device.type == "cuda" and places == {"cpu"}:
            # With nothing on the GPU, transformers adds no offload hooks.
            return cpu_offload(model, self.device)
        if self.device.type == "cuda" and "cpu" in places and "cuda" not in places:
            console.warn(
                "not even the teacher's embedding fits on the card, nor the rest in host memory, so it runs on the CPU"
            )
        return model

    def _load_weights(self, dtype: torch.dtype, placement: dict[str, Any]) -> PreTrainedModel:
        load = loading.load_causal_lm if self.logits else loading.load_tower
        return load(self.folder, self.spec, dtype, **placement)

    def _tower(self, model: PreTrainedModel) -> PreTrainedModel:
        """The part of the loaded model that is run."""
        return model

    def batching(self) -> Batching:
        tokens = self.spec.batch_tokens or (OFFLOADED_BATCH_TOKENS if self.offloaded else RESIDENT_BATCH_TOKENS)
        boundary = loading.length_boundary(self.config.get_text_config().to_dict())
        return Batching(tokens, self.spec.batch_size, tight=not self.offloaded, boundary=boundary)

    def inputs(self, example: Example) -> Tensor:
        """The ids that the model reads. An example's last token predicts nothing."""
        return example.ids[:-1] if self.logits else example.ids

    def targets(self, examples: list[Example], batching: Batching) -> list[Targets]:
        groups = batching.groups(list(map(self.inputs, examples)))
        found = self.run([[examples[i] for i in group] for group in groups], batching.packed)
        by_index = dict(zip(chain(*groups), chain(*found), strict=True))
        return [by_index[i] for i in range(len(examples))]

    def run(self, batches: list[list[Example]], packed: bool = False) -> list[list[Targets]]:
        """Each batch's targets. Those that overflow fp16 are redone last, so that the model is swapped only once."""
        results = [self._within_memory(self.precision, batch, packed) for batch in batches]
        for number, batch in enumerate(batches):
            if self.precision == "fp16" and not _are_finite(results[number]):
                self.events["batches redone in fp32 after overflowing"] += 1
                results[number] = self._within_memory("fp32", batch, packed)
        for batch, found in zip(batches, results, strict=True):
            if not _are_finite(found):
                source = next(e.source for e, targets in zip(batch, found, strict=True) if not _are_finite([targets]))
                raise Failure(
                    f"{source}: the teacher gives NaN or inf for this example, "
                    "so its shard was not stored; check the teacher's weights"
                )
        return results

    def _within_memory(self, precision: str, batch: list[Example], packed: bool) -> list[Targets]:
        """The batch's targets. A batch that runs out of memory is halved and tried again."""
        work = partial(self.forward, self._tower(self._in(precision)), packed=packed)
        advice = "the teacher ran out of memory on one example; lower teacher.max_memory or data.max_len"
        targets, times = in_halves(work, batch, advice)
        self.events += Counter({"batches halved after running out of memory": times})
        return targets

    @torch.no_grad()
    def forward(self, model: PreTrainedModel, batch: list[Example], packed: bool) -> list[Targets]:
        ids, masked = list(map(self.inputs, batch)), [example.masked for example in batch]
        lengths = list(map(len, ids))
        packed = packed and not any(masked)
        with attention.using_attention(model, attention.NAME) if packed else nullcontext():
            if self.logits:
                rows = causal.hidden_states(model, ids, packed, self.device).cpu().split(lengths)
                return [{"y": row[example.trained]} for row, example in zip(rows, batch, strict=True)]
            if packed:
                states = list(tower.packed_states(model, ids, self.layers, self.device).split(lengths))
            else:
                states, output = tower.states_and_output(model, ids, masked, self.layers, self.device)
        found: list[Targets] = [{} for _ in batch]
        if self.layers:
            positions = [example.positions for example in batch]
            offsets = first_positions(lengths).tolist()
            index = torch.cat([own + offset for own, offset in zip(positions, offsets, strict=True)])
            rows = torch.cat(states).index_select(0, index.to(states[0].device)).cpu().split(list(map(len, positions)))
            found = [{"y": y} for y in rows]
        if self.pooled:
            found = [own | {"pooled": y} for own, y in zip(found, output[self.pooled].cpu(), strict=True)]
        return found

    def _probe_example(self, ids: Tensor) -> Example:
        return Example(ids, "a start-up check", torch.ones(len(ids)) if self.logits else None)

    def _probe(self, batches: list[list[Tensor]], packed: bool = False) -> list[list[Tensor]]:
        found = self.run([list(map(self._probe_example, documents)) for documents in batches], packed)
        return [[targets["y"] if self.layers else targets["pooled"][None] for targets in batch] for batch in found]

    @cached_property
    def is_causal(self) -> bool:
        ids = self._probe_documents[0]
        (before,), (after,) = self._probe([[ids], [isolation.with_other_tail(ids)]])
        return torch.allclose(before[0], after[0], rtol=1e-4, atol=1e-6)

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
    def using_head(self) -> Iterator[Head]:
        """The output head, on the device even if the teacher is offloaded."""
        from accelerate.utils import align_module_device

        head = self.model.get_output_embeddings()
        is_in_place = head.weight.device.type == self.device.type
        with nullcontext() if is_in_place else align_module_device(head, self.device):
            yield causal.head_of(self.model)

    def head(self) -> Head:
        """A copy of the output head, which is checked to give the teacher's logits."""
        with self.using_head() as own:
            head = own.apply(lambda x: x.detach().clone())
        causal.check_head(self.model, head)

        def for_storage(x: Tensor) -> Tensor:
            """On the CPU, and in bf16 if that loses nothing. Most checkpoints are bf16 to begin with."""
            is_exact = torch.equal(x.bfloat16().to(x.dtype), x)
            return x.cpu().bfloat16() if is_exact else x.cpu()

        return head.apply(for_storage)


def _are_finite(batch: list[Targets]) -> bool:
    """Also once rounded to bf16, in which they are stored."""
    values = [target.flatten() for targets in batch for target in targets.values()]
    return bool(torch.cat(values).bfloat16().isfinite().all())
