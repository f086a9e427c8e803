"""What the ranks tell each other in a step. It takes one collective."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.engine.ranks import Ranks
from stillhouse.engine.verdict import Verdict
from stillhouse.health.gradients import COUNT, METRICS, SQUARES

# Each rank's row has the sums of its part of the gradient, and then these.
SHARED = ("loss_sum", "weight", "tokens", "forward_ms", "compute_ms", "peak_memory_mib", *METRICS, "stop", "save")


def exchange(ranks: Ranks, table: Tensor, loss_sum: Tensor, told: dict[str, float]) -> Tensor:
    """Every rank's row, on the device. `told` has those of SHARED that the host knows."""
    numbers = torch.tensor([float(told.get(name, math.nan)) for name in SHARED[1:]], dtype=torch.float64)
    parts = (table.flatten(), loss_sum[None], numbers)
    return ranks.stack(torch.cat([part.to(ranks.device, non_blocking=True) for part in parts]))


def judge(rows: Tensor, scale: float, clip: float | None, limit: float) -> Verdict:
    """`limit` is the largest gradient norm that is no spike."""
    by_layer, shared = _parts(rows)
    norm = by_layer[:, SQUARES].sum().sqrt()
    return Verdict(shared[:, 0].sum(), norm, scale, clip or math.inf, limit, rows)


def _parts(rows: Tensor) -> tuple[Tensor, Tensor]:
    tables, shared = rows[:, : -len(SHARED)], rows[:, -len(SHARED) :]
    return tables.sum(0).view(-1, COUNT + 1), shared


@dataclass
class Reduced:
    """What every rank's host knows once a step's gradient has been reduced."""

    by_layer: Tensor  # [layers, 5]: the sums of the unscaled gradient
    ranks: list[dict[str, float]]  # each rank's SHARED numbers
    scale: float  # the loss scale that the gradient carried
    is_skipped: bool
    is_clipped: bool

    @classmethod
    def read(cls, verdict: Verdict, scale: float) -> "Reduced":
        """This is the step's one wait for a GPU."""
        decided = verdict.on_host
        by_layer, shared = _parts(decided.figures)
        ranks = [dict(zip(SHARED, row, strict=True)) for row in shared.tolist()]
        return cls(by_layer, ranks, scale, decided.skip, decided.is_clipped)

    @property
    def loss(self) -> float:
        return sum(rank["loss_sum"] for rank in self.ranks) / sum(rank["weight"] for rank in self.ranks)

    @property
    def has_overflowed(self) -> bool:
        """Whether a lower loss scale may help. None mends a loss."""
        return math.isfinite(self.loss) and not self.by_layer.isfinite().all()

    def anyone_wants(self, request: str) -> bool:
        return any(rank[request] for rank in self.ranks)

    def rank_metrics(self) -> dict[str, float]:
        row: dict[str, float] = {}
        for number, rank in enumerate(self.ranks):
            metrics = {name: rank[name] for name in ("tokens", "compute_ms", "peak_memory_mib")}
            if rank["weight"]:
                metrics |= {"loss": rank["loss_sum"] / rank["weight"]} | {name: rank[name] for name in METRICS}
            row |= {f"rank{number}/{name}": value for name, value in metrics.items()}
        return row
