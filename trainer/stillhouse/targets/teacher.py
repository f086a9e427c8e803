"""Running the teacher over examples, in batches that depend on those examples alone."""

from __future__ import annotations

import tempfile
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace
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
from stillhouse.engine.meters import release_memory
from stillhouse.engine.precision import DTYPES
from stillhouse.engine.ranks import host_memory_share
from stillhouse.errors import Failure
from stillhouse.models import causal, isolation, loading, locate, tower
from stillhouse.models.kernels import attention
from stillhouse.models.kernels.head import Head
from stillhouse.recipe import schema

if TYPE_CHECKING:
    from transformers import PreTrainedModel

RESIDENT_BATCH_TOKENS, OFFLOADED_BATCH_TOKENS = 2048, 16384
WEIGHTS_SHARE = 0.7  # of free memory; the rest is for activations
TOLERANCE = {"fp32": 1e-3, "bf16": 3e-2, "fp16": 3e-2}


@dataclass
class Batching:
    tokens: int
    size: int | None
    tight: bool  # whether padding is kept small, at the price of more batches
    packed: bool = False


class Teacher:
    """Computes targets with the teacher model.

    With `logits`, the targets are the hidden states that the output head reads to predict each trained token.
    Otherwise they are the hidden states of `spec.layers` at every token.
    """

    def __init__(
        self,
        folder: Path,
        spec: schema.Teacher,
        precision: str,
        device: torch.device,
        logits: bool = False,
        weights: str | None = None,
    ) -> None:
        self.folder, self.spec, self.precision, self.device, self.logits = folder, spec, precision, device, logits
        self.weights = weights  # the weights' fingerprint, under which the targets will be stored
        self.events: Counter[str] = Counter()
        self._offload_folder = tempfile.TemporaryDirectory(prefix="stillhouse-offload-")
        attention.install()
        self._loaded: dict[str, PreTrainedModel] = {}  # keyed by precision; holds at most one model
        self.config = self.model.config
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
        load = loading.load_causal_lm if self.logits else loading.load_tower
        model = load(self.folder, self.spec, DTYPES[precision], **placement).eval().requires_grad_(False)
        places = {parameter.device.type for parameter in model.parameters()}
        if self.device.type == "cuda" and places == {"cpu"}:
            # With nothing on the GPU, transformers adds no offload hooks.
            return cpu_offload(model, self.device)
        if self.device.type == "cuda" and "cpu" in places and "cuda" not in places:
            console.warn(
                "not even the teacher's embedding fits on the card, nor the rest in host memory, so it runs on the CPU"
            )
        return model

    def batching(self) -> Batching:
        tokens = self.spec.batch_tokens or (OFFLOADED_BATCH_TOKENS if self.offloaded else RESIDENT_BATCH_TOKENS)
        return Batching(tokens, self.spec.batch_size, tight=not self.offloaded)

    def targets(self, examples: list[Example], batching: Batching) -> list[Tensor]:
        lengths = [len(example.ids) for example in examples]
        tight = batching.tight and not batching.packed
        groups = group_by_length(lengths, batching.tokens, batching.size, tight)
        found = self._run([[examples[i] for i in group] for group in groups], batching.packed)
        by_index = dict(zip(chain(*groups), chain(*found), strict=True))
        return [by_index[i] for i in range(len(examples))]

    def _run(self, batches: list[list[Example]], packed: bool = False) -> list[list[Tensor]]:
        """Each batch's targets. Those that overflow fp16 are redone last, so that the model is swapped only once."""
        results = [self._within_memory(self.precision, batch, packed) for batch in batches]
        for number, batch in enumerate(batches):
            if self.precision == "fp16" and not all(target.isfinite().all() for target in results[number]):
                self.events["batches redone in fp32 after overflowing"] += 1
                results[number] = self._within_memory("fp32", batch, packed)
        for example, target in zip(chain(*batches), chain(*results), strict=True):
            if not target.bfloat16().isfinite().all():
                raise Failure(
                    f"{example.source}: the teacher gives NaN or inf for this example, "
                    "so its shard was not stored; check the teacher's weights"
                )
        return results

    def _within_memory(self, precision: str, batch: list[Example], packed: bool) -> list[Tensor]:
        """The batch's targets. A batch that runs out of memory is halved and tried again."""
        try:
            return self._forward(self._in(precision), batch, packed)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise Failure(
                    "the teacher ran out of memory on one example; lower teacher.max_memory or data.max_len"
                ) from None
        # The retry is outside the except block, because the exception keeps the failed pass's tensors alive.
        self.events["batches halved after running out of memory"] += 1
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        return [target for half in halves for target in self._within_memory(precision, half, packed)]

    @torch.no_grad()
    def _forward(self, model: PreTrainedModel, batch: list[Example], packed: bool) -> list[Tensor]:
        ids = [example.ids[:-1] if self.logits else example.ids for example in batch]
        masked = [example.masked for example in batch]
        lengths = list(map(len, ids))
        packed = packed and not any(masked)
        with attention.using_attention(model, attention.NAME) if packed else nullcontext():
            if self.logits:
                rows = causal.hidden_states(model, ids, packed, self.device).cpu().split(lengths)
                return [row[example.trained] for row, example in zip(rows, batch, strict=True)]
            if packed:
                states = tower.packed_states(model, ids, self.spec.layers, self.device).cpu()
                return list(states.split(lengths))
            return [y.cpu() for y in tower.layer_states(model, ids, masked, self.spec.layers, self.device)]

    def _probe(self, batches: list[list[Tensor]], packed: bool = False) -> list[list[Tensor]]:
        def example(ids: Tensor) -> Example:
            return Example(ids, "a start-up check", torch.ones(len(ids)) if self.logits else None)

        return self._run([list(map(example, documents)) for documents in batches], packed)

    @cached_property
    def is_causal(self) -> bool:
        ids = self._probe_documents[0]
        other_tail = torch.cat([ids[:1], ids[1:].flip(0) // 2])
        (before,), (after,) = self._probe([[ids], [other_tail]])
        return torch.allclose(before[0], after[0], rtol=1e-4, atol=1e-6)

    def _can_pack(self) -> bool:
        return self.is_causal and not isolation.obstacle_to_packing(self.config, partial(self._probe, packed=True))

    def self_check(self, examples: list[Example]) -> tuple[Batching, float | None]:
        """Finds the fastest batching whose targets match those of examples run one at a time.

        Also returns the largest difference as a fraction of the mean norm, or None if the batch size is already 1.
        """
        batching = self.batching()
        if batching.size == 1:
            return batching, None
        by_length = sorted(examples, key=lambda example: len(example.ids))
        count = min(max(batching.tokens // len(by_length[-1].ids), 2), 8, len(by_length))
        evenly_spaced = torch.linspace(0, len(by_length) - 1, count).round().long().tolist()
        sample = [by_length[i] for i in evenly_spaced]
        alone = torch.cat([target for (target,) in self._run([[example] for example in sample])]).float()
        packing_options = (True, False) if self._can_pack() else (False,)
        for packed in packing_options:
            together = torch.cat(self._run([sample], packed)[0]).float()
            difference = float((together - alone).abs().max() / alone.norm(dim=1).mean())
            console.say(
                f"Self-check: {'packed' if packed else 'padded'} batches differ from single prompts by "
                f"{difference:.4%} of the mean norm"
            )
            if difference <= TOLERANCE[self.precision]:
                return replace(batching, packed=packed), difference
        console.warn(f"that is over {TOLERANCE[self.precision]:.1%}, so the teacher reads one prompt at a time")
        return replace(batching, size=1), difference

    def describe(self) -> dict[str, Any]:
        """What the student and the export need to know of this model."""
        return {
            "config": self.config.get_text_config().to_diff_dict(),
            "layers": self.spec.layers,
            "depth": tower.depth(self.config),
            "causal": self.is_causal,
            "width": self._probe([self._probe_documents[:1]])[0][0].shape[1],
        }

    def head(self) -> Head:
        from accelerate.utils import align_module_device

        with align_module_device(self.model.get_output_embeddings(), self.device):
            head = causal.head_of(self.model).apply(lambda x: x.detach().clone())
        causal.check_head(self.model, head)

        def for_storage(x: Tensor) -> Tensor:
            """On the CPU, and in bf16 if that loses nothing. Most checkpoints are bf16 to begin with."""
            is_exact = torch.equal(x.bfloat16().to(x.dtype), x)
            return x.cpu().bfloat16() if is_exact else x.cpu()

        return head.apply(for_storage)
