from contextlib import nullcontext
from pathlib import Path

import pytest

from harness import launch, refusal, run, start
from stillhouse.commands.doctor import checks, timing
from stillhouse.engine.checkpoints import Checkpoint
from stillhouse.errors import Failure
from stillhouse.models.kernels import compiling, losses


def test_it_passes_under_a_launcher_and_leaves_nothing_behind():
    output = launch("zero2", "doctor", by=start)
    assert "2 x cpu, ZeRO-2 with offload" in output
    assert output.count("bit for bit") == 4
    assert "A plain transformers loop" in output
    assert output.endswith("All checks passed\n")
    assert not list(Path().iterdir())


def test_it_names_wrong_arithmetic_and_an_inexact_resume(monkeypatch):
    cross_entropy = losses.cross_entropy
    monkeypatch.setattr(losses, "cross_entropy", lambda targets: cross_entropy(targets.roll(1)))
    monkeypatch.setattr(Checkpoint, "restore_generators", lambda *_: None)
    monkeypatch.setattr(checks, "TASKS", ("sft",))
    monkeypatch.setattr(timing, "TIMED_STEPS", 1)
    message = refusal("doctor", kind=Failure)
    assert "sft: the losses or the gradient differ from the CPU's" in message
    assert "sft: a resumed run ends with other weights" in message


@pytest.mark.parametrize(
    ("obstacle", "compiled", "advice"),
    [
        (None, 500, "Set train.compile=true for runs of more than 120 such steps"),
        (None, 990, "Leave train.compile off: it gains too little here"),
        ("it needs a C++ compiler", 500, "Leave train.compile off: it needs a C++ compiler"),
    ],
)
def test_speed_says_whether_compiling_pays(obstacle, compiled, advice, monkeypatch):
    """An eager step takes a second, and compiling a minute."""
    monkeypatch.setattr(checks, "TASKS", ("sft",))
    monkeypatch.setattr(checks, "_training_on_the_cpu", lambda *_: nullcontext())
    monkeypatch.setattr(compiling, "obstacle", lambda device: obstacle)
    monkeypatch.setattr(timing, "of_a_deep_model", lambda *_: [])
    monkeypatch.setattr(timing, "_time", lambda recipe, _: (compiled, 60_000) if recipe.train.compile else (1000, 1000))
    assert advice in run("doctor", "--speed")
