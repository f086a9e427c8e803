"""How much memory training takes, and the settings that make it fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stillhouse import console
from stillhouse.engine import launch_config
from stillhouse.engine.launch_config import Launch
from stillhouse.engine.precision import DTYPES
from stillhouse.engine.ranks import Ranks, host_memory_share
from stillhouse.errors import Failure, UserError
from stillhouse.models import footprint
from stillhouse.models.adapter import Adapter, AdapterShape
from stillhouse.models.head import chunk_tokens
from stillhouse.recipe import Recipe
from stillhouse.tasks.base import Task

USABLE = 0.9  # of the device's memory; the allocator loses the rest to fragments
CPU_MICRO_BATCH = 2048  # a larger one is no faster on a CPU
OPTIMIZER_BYTES = {"adamw": 8.0, "adamw_8bit": 2.1, "muon": 6.0}
OFFLOAD_HOST_BYTES = 20
LAYER_GRADIENTS = 0.4  # what a layer's backward pass adds to its activations
LOGIT_BUFFERS = {"forward_kl": 5, "reverse_kl": 6, "jsd": 9}


class Estimate:
    """Bytes of tensors on one rank's device."""

    def __init__(self, recipe: Recipe, config: Any, teacher_width: int, launch: Launch) -> None:
        self.recipe, self.launch, self.teacher_width = recipe, launch, teacher_width
        self.dtype = DTYPES[recipe.train.precision]
        causal = recipe.task != "distill_hidden"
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
            return frozen + model.trained * (size + (0 if launch.offload else 12 / launch.ranks))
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

    def peak(self, tokens: int, checkpointing: bool) -> float:
        """The largest of three moments: in the head, in a layer's backward pass, and at the embedding's gradient."""
        model, launch, size = self.model, self.launch, self.dtype.itemsize
        head, head_gradient = self._head(tokens)
        kept = (
            tokens * (model.per_token_checkpointed if checkpointing else model.per_token) + model.copies + head_gradient
        )
        layer = tokens * model.layer_per_token * (LAYER_GRADIENTS + checkpointing)
        if launch.zero:
            partition = 0 if launch.offload else 4 * model.trained / launch.ranks
            bucket = min(launch_config.BUCKET, model.trained) * size
            # A tied embedding has two gradients and their sum. With offload, a trace shows 4 more bytes a weight.
            largest = (3 * size + 4 * launch.offload) * model.largest
            return self.resident + partition + bucket + max(kept + max(head, layer), largest, partition)
        gradients, embedding = 4 * model.trained, 4 * model.largest
        if tokens * launch.ranks < self.recipe.train.batch_tokens:  # earlier micro-batches have left their gradients
            return self.resident + gradients + max(kept + max(head, layer), 2 * embedding)
        return self.resident + max(kept + head, max(kept, gradients) + layer, gradients + embedding)

    def choose(self, capacity: float, longest: int, cpu: bool) -> tuple[int, bool]:
        """The fastest micro-batch size and checkpointing that fit, within what the recipe fixes.

        Failing that, the leanest.
        """
        train = self.recipe.train
        if train.micro_batch_tokens == "auto":
            sizes = [max(min(train.batch_tokens, CPU_MICRO_BATCH) if cpu else train.batch_tokens, longest)]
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


def settle(task: Task, ranks: Ranks) -> None:
    """Settles the micro-batch size and gradient checkpointing, and refuses a job whose weights alone cannot fit."""
    recipe, train, longest = task.recipe, task.recipe.train, task.corpus.longest
    room = min(ranks.gather(capacity(recipe, ranks.device)))
    if train.max_memory and ranks.device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(
            min(room / torch.cuda.mem_get_info(ranks.device)[1], 1.0), ranks.device
        )
    estimate = Estimate(recipe, task.config, task.teacher_width, Launch.of(ranks))
    tokens, checkpointing = estimate.choose(room, longest, ranks.device.type == "cpu")
    peak = estimate.peak(max(tokens, longest), checkpointing)
    verdict = (
        f"training needs about {console.size(peak)} on each device, and {console.size(room)} is free. "
        f"Try one of these:{estimate.remedy()}"
    )
    if estimate.peak(1, True) > room:
        raise UserError(verdict)
    if peak > room:
        console.warn(verdict)
    train.micro_batch_tokens, train.gradient_checkpointing = tokens, checkpointing


@contextmanager
def advice(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        ways = [f"lower train.micro_batch_tokens (now {recipe.train.micro_batch_tokens})"]
        if recipe.trains_student and recipe.train.gradient_checkpointing is not True:
            ways.append("set train.gradient_checkpointing=true")
        if recipe.optim.name == "adamw" and not recipe.model.lora and not launch_config.offloads_optimizer():
            ways.append("launch with accelerate_configs/zero2_offload.yaml")
        raise Failure(
            f"out of memory; {', or '.join(ways)}. The run resumes after such a change, "
            "and `stillhouse plan RECIPE` shows what fits"
        ) from None
