"""Initialising the adapter: its statistics, and the closed-form ridge solution for its linear maps."""

from collections.abc import Iterable

import torch
from torch import Tensor

from stillhouse.models.kernels.packing import first_tokens
from stillhouse.tasks.distill_hidden.adapter import Adapter

VERSION = 1  # part of the name of a stored fit, so raise it whenever the method changes
# Ridge penalties, in standardised units. The best was 1,000 to 3,000 for SmolLM2 on 4,000 to 90,000 tokens.
PENALTIES = (1e-1, 1e1, 1e2, 5e2, 2e3, 1e4)
HOLD_OUT_EVERY = 8


class Sums:
    """The sufficient statistics for least squares on features x [N, F] and targets y [N, D], in float64."""

    def __init__(self, features: int, targets: int) -> None:
        self.n = 0
        self.x, self.y, self.yy = (torch.zeros(size, dtype=torch.float64) for size in (features, targets, targets))
        self.xx, self.xy = (torch.zeros(features, size, dtype=torch.float64) for size in (features, targets))

    def add(self, x: Tensor, y: Tensor) -> None:
        x, y = x.double(), y.double()
        self.n += len(x)
        self.x += x.sum(0)
        self.y += y.sum(0)
        self.yy += y.square().sum(0)
        self.xx.addmm_(x.T, x)
        self.xy.addmm_(x.T, y)

    def moments(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The features' mean and deviation per channel, and the targets' mean and overall deviation."""
        n = max(self.n, 1)
        x_mean, y_mean = self.x / n, self.y / n
        x_std = (self.xx.diagonal() / n - x_mean**2).clamp(min=0).sqrt()
        y_std = (self.yy / n - y_mean**2).clamp(min=0).mean().sqrt()
        # The floors keep nearly constant values, such as a BOS token's, from being amplified into noise.
        return (
            x_mean,
            x_std.clamp(min=max(0.1 * x_std.mean().item(), 1e-2)),
            y_mean,
            y_std.clamp(min=1e-3 * y_mean.square().mean().sqrt().item() + 1e-8),
        )

    def solve(self, penalties: Iterable[float]) -> list[Tensor]:
        """For each penalty, the map [F, D] from standardised features to standardised targets."""
        x_mean, x_std, y_mean, y_std = self.moments()
        gram = (self.xx - self.n * x_mean.outer(x_mean)) / x_std.outer(x_std)
        cross = (self.xy - self.n * x_mean.outer(y_mean)) / (x_std[:, None] * y_std)
        eye = torch.eye(len(gram), dtype=gram.dtype)
        return [torch.cholesky_solve(cross, torch.linalg.cholesky(gram + penalty * eye)) for penalty in penalties]


def fitted_tensors(adapter: Adapter) -> dict[str, Tensor]:
    """The tensors that `fit_ridge` sets, by their names in the adapter's state dict."""
    return dict(adapter.named_buffers()) | adapter.linear.state_dict(prefix="linear.")


@torch.no_grad()
def fit_ridge(adapter: Adapter, batches: Iterable[tuple[Tensor, Tensor, list[int]]]) -> None:
    """Initialises the adapter from batches of (features, targets, lengths). Held-out texts choose the penalty."""
    # As in the adapter's buffers, row 0 is for ordinary tokens and row 1 for first tokens.
    sums = [Sums(adapter.up.in_features, adapter.down.out_features) for _ in range(2)]
    held: list[list[tuple[Tensor, Tensor]]] = [[], []]
    for features, y, lengths in batches:
        x, y = adapter.normalise(features).cpu(), y.float().cpu()
        is_first = first_tokens(lengths)
        is_held = (torch.arange(len(lengths)) % HOLD_OUT_EVERY == 1).repeat_interleave(torch.tensor(lengths))
        sound = x.isfinite().all(1) & y.isfinite().all(1)
        for row, rows in enumerate((sound & ~is_first, sound & is_first)):
            sums[row].add(x[rows & ~is_held], y[rows & ~is_held])
            held[row].append((x[rows & is_held], y[rows & is_held]))

    for row, kind in enumerate(("rest", "first")):
        x, y = (torch.cat(part) for part in zip(*held[row], strict=True))
        x_mean, x_std, y_mean, y_std = sums[row].moments()
        inputs, wanted = ((x - x_mean) / x_std).float(), (y - y_mean) / y_std
        errors = [float((inputs @ weight.float() - wanted).square().sum()) for weight in sums[row].solve(PENALTIES)]
        sums[row].add(x, y)
        best_penalty = PENALTIES[errors.index(min(errors))]
        adapter.linear[kind].copy_(sums[row].solve([best_penalty])[0].T)
        buffers = (adapter.feature_mean, adapter.feature_std, adapter.target_mean, adapter.target_std)
        for buffer, value in zip(buffers, sums[row].moments(), strict=True):
            buffer[row] = value
