import math

import pytest
import torch

import tiny
from stillhouse.engine.muon import Muon
from stillhouse.engine.optimizers import make_optimizers
from stillhouse.engine.precision import native_precision
from stillhouse.engine.schedule import Schedule
from stillhouse.recipe.schema import Optim


@pytest.mark.parametrize(
    ("kind", "rates"),
    [
        ("wsd", [0.5, 1, 1, 1, 1, 0.5]),
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("cosine", [0.5, 1, *((1 + math.cos(math.pi * i / 4)) / 2 for i in range(4))]),
    ],
)
def test_schedules(kind, rates):
    schedule = Schedule.of(Optim(lr=1, schedule=kind, warmup_steps=2, decay_steps=2), 6)
    assert [schedule.lr(step) for step in range(1, 7)] == pytest.approx(rates)


@pytest.mark.parametrize("decay", [0, 5])
def test_muon_follows_torchs_own(decay):
    torch.manual_seed(0)
    start = torch.randn(48, 16) / 10
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    optimizers = [
        Muon([{"params": [ours], "lr": 0.01, "weight_decay": decay}]),
        torch.optim.Muon([theirs], 0.01, weight_decay=decay, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(4):
        ours.grad = torch.randn(48, 16)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()


def test_muon_leaves_embeddings_head_and_vectors_to_adamw():
    model = tiny.model("qwen3")
    muon = make_optimizers(model, Optim(name="muon"), {})[0]
    assert {p for group in muon.param_groups for p in group["params"]} == {
        p for name, p in model.named_parameters() if "_proj" in name
    }


@pytest.mark.parametrize(("capability", "precision"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((8, 6), "bf16")])
def test_precision_goes_by_compute_capability(capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert native_precision(torch.device("cuda")) == precision
