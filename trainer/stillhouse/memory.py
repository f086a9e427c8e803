"""How much memory training takes, and the settings that make it fit."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from stillhouse import console
from stillhouse.corpus.examples import Corpus
from stillhouse.engine.launch_config import Launch
from stillhouse.engine.precision import DTYPES, native_precision
from stillhouse.engine.ranks import Ranks, host_memory_share
from stillhouse.errors import UserError
from stillhouse.models import footprint
from stillhouse.models.adapter import Adapter, AdapterShape
from stillhouse.models.attention import has_fast_gqa
from stillhouse.models.head import chunk_tokens
from stillhouse.recipe import Recipe
from stillhouse.tasks.base import Task
from stillhouse.workload import Workload, sample_workloads

USABLE = 0.9  # of the device's memory; the allocator loses the rest to fragments
CPU_MICRO_BATCH = 2048  # a larger one is no faster on a CPU
OPTIMIZER_BYTES = {"adamw": 8.0, "adamw_8bit": 2.1, "muon": 6.0}
OFFLOAD_HOST_BYTES = 20
LAYER_GRADIENTS = 0.25  # what a layer's backward pass adds to its activations
LOGIT_BUFFERS = {"forward_kl": 5, "reverse_kl": 6, "jsd": 9}


@dataclass(frozen=True)
class Device:
    """What the estimate needs to know of the device, which may be a card that is not there."""

    gpu: bool
    fast_gqa: bool  # without it, keys and values are repeated for each query head

    @classmethod
    def of(cls, device: torch.device, precision: str) -> "Device":
        return cls(device.type == "cuda", has_fast_gqa(device, DTYPES[precision]))


RTX_2060 = Device(gpu=True, fast_gqa=False)


class Estimate:
    """Bytes of tensors on one rank's device. Without a corpus, it takes every micro-batch to be full."""

    def __init__(
        self, recipe: Recipe, config: Any, teacher_width: int, launch: Launch, device: Device, corpus: Corpus | None
    ) -> None:
        self.recipe, self.launch, self.teacher_width, self.device = recipe, launch, teacher_width, device
        self.dtype = DTYPES[recipe.train.precision]
        causal = recipe.task != "distill_hidden"
        self._packed_corpus = corpus if causal and recipe.train.packing else None
        self._workloads = cache(self._find_workloads)
        self.model = footprint.measure(
            config, recipe.model, self.dtype, causal, recipe.trains_student, autocast=not launch.zero
        )
        if not causal:
            self._add_adapter(config)

    def _add_adapter(self, config: Any) -> None:
        settings, model = self.recipe.adapter, self.model
        shape = AdapterShape.of(settings, config, self.teacher_width, causal=True, max_len=self.recipe.data.max_len)
        with torch.device("meta"):
            sizes = [p.numel() for p in Adapter(shape).parameters()]
        model.trained, model.largest = model.trained + sum(sizes), max(model.largest, *sizes)
        model.copies += 2 * sum(sizes) * (self.dtype != torch.float32 and not self.launch.zero)
        per_token = 4 * shape.values_per_token
        model.per_token += per_token
        model.per_token_checkpointed += per_token

    @property
    def resident(self) -> float:
        """Weights and optimizer state."""
        model, launch, size = self.model, self.launch, self.dtype.itemsize
        frozen = model.frozen_bytes + model.head_rows * self.teacher_width * size
        if launch.zero:
            return (
                frozen
                + model.trained * size
                + (model.largest * size if launch.offload else 12 * model.trained / launch.ranks)
            )
        ddp_buckets = 4 * (launch.ranks > 1)
        return frozen + model.trained * (4 + OPTIMIZER_BYTES[self.recipe.optim.name] + ddp_buckets)

    @property
    def host(self) -> float:
        """What offloading keeps in host memory, over all ranks."""
        return OFFLOAD_HOST_BYTES * self.model.trained * self.launch.offload

    def _head(self, tokens: int) -> tuple[float, float]:
        """What the head needs while it works, and the gradient that it leaves until the backward pass."""
        model, size, recipe = self.model, self.dtype.itemsize, self.recipe
        if not model.head_rows:
            return 0, 0
        rounded = 0 if size == 4 else size
        buffers = LOGIT_BUFFERS[recipe.distill.divergence] if recipe.task == "distill_logits" else 1
        logits = min(tokens, chunk_tokens(model.head_rows)) * model.head_rows * (4 * buffers + rounded)
        weights = model.head_rows * model.width * model.head_trained
        if self.launch.zero:
            return logits, weights * size
        return logits + rounded * weights, 4 * weights  # with autocast's copy

    def _find_workloads(self, tokens: int) -> list[Workload]:
        if self._packed_corpus:
            return sample_workloads(self.recipe, self._packed_corpus, tokens, self.launch.ranks, self.device.gpu)
        return [Workload.full(tokens, accumulates=tokens * self.launch.ranks < self.recipe.train.batch_tokens)]

    def _layer(self, load: Workload) -> float:
        """What one layer keeps for its backward pass. The footprint has it for a lone document on a CPU."""
        model = self.model
        traced = load.tokens * 2 * (model.query_bytes + model.key_bytes)
        repeated = load.masked if self.device.fast_gqa else load.positions
        keys = repeated * model.query_bytes + (load.positions - repeated) * model.key_bytes
        attention = 2 * (load.positions * model.query_bytes + keys)
        if load.positions != load.tokens:  # the output is copied back into the row
            attention += load.tokens * model.query_bytes
        return load.tokens * model.layer_per_token + attention - traced

    def peak(self, tokens: int, checkpointing: bool) -> float:
        """With micro-batches of up to `tokens`."""
        return max(self._peak(load, checkpointing) for load in self._workloads(tokens))

    @property
    def least(self) -> float:
        """What no micro-batch size can lower."""
        return self._peak(Workload.full(1, accumulates=False), checkpointing=True)

    def _peak(self, load: Workload, checkpointing: bool) -> float:
        """The largest of three moments: in the head, in a layer's backward pass, and at the largest gradient."""
        model, launch, size = self.model, self.launch, self.dtype.itemsize
        head, head_gradient = self._head(load.predicted)
        layer = self._layer(load)
        if checkpointing:
            kept = load.tokens * model.per_token_checkpointed
        else:
            kept = load.tokens * model.per_token + model.depth * (layer - load.tokens * model.layer_per_token)
        kept += model.copies + head_gradient
        layer *= LAYER_GRADIENTS + checkpointing
        if launch.zero:
            partition = 0 if launch.offload else 4 * model.trained / launch.ranks
            bucket = min(launch.bucket, model.trained) * size
            # A tied embedding has two gradients and their sum. With offload, a trace shows 4 more bytes a weight.
            largest = (3 * size + 4 * launch.offload) * model.largest
            return self.resident + max(
                partition * load.accumulates + kept + max(head, layer + bucket), partition + bucket + largest
            )
        gradients, embedding = 4 * model.trained, 4 * model.largest
        if load.accumulates:
            return self.resident + gradients + max(kept + max(head, layer), 2 * embedding)
        return self.resident + max(kept + head, max(kept, gradients) + layer, gradients + embedding)

    def choose(self, capacity: float, longest: int) -> tuple[int, bool]:
        """The fastest micro-batch size and checkpointing that fit, within what the recipe fixes.

        Failing that, the leanest.
        """
        train = self.recipe.train
        if train.micro_batch_tokens == "auto":
            sizes = [max(train.batch_tokens if self.device.gpu else min(train.batch_tokens, CPU_MICRO_BATCH), longest)]
            while sizes[-1] > longest:
                sizes.append(max(sizes[-1] // 2, longest))
        else:
            sizes = [train.micro_batch_tokens]
        modes = (
            [False, self.recipe.trains_student]
            if train.gradient_checkpointing == "auto"
            else [train.gradient_checkpointing]
        )
        options = [(tokens, mode) for mode in modes for tokens in sizes]
        return next(
            (option for option in options if self.peak(max(option[0], longest), option[1]) <= USABLE * capacity),
            options[-1],
        )

    def remedy(self) -> str:
        recipe, ways = self.recipe, []
        if not self.launch.offload and not recipe.model.lora:
            switch = " optim.name=adamw" * (recipe.optim.name != "adamw")
            ways.append(
                "keep the optimizer in host memory: accelerate launch --config_file "
                f"accelerate_configs/zero2_offload.yaml {console.arguments()}{switch}"
            )
        if recipe.model.name and recipe.trains_student and not recipe.model.quantize:
            ways.append(
                "load the frozen weights in 4 bits: model.quantize=4bit"
                if recipe.model.lora
                else "train a LoRA: model.lora.rank=16"
            )
        if recipe.train.gradient_checkpointing is False and recipe.trains_student:
            ways.append("recompute activations: train.gradient_checkpointing=true")
        ways.append("lower data.max_len and train.micro_batch_tokens")
        return "".join(f"\n  - {way}" for way in ways)


def capacity(recipe: Recipe, device: torch.device) -> float:
    if recipe.train.max_memory:
        return recipe.train.max_memory
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return host_memory_share()


def _verdict(estimate: Estimate, peak: float, room: float) -> str:
    return (
        f"training needs about {console.size(peak)} on each device, and {console.size(room)} is free. "
        f"Try one of these:{estimate.remedy()}"
    )


def require_room(recipe: Recipe, config: Any, teacher_width: int, corpus: Corpus, ranks: Ranks) -> None:
    """Refuses a job whose weights alone cannot fit on this rank's device. It settles the recipe's precision."""
    if recipe.train.precision == "auto":
        recipe.set("train.precision", native_precision(ranks.device))
    device = Device.of(ranks.device, recipe.train.precision)
    estimate = Estimate(recipe, config, teacher_width, Launch.of(ranks), device, corpus)
    if estimate.least > (room := capacity(recipe, ranks.device)):
        raise UserError(_verdict(estimate, estimate.peak(corpus.longest, checkpointing=True), room))


def settle(task: Task, ranks: Ranks) -> None:
    """Settles the micro-batch size and gradient checkpointing, and refuses a job whose weights alone cannot fit."""
    recipe, train, longest = task.recipe, task.recipe.train, task.corpus.longest
    # On mixed cards, all ranks plan for the smallest and the oldest, so that they choose alike.
    room = min(ranks.gather(capacity(recipe, ranks.device)))
    device = min(ranks.gather(Device.of(ranks.device, train.precision)), key=lambda device: device.fast_gqa)
    if train.max_memory and ranks.device.type == "cuda":
        total = torch.cuda.mem_get_info(ranks.device)[1]
        torch.cuda.set_per_process_memory_fraction(min(room / total, 1.0), ranks.device)
    estimate = Estimate(recipe, task.config, task.teacher_width, Launch.of(ranks), device, task.corpus)
    tokens, checkpointing = estimate.choose(room, longest)
    peak = estimate.peak(max(tokens, longest), checkpointing)
    if estimate.least > room:
        raise UserError(_verdict(estimate, peak, room))
    if peak > room:
        console.warn(_verdict(estimate, peak, room))
    train.micro_batch_tokens, train.gradient_checkpointing = tokens, checkpointing
