"""Initialising the adapter: its statistics, and the closed-form ridge solution for its linear maps."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from stillhouse.corpus.examples import Example
from stillhouse.files import storage
from stillhouse.models.kernels.collated import select
from stillhouse.models.modeling_stillhouse import Adapter
from stillhouse.tasks.distill_hidden.module import EncoderLoss

VERSION = 1  # part of the name of a stored fit, so raise it whenever the method changes
# Ridge penalties, in standardised units. The best was 1,000 to 3,000 for SmolLM2 on 4,000 to 90,000 tokens.
PENALTIES = (1e-1, 1e1, 1e2, 5e2, 2e3, 1e4)
HOLD_OUT_EVERY = 8
FILES = {"adapter": "start.safetensors", "pooler": "pooler.safetensors"}


class Sums:
    """The sufficient statistics for least squares on features x [N, F] and targets y [N, D], in float64."""

    def __init__(self, features: int, targets: int) -> None:
        self.n = 0.0
        self.x, self.y, self.yy = (torch.zeros(size, dtype=torch.float64) for size in (features, targets, targets))
        self.xx, self.xy = (torch.zeros(features, size, dtype=torch.float64) for size in (features, targets))

    def add(self, x: Tensor, y: Tensor, weights: Tensor) -> None:
        x, y, weights = x.double(), y.double(), weights.double()[:, None]
        weighted = x * weights
        self.n += float(weights.sum())
        self.x += weighted.sum(0)
        self.y += (y * weights).sum(0)
        self.yy += (y.square() * weights).sum(0)
        self.xx.addmm_(weighted.T, x)
        self.xy.addmm_(weighted.T, y)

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
    """The tensors that `Ridge` sets, by their names in the adapter's state dict."""
    statistics = {name: buffer for name, buffer in adapter.named_buffers() if name != "token_table"}
    return statistics | adapter.linear.state_dict(prefix="linear.")


class Pairs(NamedTuple):
    features: Tensor  # [N, F]
    y: Tensor  # [N, D]
    weights: Tensor  # [N]
    is_first: Tensor  # [N]
    is_text: Tensor  # [N]
    counts: list[int]  # how many of the rows each text has
    padding: Tensor  # [N]
    ids: Tensor | None = None  # [N]


class Ridge:
    """Initialises an adapter from batches. Held-out texts choose the penalty."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        # In the order of the rows of the adapter's buffers.
        maps = (adapter.linear.rest, adapter.linear.first, adapter.linear.padding)
        self.maps = [linear for linear in maps if linear is not None]
        self.sums = [Sums(adapter.shape.features, adapter.shape.teacher_width) for _ in self.maps]
        self.held: list[list[tuple[Tensor, Tensor, Tensor]]] = [[] for _ in self.maps]

    @torch.no_grad()
    def add(self, batch: Pairs) -> None:
        x, y = self.adapter.normalise(batch.features, batch.ids, batch.padding).cpu(), batch.y.float().cpu()
        is_held = (torch.arange(len(batch.counts)) % HOLD_OUT_EVERY == 1).repeat_interleave(torch.tensor(batch.counts))
        sound = x.isfinite().all(1) & y.isfinite().all(1)
        is_apart = ~batch.is_text & self.adapter.shape.padding_map
        kinds = torch.where(batch.is_first, 1, 2 * is_apart)
        for row in range(len(self.maps)):
            rows = sound & (kinds == row)
            fitted, held = rows & ~is_held, rows & is_held
            self.sums[row].add(x[fitted], y[fitted], batch.weights[fitted])
            self.held[row].append((x[held], y[held], batch.weights[held]))

    @torch.no_grad()
    def fit(self) -> None:
        adapter = self.adapter
        for row, linear in enumerate(self.maps):
            sums = self.sums[row]
            x, y, weights = (torch.cat(part) for part in zip(*self.held[row], strict=True))
            if not (sums.n or len(x)):  # no such token is read, so its map stays at zero
                continue
            x_mean, x_std, y_mean, y_std = sums.moments()
            inputs, wanted = ((x - x_mean) / x_std).float(), (y - y_mean) / y_std
            errors = [
                float(((inputs @ solution.float() - wanted).square().sum(1) * weights).sum())
                for solution in sums.solve(PENALTIES)
            ]
            sums.add(x, y, weights)
            linear.copy_(sums.solve([PENALTIES[errors.index(min(errors))]])[0].T)
            buffers = (adapter.feature_mean, adapter.feature_std, adapter.target_mean, adapter.target_std)
            for buffer, value in zip(buffers, sums.moments(), strict=True):
                buffer[row] = value


@torch.no_grad()
def fit_start(module: EncoderLoss, batches: Iterable[list[Example]], most_targets: int) -> None:
    """Initialises the module's adapters, from the first batches that have so many targets."""
    ridges = {name: Ridge(adapter) for name, adapter in module.adapters.items()}
    for examples in batches:
        batch = module.on_its_device(examples)
        features, found, texts = module.features(batch), batch.positions, len(examples)
        if batch.y is not None:
            scored = select(features, batch.scored)
            kinds = found.is_first, found.is_text
            ridges["adapter"].add(Pairs(scored, batch.y, found.weights, *kinds, found.counts, found.padding, found.ids))
        if batch.pooled is not None:
            last, none = select(features, batch.last), torch.zeros(texts, dtype=torch.bool)
            ridges["pooler"].add(
                Pairs(last, batch.pooled, torch.ones(texts), none, ~none, [1] * texts, torch.zeros(texts))
            )
        most_targets -= len(found.scored) or texts
        if most_targets <= 0:
            break
    for ridge in ridges.values():
        ridge.fit()


def fit_once(module: EncoderLoss, fit: Callable[[], None], cache_dir: Path, inputs: list[object]) -> None:
    """Loads the start that was fitted to the same `inputs`. If there is none yet, it is fitted and stored."""
    folder = cache_dir / f"ridge-{storage.fingerprint([VERSION, *inputs])}"

    def write(draft: Path) -> None:
        fit()
        for name, adapter in module.adapters.items():
            save_file(fitted_tensors(adapter), draft / FILES[name])

    storage.build_once(folder, write)
    for name, adapter in module.adapters.items():
        adapter.load_state_dict(load_file(folder / FILES[name]), strict=False)
