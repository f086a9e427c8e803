"""The module that `distill_hidden` trains, and its loss."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.corpus.examples import Example
from stillhouse.models.kernels import compiling
from stillhouse.models.kernels.collated import select
from stillhouse.models.kernels.packing import first_positions
from stillhouse.models.modeling_stillhouse import Adapter, Bridge, Outputs, side_by_side
from stillhouse.tasks.base import Output
from stillhouse.tasks.distill_hidden.agreement import Spread, TargetStatistics
from stillhouse.tasks.distill_hidden.batch import Collator, EncoderBatch
from stillhouse.tasks.distill_hidden.downstream.model import DownstreamModel, divergences, judge
from stillhouse.tasks.distill_hidden.recipe import AdapterOptions

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The error of a target whose norm is over this many median norms is scaled down in proportion to that norm,
# so that attention sinks do not dominate the loss.
LARGE_NORM = 2


class Prediction(NamedTuple):
    """With the batch's padding."""

    counts: list[int]  # how many targets each text has
    y: Tensor | None  # [M, D], at the positions that have a target
    pooled: Tensor | None  # [B, P]

    def by_example(self) -> list[dict[str, Tensor]]:
        found: list[dict[str, Tensor]] = [{} for _ in self.counts]
        if self.y is not None:
            found = [{"y": y} for y in self.y[: sum(self.counts)].split(self.counts)]
        if self.pooled is not None:
            found = [own | {"pooled": x} for own, x in zip(found, self.pooled, strict=False)]
        return found


class Phase(NamedTuple):
    """A step that also trains through the downstream model."""

    downstream: DownstreamModel
    weight: float
    step: int


class EncoderLoss(nn.Module):
    phase: Phase | None = None
    judge: DownstreamModel | None = None  # while it is set, the metrics are its verdict

    def __init__(
        self,
        adapters: dict[str, Adapter],
        student: PreTrainedModel,
        trained: bool,
        settings: AdapterOptions,
        outputs: Outputs,
        targets: TargetStatistics,
        bridge: Bridge | None,
    ) -> None:
        super().__init__()
        self.adapter, self.pooler = adapters.get("adapter"), adapters.get("pooler")
        self.settings, self.outputs, self.targets = settings, outputs, targets
        self.collate = Collator(outputs, settings.reads_context, bridge)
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

    def on_its_device(self, examples: list[Example]) -> EncoderBatch:
        """Their batch without padding, for all but the steps and the validation."""
        device = next(self.parameters()).device
        return self.collate(examples).to(device)

    def features(self, batch: EncoderBatch) -> Tensor:
        """The student's layers at the batch's rows: [N, F]."""
        if batch.features is not None:
            return batch.features
        if self._frozen and self.tower.device != batch.weights.device:  # it is no submodule, so nothing else moves it
            self.tower.to(batch.weights.device)
        states = [
            side_by_side(self.tower, self.settings.layers, **call)[0].flatten(0, 1) for call in batch.student_calls
        ]
        return select(torch.cat(states) if len(states) > 1 else states[0], batch.student_rows)

    def predict(self, batch: EncoderBatch) -> Prediction:
        features = self.features(batch)
        y = select(self.adapter(features, batch.rows), batch.scored) if self.adapter else None
        pooled = self.pooler(select(features, batch.last), batch.pooled_rows) if self.pooler else None
        return Prediction(batch.positions.counts, y, pooled)

    def forward(self, batch: EncoderBatch, grad_scale: float = 1.0) -> Output:
        prediction = self.predict(batch)
        if self.judge:
            return self._judged(self.judge, batch, prediction)
        output = self._against_the_targets(batch, prediction)
        if not (self.phase and self.training):
            return output
        downstream, weight, step = self.phase
        losses = divergences(downstream, batch.examples, prediction.by_example(), step, grad_scale)
        losses = weight * losses * batch.positions.text_weights.to(losses.device)
        firsts = first_positions(output.counts).to(losses.device)
        return Output(
            output.loss + losses.sum(), output.metrics.index_add(0, firsts, losses.detach()[:, None]), output.counts
        )

    def _judged(self, downstream: DownstreamModel, batch: EncoderBatch, prediction: Prediction) -> Output:
        """One row for each example, as `verdict.summarise` takes them."""
        groups = self.targets.groups
        means = {"y": groups.get("all", self.targets.rest).mean, "pooled": groups.get("pooled", self.targets.rest).mean}
        ours = prediction.by_example()
        baseline = [{name: means[name].expand_as(x) for name, x in own.items()} for own in ours]
        metrics = torch.cat([judge(downstream, batch.examples, states) for states in (ours, baseline)], 1)
        weights = batch.positions.text_weights.to(metrics.device)[:, None]
        return Output(metrics.new_zeros(()), torch.cat([weights, weights * metrics], 1), [1] * len(ours))

    def _against_the_targets(self, batch: EncoderBatch, prediction: Prediction) -> Output:
        tokens = None if prediction.y is None else self._of_tokens(prediction.y, batch)
        if prediction.pooled is None:
            assert tokens
            return tokens
        pooled = self._of_pooled(prediction.pooled, batch)
        if not tokens:
            return pooled
        # Each text's pooled row follows its tokens' rows.
        by_text = zip(tokens.metrics[: sum(tokens.counts)].split(tokens.counts), pooled.metrics.split(1), strict=False)
        metrics = torch.cat([rows for pair in by_text for rows in pair])
        return Output(tokens.loss + pooled.loss, metrics, [count + 1 for count in tokens.counts])

    def _of_tokens(self, predicted: Tensor, batch: EncoderBatch) -> Output:
        assert batch.y is not None
        y, counts = batch.y.float(), batch.positions.counts
        losses = self._losses(predicted, y, self.targets.rest, batch.weights)
        metrics = losses.detach()[:, None]
        if not torch.is_grad_enabled():
            real = slice(sum(counts))
            compared = self.targets.compare(predicted[real], y[real], batch.positions)
            metrics = torch.cat([metrics[real], compared * batch.weights[real, None]], 1)
        return Output(losses.sum(), metrics, counts)

    def _of_pooled(self, predicted: Tensor, batch: EncoderBatch) -> Output:
        """A text's pooled output weighs as much as all of its tokens."""
        assert batch.pooled is not None
        assert batch.text_weights is not None
        y = batch.pooled.float()
        losses = self._losses(predicted, y, self.targets.groups["pooled"], batch.text_weights)
        metrics = losses.detach()[:, None]
        if not torch.is_grad_enabled():
            metrics = torch.cat([metrics, self.targets.compare_pooled(predicted, y)], 1)
        return Output(losses.sum(), metrics, [1] * len(batch.examples))

    def _losses(self, predicted: Tensor, y: Tensor, spread: Spread, weights: Tensor) -> Tensor:
        squared, cosine_distance = _distances(predicted, y, LARGE_NORM * spread.median_norm)
        losses = self.settings.mse_weight * (squared / spread.variance) + self.settings.cosine_weight * cosine_distance
        return losses * weights


@compiling.when_asked
def _distances(predicted: Tensor, y: Tensor, large_norm: float) -> tuple[Tensor, Tensor]:
    excess = (y.norm(dim=1) / large_norm).clamp(min=1)
    return ((predicted - y) / excess[:, None]).square().sum(1), 1 - F.cosine_similarity(predicted, y)
