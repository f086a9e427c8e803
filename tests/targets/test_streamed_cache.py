"""A cache whose teacher is streamed: its batches, and the work that goes on beside them."""

import threading
from pathlib import Path

import pytest
import torch

import tiny
from harness import folder_from, run
from stillhouse import TargetCache
from stillhouse.engine import host_memory
from stillhouse.models import streaming
from stillhouse.targets import room, writer
from stillhouse.targets.teacher import Teacher

MIB = 2**20
SMALLER = "shards had smaller batches than planned, for lack of memory"


@pytest.fixture
def command(world):
    tiny.save(Path("wide"), tiny.model(hidden_size=128, intermediate_size=512))
    teacher = ["teacher.name=wide", "teacher.max_memory=1KB", "teacher.shard_size=32", "teacher.precision=fp32"]
    return ["cache", world.distill_hidden, "cache_dir=cache", *teacher]


@pytest.fixture
def batches(monkeypatch):
    """The sources of each batch's examples."""
    seen, forward = [], Teacher.forward

    def noting(self, batch, packed):
        seen.append([example.source for example in batch])
        return forward(self, batch, packed)

    monkeypatch.setattr(Teacher, "forward", noting)
    return seen


def with_free(size, monkeypatch):
    monkeypatch.setattr(room, "free_memory", lambda device: size)


def test_a_resume_with_more_free_memory_has_the_same_batches_and_bytes(command, batches, monkeypatch):
    with_free(4 * MIB, monkeypatch)
    folder = Path(folder_from(*command))
    meta, unbroken = TargetCache(folder).meta, list(batches)
    assert meta["batching"]["tokens"] < room.STREAMED_BATCH_TOKENS
    assert not meta["events"]
    shard = folder / meta["shards"][0]
    stored = shard.read_bytes()
    shard.unlink()
    batches.clear()

    with_free(1000 * MIB, monkeypatch)
    run(*command)
    assert len(batches) > 1
    assert all(batch in unbroken for batch in batches)
    assert shard.read_bytes() == stored


def test_a_resume_that_cannot_keep_the_planned_batches_says_so(command, monkeypatch):
    folder = Path(folder_from(*command))
    unbroken = TargetCache(folder)
    targets, shard = [example.y.clone() for example in unbroken], unbroken.meta["shards"][0]
    del unbroken
    (folder / shard).unlink()

    with_free(4 * MIB, monkeypatch)
    assert f"1 {SMALLER}" in run(*command)
    torch.testing.assert_close([example.y for example in TargetCache(folder)], targets)


def test_a_cpus_batches_are_smaller_than_a_cards_would_be(command, monkeypatch):
    with_free(4 * MIB, monkeypatch)
    on_a_cpu = TargetCache(folder_from(*command)).meta["batching"]["tokens"]
    monkeypatch.setattr(room, "CPU_ACTIVATION_FACTOR", 1)
    assert TargetCache(folder_from(*command, "cache_dir=other")).meta["batching"]["tokens"] > on_a_cpu


def test_the_run_says_that_its_teacher_is_streamed_and_names_the_setting(command):
    assert "The teacher is streamed from its files" in (output := run(*command))
    assert "teacher.max_memory" in output
    assert "is streamed" not in run(*command, "teacher.max_memory=1GiB", "cache_dir=other")


def test_memory_that_piles_up_is_given_back_within_a_pass(command, batches, monkeypatch):
    trims, grown = [], iter(range(0, 2**60, 2**40))
    monkeypatch.setattr(host_memory, "_resident", lambda: next(grown))
    monkeypatch.setattr(host_memory, "trim", lambda: trims.append(len(batches)))
    run(*command)
    assert trims.count(len(batches) - 1) == 3  # after the embedding, and after each of two layers


def test_a_shard_is_written_while_the_next_is_computed(command, monkeypatch):
    shards_begun, second_has_begun, waits = [], threading.Event(), []
    targets, write_shard = Teacher.targets, writer.write_shard

    def computing(*arguments):
        second_has_begun.set() if shards_begun else shards_begun.append(1)
        return targets(*arguments)

    def writing(*arguments):
        waits.append(second_has_begun.wait(30))
        return write_shard(*arguments)

    monkeypatch.setattr(Teacher, "targets", computing)
    monkeypatch.setattr(writer, "write_shard", writing)
    run(*command)
    assert set(waits) == {True}


def test_layers_are_read_ahead_by_another_thread(command, monkeypatch):
    readers, from_file = [], streaming.Stream._from_file

    def noting(self, name):
        readers.append((name, threading.current_thread()))
        return from_file(self, name)

    monkeypatch.setattr(streaming.Stream, "_from_file", noting)
    run(*command)
    of_one_weight = [thread for name, thread in readers if name.endswith("layers.1.mlp.up_proj.weight")]
    assert len(of_one_weight) > 5
    assert of_one_weight.count(threading.main_thread()) == 1  # the first pass finds the order
