"""`train.compile`. Compiling takes a minute, so one real run holds most of it."""

import pytest
import torch
from torch._dynamo.utils import counters

from harness import assert_identical, column, refusal, run
from stillhouse.models.kernels import compiling
from stillhouse.training.step import Stepper


@pytest.fixture
def steps(monkeypatch):
    """For each step: how many graphs had been compiled by its end, and how often compiled code ran in it."""
    found, calls, take, compile = [], [], Stepper.take, torch.compile

    def counting(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *given: calls.append(1) or compiled(*given)

    def watched(*given):
        calls.clear()
        outcome = take(*given)
        found.append((counters["stats"]["unique_graphs"], len(calls)))
        return outcome

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=counting, **options))
    monkeypatch.setattr(Stepper, "take", watched)
    return found


@pytest.mark.parametrize(
    ("task", "more"),
    [
        ("sft", ["train.gradient_checkpointing=true"]),
        ("distill_logits", []),
        ("distill_hidden", ["model.lora.rank=2"]),
    ],
)
def test_after_the_first_step_nothing_is_compiled_again_and_nothing_falls_back(world, steps, task, more):
    recipe = [getattr(world, task), "train.steps=8", "train.eval_every=2", "train.precision=fp32", *more]
    run(*recipe, "train.compile=true")
    assert len(set(steps[1:])) == 1
    assert steps[1][0] == steps[0][0]
    assert steps[1][1] > 2
    run(*recipe, "out=eager")
    assert column("run", "loss") == pytest.approx(column("eager", "loss"), rel=1e-4)


def test_a_compiled_run_follows_an_eager_one_and_resumes_exactly(world):
    if reason := compiling.obstacle(torch.device("cpu")):
        pytest.skip(reason)
    recipe = [world.sft, "train.precision=fp32"]
    for more in (["out=unbroken"], ["out=resumed", "train.stop_at=2"], ["out=resumed"]):
        torch.compiler.reset()
        run(*recipe, "train.compile=true", *more)
    assert_identical("unbroken", "resumed")
    run(*recipe, "out=eager")
    assert column("unbroken", "loss") == pytest.approx(column("eager", "loss"), rel=1e-4)


def test_without_a_compiler_it_is_refused_before_any_work(world):
    torch.compiler.reset()
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        message = refusal(world.distill_hidden, "train.compile=true", "cache_dir=cache")
    assert "it needs a C++ compiler" in message
    assert "train.compile=false" in message
