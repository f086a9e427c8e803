"""How much memory training takes, and the settings that make it fit."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from stillhouse import console
from stillhouse.corpus.examples import Corpus
from stillhouse.engine.backends.costs import Activations, costs_of
from stillhouse.engine.launch_config import Launch
from stillhouse.engine.launching import has_deepspeed
from stillhouse.engine.precision import DTYPES
from stillhouse.engine.process import USABLE, free_memory
from stillhouse.errors import UserError
from stillhouse.health.gradients import CPU_CHUNK, GPU_CHUNK
from stillhouse.models.kernels.attention import has_fast_gqa
from stillhouse.models.kernels.collated import Sizes
from stillhouse.models.kernels.head import chunk_tokens
from stillhouse.recipe.roles import PROMPTS
from stillhouse.recipe.schema import Recipe
from stillhouse.tasks.base import Task
from stillhouse.training.workload import Workload, sample_workloads

CPU_MICRO_BATCH = 2048  # a larger one is no faster on a CPU
LAYER_GRADIENTS = 0.25  # what a layer's backward pass adds to its activations


@dataclass(frozen=True)
class Device:
    """What the estimate needs to know of the device, which may be a card that is not there."""

    gpu: bool
    fast_gqa: bool  # without it, keys and values are repeated for each query head

    @classmethod
    def of(cls, device: torch.device, precision: str) -> "Device":
        return cls(device.type == "cuda", has_fast_gqa(device, DTYPES[precision]))


RTX_2060 = Device(gpu=True, fast_gqa=False)


class MicroBatch(NamedTuple):
    """Neither setting affects a step's examples."""

    tokens: int
    checkpointing: bool

    def as_keys(self) -> dict[str, object]:
        return {"train.micro_batch_tokens": self.tokens, "train.gradient_checkpointing": self.checkpointing}

    def __str__(self) -> str:
        return f"micro-batches of {self.tokens:,}{' with gradient checkpointing' if self.checkpointing else ''}"


class Estimate:
    """Bytes of tensors on one rank's device. Without a corpus, it takes every micro-batch to be full."""

    def __init__(self, task: Task, recipe: Recipe, launch: Launch, device: Device, corpus: Corpus | None) -> None:
        self.recipe, self.launch, self.device = recipe, launch, device
        self.dtype = DTYPES[recipe.train.precision]
        self.model = task.footprint(self.dtype, launch.autocasts)
        self.costs = costs_of(self.model, launch, self.dtype, recipe.optim.name)
        # Otherwise a micro-batch is as large as its budget, with any padding.
        is_uneven = recipe.trains_student if recipe.data_kind == PROMPTS else recipe.train.packing
        self._sampled_corpus = corpus if is_uneven else None
        self._workloads = cache(self._find_workloads)

    def _find_workloads(self, tokens: int) -> list[Workload]:
        if self._sampled_corpus:
            sizes, ranks = Sizes(self.device.gpu), self.launch.ranks
            return sample_workloads(self.recipe, self._sampled_corpus, tokens, ranks, sizes, self.model)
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
        model, layer = self.model, self._layer(load)
        if checkpointing:
            kept = load.tokens * model.per_token_checkpointed
            backward = (1 + LAYER_GRADIENTS) * layer  # it is run again first
        else:
            outside_layers = load.tokens * (model.per_token - model.depth * model.layer_per_token)
            kept = outside_layers + model.depth * layer
            backward = LAYER_GRADIENTS * layer
        kept += load.predicted * model.per_prediction
        if not self.launch.autocasts:  # the statistics of a 16-bit gradient take two fp32 copies of a chunk
            backward += 8 * min(model.largest, GPU_CHUNK if self.device.gpu else CPU_CHUNK)
        return self.costs.peak(Activations(kept + model.copies, self._logits(load), backward, load.accumulates))

    def _logits(self, load: Workload) -> float:
        """One chunk of them: the loss's fp32 buffers, and the 16-bit product."""
        rows = self.model.head_rows
        if not rows:
            return 0
        rounded = 0 if self.dtype == torch.float32 else self.dtype.itemsize
        return min(load.predicted, chunk_tokens(rows)) * rows * (4 * self.model.logit_buffers + rounded)

    def choose(self, capacity: float, longest: int) -> MicroBatch:
        """The fastest micro-batch size and checkpointing that fit, within what the recipe fixes; or the leanest."""
        checkpointing = self.recipe.train.gradient_checkpointing
        modes = [False, self.recipe.trains_student] if checkpointing == "auto" else [checkpointing]
        options = [MicroBatch(tokens, mode) for mode in modes for tokens in self._sizes(longest)]
        fitting = (
            one for one in options if self.peak(max(one.tokens, longest), one.checkpointing) <= USABLE * capacity
        )
        return next(fitting, options[-1])

    def _sizes(self, longest: int) -> list[int]:
        """The micro-batch sizes to consider, the largest first."""
        train = self.recipe.train
        if train.micro_batch_tokens != "auto":
            return [train.micro_batch_tokens]
        largest = train.batch_tokens if self.device.gpu else min(train.batch_tokens, CPU_MICRO_BATCH)
        sizes = [max(largest, longest)]
        while sizes[-1] > longest:
            sizes.append(max(sizes[-1] // 2, longest))
        return sizes

    def verdict(self, peak: float, capacity: float) -> str:
        return (
            f"training needs about {console.size(peak)} on each device, and {console.size(capacity)} is free. "
            f"Try one of these:{self.remedy()}"
        )

    def require_room(self, capacity: float, longest: int) -> None:
        """Refuses a job whose weights alone cannot fit."""
        if self.least > capacity:
            raise UserError(self.verdict(self.peak(longest, checkpointing=True), capacity))

    def remedy(self) -> str:
        recipe, ways = self.recipe, list(self.model.remedies)
        if has_deepspeed() and not self.launch.offload and not recipe.model.lora:
            switch = "" if recipe.optim.name == "adamw" else " optim.name=adamw"
            ways.append(
                "keep the optimizer in host memory: accelerate launch --config_file "
                f"accelerate_configs/zero2_offload.yaml {console.arguments()}{switch}"
            )
        if recipe.model.name and recipe.trains_student and not recipe.model.lora:
            ways.append("train a LoRA: model.lora.rank=16")
        elif recipe.model.lora and recipe.data_kind == PROMPTS:  # an encoder cannot be quantized
            ways.append("freeze the student, so that it need not stay on the device: model.lora=null")
        elif recipe.model.name and recipe.model.lora and not recipe.model.quantize:
            ways.append("load the frozen weights in 4 bits: model.quantize=4bit")
        if recipe.train.gradient_checkpointing is False and recipe.trains_student:
            ways.append("recompute activations: train.gradient_checkpointing=true")
        ways.append("lower data.max_len and train.micro_batch_tokens")
        return "".join(f"\n  - {way}" for way in ways)


def capacity(recipe: Recipe, device: torch.device) -> float:
    return recipe.train.max_memory or free_memory(device)
