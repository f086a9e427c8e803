"""What a GPU gets without asking: a memory cap, deterministic kernels, and a teacher of any size."""

import re
from pathlib import Path

import pytest
import torch

import tiny
from harness import assert_identical, column, finish, launch_many, start, summary
from stillhouse import TargetCache
from test_gpu import config_file, on_one_card

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def reports(output, where):
    return re.findall(rf"^{where}: (.*)$", output, re.MULTILINE)


def test_the_cap_and_deterministic_kernels_hold_from_the_teacher_on(world, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    recipe = [world.distill_logits, "cache_dir=cache", "train.steps=2", "train.loss_scale=128"]
    commands = {"auto": [*recipe, {"settings_reported": {}}], "off": [*recipe, "train.deterministic=false", "out=off"]}
    output = on_one_card("single_gpu", commands)["auto"]
    assert set(reports(output, "teacher")) == {"lenient, workspace :4096:8, 1 cap"}
    assert [line.partition(",")[0] for line in reports(output, "step")] == ["lenient", "strict", "strict"]
    assert column("run", "loss") == pytest.approx(column("off", "loss"), rel=1e-3)


@pytest.mark.parametrize("config", ["single_gpu", "multi_gpu"])
def test_a_model_that_lacks_a_deterministic_kernel_trains_without_them_and_says_so(world, config):
    faults = [{"operation_without_a_deterministic_kernel": {}}]
    outputs = launch_many(config_file(config), {"auto": [world.sft, *faults]})
    assert "put_ has no deterministic kernel, so this run goes without them" in outputs["auto"]
    assert summary("run")["finished"]


def test_every_tensor_of_a_micro_batch_is_uploaded_from_pinned_memory(world):
    recipes = {task: [getattr(world, task)] for task in ("sft", "pretrain", "distill_logits", "distill_hidden")}
    recipes["sampled"] = [world.distill_logits, "teacher.storage=sampled"]
    recipes["lora"] = [world.distill_hidden, "model.lora.rank=4"]
    shared = ["cache_dir=cache", "train.steps=2", {"uploads_reported": {}}]
    outputs = on_one_card("single_gpu", {name: [*recipe, f"out={name}", *shared] for name, recipe in recipes.items()})
    uploads = {name: set(reports(output, "upload")) for name, output in outputs.items()}
    assert uploads == {name: {"pinned, non-blocking"} for name in recipes}


def test_compiling_works_or_is_refused_before_the_teacher_runs(world):
    recipe = [world.distill_logits, "cache_dir=cache", "train.compile=true"]
    output = on_one_card("single_gpu", {"train": recipe})["train"]
    if "train.compile does not work here: it needs Triton" in output:
        assert not list(Path().glob("cache/targets-*"))
        return
    on_one_card("single_gpu", {"begun": [*recipe, "out=resumed", "train.stop_at=2"]})
    on_one_card("single_gpu", {"resumed": [*recipe, "out=resumed"]})
    assert_identical("run", "resumed")


@pytest.mark.parametrize("storage", ["bf16", "sampled"])
def test_a_teacher_larger_than_the_card_streams_without_a_retry(world, storage):
    model = tiny.model("qwen3", hidden_size=512, intermediate_size=2048, num_hidden_layers=40, initializer_range=0.02)
    tiny.save(Path("large"), model.half())
    recipe = ["cache", world.distill_logits, "teacher.name=large", "data.limit=12", f"teacher.storage={storage}"]
    streamed = [*recipe, "train.max_memory=192MiB", "teacher.cache=streamed", "cache_dir=other"]
    on_one_card("single_gpu", {"streamed": streamed, "whole": [*recipe, "teacher.cache=whole"]})
    streamed, whole = TargetCache("streamed"), TargetCache("whole")
    assert (streamed.meta["batching"]["tight"], whole.meta["batching"]["tight"]) == (False, True)
    assert not streamed.meta["events"]
    for ours, theirs in zip(streamed, whole, strict=True):
        assert ours.y.shape == theirs.y.shape
        if storage == "bf16":  # other rounding may draw other samples
            assert (ours.y - theirs.y).float().norm() < 0.01 * theirs.y.float().norm()


def test_a_streamed_cache_resumes_exactly_on_a_card_that_has_more_room_now(world):
    tiny.save(Path("wide"), tiny.model(hidden_size=512, intermediate_size=16384).half())
    teacher = ["teacher.name=wide", "teacher.max_memory=1MiB", "teacher.shard_size=40", "teacher.cache=streamed"]
    recipe = ["cache", world.distill_logits, *teacher]
    on_one_card("single_gpu", {"unbroken": [*recipe, "train.max_memory=160MiB"]})
    meta = TargetCache("streamed").meta
    assert meta["batching"]["tokens"] < 16384
    shard = Path("streamed", meta["shards"][0])
    stored = shard.read_bytes()
    shard.unlink()
    on_one_card("single_gpu", {"resumed": recipe})
    assert shard.read_bytes() == stored
    assert not TargetCache("streamed").meta["events"]


def test_a_streamed_teacher_stays_on_the_host_only_where_a_containers_limit_allows(world):
    recipe = ["cache", world.distill_logits, "teacher.max_memory=1KiB", "data.limit=4"]
    commands = {
        name: [*recipe, f"teacher.cache={name}", f"cache_dir={name}-stages", {"in_a_container": {"limit": limit}}]
        for name, limit in {"roomy": 2**30, "tight": 2**10}.items()
    }
    outputs = on_one_card("single_gpu", commands)
    reads = {name: reports(outputs[name], "read").count("model.layers.1.mlp.up_proj.weight") for name in commands}
    assert reads["roomy"] == 1 < reads["tight"]
    assert all(torch.equal(ours.y, theirs.y) for ours, theirs in zip(*map(TargetCache, commands), strict=True))


def test_training_from_python_gives_the_cards_memory_back_also_after_an_interrupt(world):
    Path("script.py").write_text(
        "import sys, torch, stillhouse\n"
        "from unittest.mock import patch\n"
        "from stillhouse.targets.teacher import Teacher\n"
        f"recipe = [{str(world.distill_logits)!r}, ['cache_dir=cache', 'train.precision=auto']]\n"
        "try:\n"
        "    with patch.object(Teacher, 'targets', lambda *_: exec('raise KeyboardInterrupt')):\n"
        "        stillhouse.train(*recipe)\n"
        "except KeyboardInterrupt as error:\n"
        "    sys.last_value = error  # as a notebook keeps it\n"
        "def held():\n"
        "    import gc\n"
        "    return sum(type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cuda for x in gc.get_objects())\n"
        "print('held:', held())\n"
        "stillhouse.train(*recipe)\n"
        "print('held:', held())\n"
    )
    assert reports(finish(start(config_file("single_gpu"), "script.py")), "held") == ["0", "0"]
