"""The module that `distill_hidden` trains, and its loss."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.corpus.batching import group_by_length
from stillhouse.corpus.examples import Example, in_one_row
from stillhouse.models.kernels.packing import first_positions
from stillhouse.models.modeling_stillhouse import Adapter, Bridge, Reading, Rows, student_features
from stillhouse.models.tower import packed_states
from stillhouse.tasks.base import Output
from stillhouse.tasks.distill_hidden.agreement import Spread, Targets
from stillhouse.tasks.distill_hidden.downstream.model import Consumer, divergences, judge
from stillhouse.tasks.distill_hidden.positions import Layout
from stillhouse.tasks.distill_hidden.recipe import AdapterOptions

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The error of a target whose norm is over this many median norms is scaled down in proportion to that norm,
# so that attention sinks do not dominate the loss.
LARGE_NORM = 2


class Prediction(NamedTuple):
    layout: Layout
    y: Tensor | None  # [M, D], at the positions that have a target
    pooled: Tensor | None  # [B, P]

    def by_example(self) -> list[dict[str, Tensor]]:
        found: list[dict[str, Tensor]] = [{} for _ in self.layout.counts]
        if self.y is not None:
            found = [{"y": y} for y in self.y.split(self.layout.counts)]
        if self.pooled is not None:
            found = [own | {"pooled": x} for own, x in zip(found, self.pooled, strict=True)]
        return found


class Phase(NamedTuple):
    """A step that also trains through the consumer."""

    consumer: Consumer
    weight: float
    step: int


class EncoderLoss(nn.Module):
    packed = False  # whether the student reads a batch as one row, without padding
    phase: Phase | None = None
    judge: Consumer | None = None  # while it is set, the metrics are its verdict

    def __init__(
        self,
        adapters: dict[str, Adapter],
        student: PreTrainedModel,
        trained: bool,
        settings: AdapterOptions,
        reading: Reading,
        targets: Targets,
        bridge: Bridge | None,
    ) -> None:
        super().__init__()
        self.adapter, self.pooler = adapters.get("adapter"), adapters.get("pooler")
        self.settings, self.reading, self.targets, self.bridge = settings, reading, targets, bridge
        # A frozen student is kept in a list, so that it is not registered as a submodule.
        # Otherwise DeepSpeed would recast it, DDP would copy it, and train() would turn its dropout on.
        self.student: PreTrainedModel | None = student if trained else None
        self._frozen = [] if trained else [student]

    @property
    def adapters(self) -> dict[str, Adapter]:
        return {name: module for name, module in self.named_children() if isinstance(module, Adapter)}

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

    def lay_out(self, examples: list[Example]) -> Layout:
        return Layout.of(examples, self.reading, bool(self.settings.attention_blocks))

    def features(self, examples: list[Example], layout: Layout) -> Tensor:
        """The student's layers at the layout's rows: [N, F]."""
        device = next(self.parameters()).device
        if not (self.student or self._frozen):
            return in_one_row((example.features for example in examples), device)
        if self._frozen and self.tower.device != device:  # it is not a submodule, so nothing else moves it
            self.tower.to(device)
        features, rows = self._student_states(examples, device), layout.rows
        if len(features) == len(rows.positions):
            return features
        firsts = first_positions([len(example.ids) for example in examples])
        index = rows.positions + firsts.repeat_interleave(torch.tensor(rows.counts))
        return features.index_select(0, index.to(device, non_blocking=True))

    def _student_states(self, examples: list[Example], device: torch.device) -> Tensor:
        """The student's layers at every token of the examples, in one row."""
        if self.packed:
            return packed_states(self.tower, [example.ids for example in examples], self.settings.layers, device)
        lengths = [len(example.ids) for example in examples]
        states: dict[int, Tensor] = {}
        for group in group_by_length(lengths, sum(lengths)):
            ids = [examples[i].ids for i in group]
            masked = [examples[i].masked for i in group]
            group_states = student_features(
                self.tower, self.settings.layers, ids, masked, self.bridge, self.reading, device
            )
            states.update(zip(group, group_states, strict=True))
        return torch.cat([states[i] for i in range(len(examples))])

    def predict(self, examples: list[Example]) -> Prediction:
        layout = self.lay_out(examples)
        features = self.features(examples, layout)
        y = layout.of_targets(self.adapter(features, layout.rows)) if self.adapter else None
        pooled = self.pooler(layout.of_last_tokens(features), Rows.one_each(len(examples))) if self.pooler else None
        return Prediction(layout, y, pooled)

    def forward(self, examples: list[Example], grad_scale: float = 1.0) -> Output:
        prediction = self.predict(examples)
        if self.judge:
            return self._judged(self.judge, examples, prediction)
        output = self._against_the_targets(examples, prediction)
        if not (self.phase and self.training):
            return output
        consumer, weight, step = self.phase
        losses = divergences(consumer, examples, prediction.by_example(), step, grad_scale)
        losses = weight * losses * prediction.layout.text_weights.to(losses.device)
        firsts = first_positions(output.counts).to(losses.device)
        return Output(
            output.loss + losses.sum(), output.metrics.index_add(0, firsts, losses.detach()[:, None]), output.counts
        )

    def _judged(self, consumer: Consumer, examples: list[Example], prediction: Prediction) -> Output:
        """One row for each example, as `verdict.summarise` takes them."""
        groups = self.targets.groups
        means = {"y": groups.get("all", self.targets.rest).mean, "pooled": groups.get("pooled", self.targets.rest).mean}
        ours = prediction.by_example()
        baseline = [{name: means[name].expand_as(x) for name, x in own.items()} for own in ours]
        metrics = torch.cat([judge(consumer, examples, states) for states in (ours, baseline)], 1)
        weights = prediction.layout.text_weights.to(metrics.device)[:, None]
        return Output(metrics.new_zeros(()), torch.cat([weights, weights * metrics], 1), [1] * len(examples))

    def _against_the_targets(self, examples: list[Example], prediction: Prediction) -> Output:
        layout = prediction.layout
        tokens = None if prediction.y is None else self._of_tokens(prediction.y, examples, layout)
        if prediction.pooled is None:
            assert tokens
            return tokens
        pooled = self._of_pooled(prediction.pooled, examples, layout)
        if not tokens:
            return pooled
        # Each text's pooled row follows its tokens' rows.
        owners = torch.arange(len(examples))
        order = torch.cat([owners.repeat_interleave(torch.tensor(tokens.counts)), owners]).argsort(stable=True)
        metrics = torch.cat([tokens.metrics, pooled.metrics])
        metrics = metrics.index_select(0, order.to(metrics.device, non_blocking=True))
        return Output(tokens.loss + pooled.loss, metrics, [count + 1 for count in tokens.counts])

    def _of_tokens(self, predicted: Tensor, examples: list[Example], layout: Layout) -> Output:
        y = in_one_row((example.y for example in examples), predicted.device).float()
        losses = self._losses(predicted, y, self.targets.rest, layout.weights)
        metrics = losses.detach()[:, None]
        if not torch.is_grad_enabled():
            metrics = torch.cat([metrics, self.targets.compare(predicted, y, layout)], 1)
        return Output(losses.sum(), metrics, layout.counts)

    def _of_pooled(self, predicted: Tensor, examples: list[Example], layout: Layout) -> Output:
        """A text's pooled output weighs as much as all of its tokens."""
        y = in_one_row((example.pooled for example in examples), predicted.device).float().view_as(predicted)
        losses = self._losses(predicted, y, self.targets.groups["pooled"], layout.text_weights)
        metrics = losses.detach()[:, None]
        if not torch.is_grad_enabled():
            metrics = torch.cat([metrics, self.targets.compare_pooled(predicted, y)], 1)
        return Output(losses.sum(), metrics, [1] * len(examples))

    def _losses(self, predicted: Tensor, y: Tensor, spread: Spread, weights: Tensor) -> Tensor:
        excess = (y.norm(dim=1) / (LARGE_NORM * spread.median_norm)).clamp(min=1)
        squared = ((predicted - y) / excess[:, None]).square().sum(1) / spread.variance
        cosine_distance = 1 - F.cosine_similarity(predicted, y)
        losses = self.settings.mse_weight * squared + self.settings.cosine_weight * cosine_distance
        return losses * weights.to(losses.device, non_blocking=True)
