"""Running the teacher over examples, in batches that depend on those examples alone."""

import tempfile
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import cpu_offload
from torch import Tensor

from stillhouse import console, recipe
from stillhouse.corpus.batching import group_by_length
from stillhouse.corpus.examples import Example
from stillhouse.engine.precision import DTYPES
from stillhouse.engine.ranks import host_memory_share
from stillhouse.errors import Failure
from stillhouse.models import attention, causal, loading, tower
from stillhouse.models.head import Head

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
    """With `logits`, targets are what the output head reads to predict each trained token; without, `spec.layers`."""

    def __init__(
        self, folder: Path, spec: recipe.Teacher, precision: str, device: torch.device, logits: bool = False
    ) -> None:
        self.folder, self.spec, self.precision, self.device, self.logits = folder, spec, precision, device, logits
        self.events: Counter[str] = Counter()
        self._offload_folder = tempfile.TemporaryDirectory(prefix="stillhouse-offload-")
        attention.install()
        self.model = self._load(precision)
        self._in_fp32: Any = None

    def _load(self, precision: str, device_bytes: int | None = None) -> Any:
        """What does not fit on the device stays in host memory or on disk, exact, and passes through layer by layer."""
        host = int(host_memory_share() * WEIGHTS_SHARE)
        limit = self.spec.max_memory if device_bytes is None else device_bytes
        if self.device.type == "cuda":
            free = int(torch.cuda.mem_get_info(self.device)[0] * WEIGHTS_SHARE)
            memory: dict[Any, int] = {self.device.index or 0: int(free if limit is None else limit), "cpu": host}
        else:
            memory = {"cpu": int(host if limit is None else limit)}
        placement: dict[str, Any] = {"device_map": {"": self.device}}
        if not self.spec.quantize:  # bitsandbytes weights cannot be offloaded
            placement = {
                "device_map": "sequential",
                "max_memory": memory,
                "offload_folder": f"{self._offload_folder.name}/{precision}",
            }
        load = loading.load_causal_lm if self.logits else loading.load_tower
        model = load(self.folder, self.spec, DTYPES[precision], **placement).eval().requires_grad_(False)
        places = {parameter.device.type for parameter in model.parameters()}
        if self.device.type == "cuda" and places == {"cpu"}:  # with nothing on the card, transformers adds no hooks
            return cpu_offload(model, self.device)
        if self.device.type == "cuda" and "cpu" in places and "cuda" not in places:
            console.warn(
                "not even the teacher's embedding fits on the card, nor the rest in host memory, so it runs on the CPU"
            )
        return model

    @property
    def offloaded(self) -> bool:
        return any(parameter.device.type != self.device.type for parameter in self.model.parameters())

    def batching(self) -> Batching:
        tokens = self.spec.batch_tokens or (OFFLOADED_BATCH_TOKENS if self.offloaded else RESIDENT_BATCH_TOKENS)
        return Batching(tokens, self.spec.batch_size, tight=not self.offloaded)

    def targets(self, examples: list[Example], batching: Batching) -> list[Tensor]:
        results: dict[int, Tensor] = {}
        lengths, tight = [len(example.ids) for example in examples], batching.tight and not batching.packed
        for group in group_by_length(lengths, batching.tokens, batching.size, tight):
            results.update(zip(group, self._run([examples[i] for i in group], batching.packed), strict=True))
        return [results[i] for i in range(len(examples))]

    def _run(self, batch: list[Example], packed: bool = False) -> list[Tensor]:
        try:
            targets = self._forward(self.model, batch, packed)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise Failure(
                    "the teacher ran out of memory on one example; lower teacher.max_memory or data.max_len"
                ) from None
            targets = []
        if not targets:  # retried out here, where the exception has let go of the failed pass's tensors
            self.events["batches halved after running out of memory"] += 1
            return self._run(batch[: len(batch) // 2], packed) + self._run(batch[len(batch) // 2 :], packed)
        if self.precision == "fp16" and not all(target.isfinite().all() for target in targets):
            self.events["batches redone in fp32 after overflowing"] += 1
            self._in_fp32 = self._in_fp32 or self._load("fp32", 0 if self.device.type == "cpu" else None)
            targets = self._forward(self._in_fp32, batch, packed)
        for example, target in zip(batch, targets, strict=True):
            if not target.bfloat16().isfinite().all():
                raise Failure(
                    f"{example.source}: the teacher gives NaN or inf for this example, "
                    "so its shard was not stored; check the teacher's weights"
                )
        return targets

    @torch.no_grad()
    def _forward(self, model: Any, batch: list[Example], packed: bool) -> list[Tensor]:
        ids = [example.ids[:-1] if self.logits else example.ids for example in batch]
        masked = [example.masked for example in batch]
        packed = packed and not any(masked)
        with attention.using_attention(model, attention.NAME) if packed else nullcontext():
            if self.logits:
                rows = causal.hidden_states(model, ids, packed, self.device).cpu().split(list(map(len, ids)))
                return [row[example.trained] for row, example in zip(rows, batch, strict=True)]
            if packed:
                return list(
                    tower.packed_states(model, ids, self.spec.layers, self.device).cpu().split(list(map(len, ids)))
                )
            return [y.cpu() for y in tower.layer_states(model, ids, masked, self.spec.layers, self.device)]

    def _probe(self, documents: list[Tensor], packed: bool = False) -> list[Tensor]:
        return self._run(
            [Example(ids, "a start-up check", torch.ones(len(ids)) if self.logits else None) for ids in documents],
            packed,
        )

    @cached_property
    def is_causal(self) -> bool:
        ids = causal.probe_documents(self.model)[0]
        before, after = (self._probe([row])[0][0] for row in (ids, torch.cat([ids[:1], ids[1:].flip(0) // 2])))
        return torch.allclose(before, after, rtol=1e-4, atol=1e-6)

    def _can_pack(self) -> bool:
        """Whether, in one row, changing a document leaves the others exactly as they were."""
        if not self.is_causal or attention.works_in_chunks(self.model.config):
            return False
        first, *others = causal.probe_documents(self.model)
        try:
            before, after = (torch.cat(self._probe([ids, *others], packed=True)[1:]) for ids in (first, first.flip(0)))
        except Exception:  # model code that does not expect packing fails in its own way
            return False
        return torch.equal(before, after)

    def self_check(self, examples: list[Example]) -> tuple[Batching, float | None]:
        """The fastest batching that gives what single examples give, and its largest difference over the mean norm."""
        batching = self.batching()
        if batching.size == 1:
            return batching, None
        by_length = sorted(examples, key=lambda example: len(example.ids))
        count = min(max(batching.tokens // len(by_length[-1].ids), 2), 8, len(by_length))
        sample = [by_length[i] for i in torch.linspace(0, len(by_length) - 1, count).round().long().tolist()]
        alone = torch.cat([self._run([example])[0] for example in sample]).float()
        for packed in (True, False) if self._can_pack() else (False,):
            figure = float(
                (torch.cat(self._run(sample, packed)).float() - alone).abs().max() / alone.norm(dim=1).mean()
            )
            console.say(
                f"Self-check: {'packed' if packed else 'padded'} batches differ from single prompts by "
                f"{figure:.4%} of the mean norm"
            )
            if figure <= TOLERANCE[self.precision]:
                return replace(batching, packed=packed), figure
        console.warn(f"that is over {TOLERANCE[self.precision]:.1%}, so the teacher reads one prompt at a time")
        return replace(batching, size=1), figure

    def describe(self) -> dict[str, Any]:
        """What the student and the export need to know of this model."""
        return {
            "config": self.model.config.get_text_config().to_diff_dict(),
            "layers": self.spec.layers,
            "depth": tower.depth(self.model.config),
            "causal": self.is_causal,
            "width": self._probe(causal.probe_documents(self.model)[:1])[0].shape[1],
        }

    def head(self) -> Head:
        from accelerate.utils import align_module_device

        with align_module_device(self.model.get_output_embeddings(), self.device):
            head = causal.head_of(self.model).apply(lambda x: x.detach().clone())
        causal.check_head(self.model, head)
        # Most checkpoints are bf16 to begin with, and then this loses nothing.
        return head.apply(lambda x: x.cpu().bfloat16() if torch.equal(x.bfloat16().to(x.dtype), x) else x.cpu())
