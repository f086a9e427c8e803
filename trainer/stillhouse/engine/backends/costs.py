"""What each back end adds to a module's memory."""

from dataclasses import dataclass

import torch

from stillhouse.engine.launch_config import Launch
from stillhouse.models.footprint import Footprint

OPTIMIZER_BYTES = {"adamw": 8.0, "adamw_8bit": 2.1, "muon": 6.0}  # per trained parameter
OFFLOAD_HOST_BYTES = 20


@dataclass(frozen=True)
class Activations:
    """Bytes, for one micro-batch."""

    kept: float  # from the forward pass until the backward pass
    logits: float  # while the head works
    layer: float  # during one layer's backward pass
    accumulates: bool  # whether an earlier micro-batch of the step has left its gradients


class PlainCosts:
    """One process or DDP: fp32 weights under autocast."""

    def __init__(self, model: Footprint, launch: Launch, dtype: torch.dtype, optimizer: str) -> None:
        self.model, self.launch, self.size, self.optimizer = model, launch, dtype.itemsize, optimizer
        self.head_weights = model.head_rows * model.width if model.head_trained else 0

    @property
    def resident(self) -> float:
        """Weights and optimizer state on each device."""
        ddp_buckets = 4 if self.launch.ranks > 1 else 0
        return self.model.frozen_bytes + self.model.trained * (4 + OPTIMIZER_BYTES[self.optimizer] + ddp_buckets)

    @property
    def host(self) -> float:
        """What it keeps in host memory, over all ranks."""
        return 0

    def peak(self, batch: Activations) -> float:
        """The largest of three moments: in the head, in a layer's backward pass, and at the embedding's gradient."""
        gradients, embedding = 4 * self.model.trained, 4 * self.model.largest
        kept = batch.kept + 4 * self.head_weights  # the head's gradient is made in the forward pass
        head = batch.logits + (self.size * self.head_weights if self.size < 4 else 0)  # with autocast's copy
        if batch.accumulates:
            return self.resident + gradients + max(kept + max(head, batch.layer), 2 * embedding)
        return self.resident + max(kept + head, max(kept, gradients) + batch.layer, gradients + embedding)


class ZeroCosts(PlainCosts):
    """ZeRO-2: weights in the training precision, and the rest split between the ranks or in host memory."""

    @property
    def resident(self) -> float:
        model, launch = self.model, self.launch
        # With offload, a buffer for adding up the largest gradient. Without, this rank's masters and AdamW state.
        optimizer = model.largest * self.size if launch.offload else 12 * model.trained / launch.ranks
        return model.frozen_bytes + model.trained * self.size + optimizer

    @property
    def host(self) -> float:
        return OFFLOAD_HOST_BYTES * self.model.trained if self.launch.offload else 0

    def peak(self, batch: Activations) -> float:
        model, launch = self.model, self.launch
        partition = 0 if launch.offload else 4 * model.trained / launch.ranks  # of the gradients
        bucket = min(launch.bucket, model.trained) * self.size
        kept = batch.kept + self.size * self.head_weights + (partition if batch.accumulates else 0)
        # A tied embedding has two gradients and their sum. Offloading makes an fp32 copy as well.
        largest = (3 * self.size + (4 if launch.offload else 0)) * model.largest
        return self.resident + max(kept + max(batch.logits, batch.layer + bucket), partition + bucket + largest)


def costs_of(model: Footprint, launch: Launch, dtype: torch.dtype, optimizer: str) -> PlainCosts:
    return (ZeroCosts if launch.zero else PlainCosts)(model, launch, dtype, optimizer)
