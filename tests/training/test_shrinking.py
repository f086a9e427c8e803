"""An automatic micro-batch that runs out of memory shrinks, and each step keeps its examples."""

import pytest
import torch

import faults
from harness import assert_identical, column, launch_many, refusal, resolved, run
from stillhouse.errors import Failure
from stillhouse.tasks.next_token import NextToken


@pytest.fixture(scope="module")
def recipe(world):
    return [world.sft, f"model.name={world.with_dropout}", "train.batch_tokens=512", "log.every=1"]


@pytest.mark.parametrize("config", ["one", "zero1", "zero1_resident"])
def test_a_lone_rank_goes_on_as_if_it_had_begun_with_the_smaller_micro_batch(recipe, config):
    places = ("forward", "backward")
    commands = {
        where: [*recipe, f"out={where}", {"out_of_memory": {"step": 1, "above": 256, "where": where}}]
        for where in places
    }
    outputs = launch_many(config, commands | {"told": [*recipe, "out=told", "train.micro_batch_tokens=256"]})
    for where in places:
        assert "out of memory; going on with micro-batches of 256" in outputs[where]
        assert resolved(where)["train"]["micro_batch_tokens"] == 256
        assert_identical("told", where)


def test_a_resume_keeps_the_smaller_micro_batch(recipe):
    with faults.out_of_memory(step=2, above=256):
        run(*recipe, "out=unbroken")
        run(*recipe, "train.stop_at=3")
    assert "not bit-exact" not in run(*recipe)
    assert_identical("unbroken", "run")


def test_gradient_checkpointing_comes_once_the_micro_batch_is_the_longest_example(recipe, monkeypatch):
    forward = NextToken.forward

    def needs_checkpointing(self, *inputs):
        if self.training and not self.model.model.layers[0].gradient_checkpointing:
            raise torch.OutOfMemoryError
        return forward(self, *inputs)

    monkeypatch.setattr(NextToken, "forward", needs_checkpointing)
    output = run(*recipe)
    assert output.count("out of memory") == 4  # 256, 128, the longest example, and then checkpointing
    assert resolved("run")["train"]["gradient_checkpointing"] is True


def test_a_micro_batch_that_the_user_fixed_stays(recipe):
    with faults.out_of_memory(step=1, above=256):
        assert "(now 512)" in refusal(*recipe, "train.micro_batch_tokens=512", kind=Failure)


def test_on_two_ranks_the_rerun_picks_the_smaller_micro_batch(recipe):
    command = [*recipe, "checkpoint.every=1"]
    fault = {"out_of_memory": {"step": 2, "above": 0, "rank": 1}}
    output = launch_many("ddp2", {"fails": [*command, fault]}, succeeds=False)
    assert "run the same command again, and it will use micro-batches of 256" in output
    assert column("run", "step") == [1]
    assert "in micro-batches of 256" in launch_many("ddp2", {"fits": command})["fits"]
    run(*recipe, "out=plain")
    assert column("run", "tokens") == column("plain", "tokens")
