"""How a teacher's weights and its batches share the device's memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch

from stillhouse import console
from stillhouse.engine.host_memory import reusing_blocks
from stillhouse.engine.process import USABLE, free_memory
from stillhouse.models.frozen import Parts, bytes_of, largest
from stillhouse.models.streaming import Stream

if TYPE_CHECKING:
    from transformers import PreTrainedModel

WEIGHTS_SHARE = 0.7  # of free memory: a teacher that takes more is streamed
# A streamed teacher's weights are read again for each batch, so its batches are large.
RESIDENT_BATCH_TOKENS, STREAMED_BATCH_TOKENS = 2048, 16384
BATCH_MARGIN = 1.2  # a planned batch fits so many times over, since other programs may take more of the card later
CPU_ACTIVATION_FACTOR = 2  # the host's allocator leaves gaps that can be as large as the activations


def batch_tokens(written: int | None, is_streamed: bool) -> int:
    """`written` is `teacher.batch_tokens`."""
    return written or (STREAMED_BATCH_TOKENS if is_streamed else RESIDENT_BATCH_TOKENS)


def most_weights(free: float, limit: int | None) -> float:
    """`limit` is `teacher.max_memory`."""
    return WEIGHTS_SHARE * free if limit is None else limit


def say_streamed(weights: float, most: float) -> None:
    console.say(
        f"The teacher is streamed from its files: it has {console.size(weights)} of weights, "
        f"and the device may hold {console.size(most)} (teacher.max_memory)"
    )


class Room:
    """Decides which weights stay on the device: all if they fit, and otherwise those that the work leaves room for."""

    def __init__(
        self, model: PreTrainedModel, parts: Parts, stream: Stream, device: torch.device, limit: int | None
    ) -> None:
        self._model, self._parts, self.stream = model, parts, stream
        self._is_cpu = device.type == "cpu"
        self._free = free_memory(device)
        self._most_weights = most_weights(self._free, limit)
        weights = bytes_of(model, parts.used)
        self.is_streamed = weights > self._most_weights
        if self.is_streamed:
            say_streamed(weights, self._most_weights)
        stream.keep(0 if self.is_streamed else math.inf)

    def needed_for(self, activations: int, embedded: int) -> int:
        """A batch's bytes, with the part that is passing through. It has `embedded` values after the embedding."""
        activations *= CPU_ACTIVATION_FACTOR if self._is_cpu else 1
        in_a_layer = largest(self._model, self._parts.layers) + activations
        in_the_embedding = largest(self._model, self._parts.embeddings) + embedded * torch.float32.itemsize
        return max(in_a_layer, in_the_embedding)

    def holds(self, size: float) -> bool:
        return size <= USABLE * self._free

    def leave(self, size: float) -> None:
        """A streamed teacher keeps on the device what weights fit beside so many bytes, and never more than before."""
        if self.is_streamed:
            self._most_weights = min(self._most_weights, USABLE * self._free - size)
            self.stream.keep(self._most_weights)

    def leave_for_answering(self) -> None:
        """For the keys and values, and for the part that is passing through."""
        self.leave((USABLE - WEIGHTS_SHARE) * self._free + largest(self._model, self._parts.used))

    @property
    def can_leave_more(self) -> bool:
        return self.is_streamed and self._most_weights > 0

    @contextmanager
    def holding_head(self, beside: int) -> Iterator[None]:
        self.leave(bytes_of(self._model, self._parts.head) + beside)
        with self.stream.holding(self._parts.head):
            yield

    def reusing_memory(self) -> AbstractContextManager[None]:
        """A GPU's allocator always does. On a CPU, the large batches would lose a quarter of their speed without."""
        return reusing_blocks() if self.is_streamed and self._is_cpu else nullcontext()
