from pathlib import Path

from harness import launch, refusal, start
from stillhouse.commands.doctor import checks, timing
from stillhouse.engine.checkpoints import Checkpoint
from stillhouse.errors import Failure
from stillhouse.models.kernels import losses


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
