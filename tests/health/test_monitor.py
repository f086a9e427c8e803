import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from stillhouse import TrainMonitor
from stillhouse.health.trends import MOST_SAMPLES, Trends


def train(monitor, steps):
    for step in steps:
        torch.manual_seed(step)
        model = torch.nn.Sequential(torch.nn.Embedding(10, 4), torch.nn.Linear(4, 1))
        loss = model(torch.tensor([1, 2])).square().mean()
        loss.backward()
        monitor.step(loss, model, step)
    return torch.cat([p.grad.flatten() for p in model.parameters()]).double().numpy()


def rows(path):
    with open(path) as file:
        return [row | {"step_ms": None} for row in csv.DictReader(file)]


def test_its_figures_are_those_of_a_float64_calculation():
    monitor = TrainMonitor(csv_path=None)
    flat = train(monitor, [1])
    found = monitor.get_metrics()
    assert [found[f"grad_{name}"] for name in ("norm", "mean", "std", "dead_pct")] == pytest.approx(
        [np.linalg.norm(flat), abs(flat).mean(), flat.std(), 100 * 32 / 45]
    )
    assert not list(Path().iterdir())


def test_a_loaded_monitor_continues_its_file():
    train(TrainMonitor(csv_path="whole.csv"), range(1, 13))
    train(first := TrainMonitor(), range(1, 8))
    torch.save(first.state_dict(), "state.pt")
    train(first, [8, 9])
    (second := TrainMonitor()).load_state_dict(torch.load("state.pt", weights_only=True))
    train(second, range(8, 13))
    assert rows("monitor_log.csv") == rows("whole.csv")


def test_missing_gradients_warn_once_and_are_not_zeros():
    monitor = TrainMonitor(csv_path=None)
    with pytest.warns(UserWarning, match="no gradients") as caught:
        for step in (1, 2):
            monitor.step(1.0, torch.nn.Linear(2, 2), step)
    assert len(caught) == 1
    assert monitor.get_metrics()["grad_norm"] is None


@pytest.mark.parametrize(("spread", "verdict"), [(0.2, "stable"), (0.5, "moderate"), (0.9, "unstable")])
def test_the_summary_is_exact_in_bounded_memory(spread, verdict):
    trends, norms = Trends(), 1 + spread * np.resize([1, -1], 3 * MOST_SAMPLES)
    for norm in norms:
        trends.add({"loss": 2.0, "grad_norm": norm, "grad_dead_pct": 0, "step_ms": 1})
    found = trends.summary()
    assert found["grad_norm_verdict"] == verdict
    assert found["loss_verdict"] == "stable"
    assert [found[f"grad_norm_{name}"] for name in ("mean", "std", "min", "max")] == pytest.approx(
        [1, spread, 1 - spread, 1 + spread]
    )
    assert len(trends.spreads["grad_norm"].sample) <= MOST_SAMPLES


@pytest.mark.parametrize(
    ("curve", "verdict"),
    [
        (lambda t: 1 + 9 * np.exp(-6 * t), "stable"),
        (lambda t: 1 + 30 * t**4, "unstable"),
        (lambda t: 2 - t + 20 * (abs(t - 0.6) < 0.03), "unstable"),
    ],
    ids=["falling", "rising", "spiking"],
)
def test_stability_is_judged_about_the_trend(curve, verdict):
    trends = Trends()
    for value in curve(np.linspace(0, 1, 100)) * np.random.default_rng(0).normal(1, 0.05, 100):
        trends.add({"loss": value, "grad_norm": value, "grad_dead_pct": 0, "step_ms": 1})
    found = trends.summary()
    assert found["loss_verdict"] == found["grad_norm_verdict"] == verdict
    assert found["loss_cv"] > 0.05


@pytest.mark.parametrize("rising", [None, 0, 1])
def test_a_new_phase_may_jump_but_a_rise_within_either_phase_counts(rising):
    trends, noise = Trends(), np.random.default_rng(0)
    for phase, level in enumerate([1, 8]):
        for step in range(100):
            value = level * noise.normal(1, 0.05) * (1.04**step if phase == rising else 1)
            trends.add({"loss": value, "grad_norm": value, "grad_dead_pct": 0, "step_ms": 1, "phase": phase})
        state, trends = trends.state_dict(), Trends()
        trends.load_state_dict(state)
    found = trends.summary()
    assert found["loss_verdict"] == found["grad_norm_verdict"] == ("stable" if rising is None else "unstable")
    assert found["grad_norm_cv"] > 0.6


def test_the_smoothed_loss_and_its_fall():
    trends = Trends(ema_alpha=0.5, window=2, warmup_steps=2)
    found = [trends.add({"loss": loss, "grad_norm": 1, "grad_dead_pct": 0, "step_ms": 1}) for loss in (8, 4, 2, 2)]
    assert found[-1] == {"loss_ema": 3, "loss_delta_pct": 50, "loss_window_pct": 25}


def test_it_loads_no_heavy_library():
    code = (
        "import sys; from stillhouse import TrainMonitor; "
        "print(*{'transformers', 'accelerate', 'wandb', 'pydantic', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"
