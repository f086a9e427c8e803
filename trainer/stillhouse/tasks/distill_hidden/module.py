"""The module that `distill_hidden` trains, and its loss."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.corpus.batching import group_by_length
from stillhouse.corpus.examples import Example, in_one_row
from stillhouse.models.tower import layer_states
from stillhouse.tasks.base import Output
from stillhouse.tasks.distill_hidden.adapter import Adapter
from stillhouse.tasks.distill_hidden.agreement import Targets
from stillhouse.tasks.distill_hidden.recipe import AdapterOptions

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The error of a target whose norm is over this many median norms is scaled down in proportion to that norm,
# so that attention sinks do not dominate the loss.
LARGE_NORM = 2


class EncoderLoss(nn.Module):
    def __init__(
        self, adapter: Adapter, student: PreTrainedModel, trained: bool, settings: AdapterOptions, targets: Targets
    ) -> None:
        super().__init__()
        self.adapter, self.settings, self.targets = adapter, settings, targets
        # A frozen student is kept in a list, so that it is not registered as a submodule.
        # Otherwise DeepSpeed would recast it, DDP would copy it, and train() would turn its dropout on.
        self.student: PreTrainedModel | None = student if trained else None
        self._frozen = [] if trained else [student]

    @property
    def tower(self) -> PreTrainedModel:
        return self.student or self._frozen[0]

    def drop_student(self) -> None:
        """Releases a frozen student. Call it when the examples carry precomputed features."""
        self._frozen.clear()

    @contextmanager
    def visiting(self, device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
        """Puts the module on the device for a while, with a trained student's weights rounded to `dtype`."""
        weights = list(self.student.parameters()) if self.student else []
        exact = [weight.data for weight in weights]
        for weight in weights:
            weight.data = weight.data.to(dtype or weight.dtype)
        self.to(device)
        try:
            yield
        finally:
            for weight, data in zip(weights, exact, strict=True):
                weight.data = data
            self.cpu()

    def features(self, examples: list[Example]) -> Tensor:
        """The student's layers at every token, in one row: [N, F]."""
        device = self.adapter.up.weight.device
        if not (self.student or self._frozen):
            return in_one_row((example.features for example in examples), device)
        if self._frozen and self.tower.device != device:  # it is not a submodule, so nothing else moves it
            self.tower.to(device)
        lengths = [len(example.ids) for example in examples]
        states: dict[int, Tensor] = {}
        for group in group_by_length(lengths, sum(lengths)):
            ids = [examples[i].ids for i in group]
            masked = [examples[i].masked for i in group]
            group_states = layer_states(self.tower, ids, masked, self.adapter.shape.layers, device)
            states.update(zip(group, group_states, strict=True))
        return torch.cat([states[i] for i in range(len(examples))])

    def forward(self, examples: list[Example], grad_scale: float = 1.0) -> Output:
        lengths = [len(example.ids) for example in examples]
        predicted = self.adapter(self.features(examples), lengths)
        y = in_one_row((example.y for example in examples), predicted.device).float()

        excess = (y.norm(dim=1) / (LARGE_NORM * self.targets.median_norm)).clamp(min=1)
        squared = ((predicted - y) / excess[:, None]).square().sum(1) / self.targets.variance
        cosine_distance = 1 - F.cosine_similarity(predicted, y)
        losses = self.settings.mse_weight * squared + self.settings.cosine_weight * cosine_distance
        metrics = losses.detach()[:, None]
        if not torch.is_grad_enabled():
            metrics = torch.cat([metrics, self.targets.compare(predicted, y, lengths)], 1)
        return Output(losses.sum(), metrics, lengths)
