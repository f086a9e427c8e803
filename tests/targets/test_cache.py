import json
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModel, T5EncoderModel

import tiny
from harness import MAIN, column, finish, folder_from, fork, refusal, run
from stillhouse import TargetCache
from stillhouse.errors import Failure
from stillhouse.files import storage
from stillhouse.models import tower
from stillhouse.targets.teacher import Teacher


@pytest.fixture
def cache(world):
    return lambda *more, command=folder_from: command("cache", world.distill_hidden, "cache_dir=cache", *more)


def shards(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("*.safetensors")}


def assert_close(cache, expected, tolerance):
    for example in cache:
        wanted = expected(example)
        assert ((example.y.float() - wanted).norm(dim=1) / wanted.norm(dim=1)).max() <= tolerance, example.source


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "t5", "bert", "multimodal"])
def test_targets_equal_a_plain_forward(cache, family):
    tiny.save(Path("teacher"), tiny.multimodal() if family == "multimodal" else tiny.model(family))
    plain = (T5EncoderModel if family == "t5" else AutoModel).from_pretrained("teacher").requires_grad_(False)

    def expected(example):
        output = plain(input_ids=example.ids[None], output_hidden_states=True)
        return torch.cat([output.hidden_states[1][0], output.last_hidden_state[0]], 1)

    settings = ["teacher.name=teacher", "teacher.layers=[1, -1]", "teacher.precision=fp32", "data.limit=12"]
    assert_close(batched := TargetCache(cache(*settings)), expected, 0.004)
    assert batched.meta["teacher"]["causal"] == (family not in ("t5", "bert"))
    assert batched.meta["batching"]["packed"] == (family in ("llama", "gpt2", "gemma3_text"))
    assert_close(
        TargetCache(cache(*settings, "teacher.batch_size=1")), lambda example: expected(example).bfloat16().float(), 0
    )


def test_splits_duplicates_templates_and_cuts(cache):
    Path("p.txt").write_text("".join(f"prompt {i % 20}\n" for i in range(40)) + "very " * 50)
    output = cache("data.sources=p.txt", "data.template=Describe: {prompt}", command=run)
    examples = list(TargetCache(output.splitlines()[-1]))
    assert [e.kind for e in examples] == ["pool"] * 14 + ["val"] * 7 + ["empty", "neg", "fox"]
    assert len({e.text for e in examples}) == len(examples)
    assert all(e.ids.tolist() == tiny.tokenizer()(f"Describe: {e.text}").input_ids[:32] for e in examples)
    assert (
        json.loads(Path(output.splitlines()[-1], "tokenizer/tokenizer.json").read_text("utf-8"))["truncation"] is None
    )
    assert "20 duplicates dropped" in output
    assert "1 prompts cut at max_len" in output


def test_meta_describes_the_training_targets(cache):
    targets = TargetCache(cache())
    train = [example.y.float() for example in targets if example.kind == "pool"]
    rest = torch.cat([y[1:] for y in train])
    assert targets.meta["norms"]["p50"] == pytest.approx(torch.cat(train).norm(dim=1).quantile(0.5).item())
    assert targets.meta["mean"] == pytest.approx(rest.mean(0).tolist(), abs=1e-5)
    assert targets.meta["std"] == pytest.approx(rest.std(0, correction=0).tolist(), abs=1e-5)
    assert [len(example.ids) for example in targets if example.kind == "empty"] == [1]


def test_two_ranks_and_a_second_job_at_once_write_the_bytes_of_one(cache, world):
    arguments = ["cache", world.distill_hidden, "teacher.shard_size=2", "teacher.cache=shared", "cache_dir=empty"]
    jobs = [fork(config, MAIN, *arguments) for config in ("ddp2", "one")]
    assert all(finish(job).splitlines()[-1] == "shared" for job in jobs)
    assert shards("shared") == shards(cache("teacher.shard_size=2"))


@pytest.mark.parametrize("unwritten", [["meta.json"], ["meta.json", "index.npy", "shard_00000.safetensors"]])
def test_a_job_killed_between_two_files_ends_with_the_files_of_an_unbroken_one(cache, unwritten):
    def files():
        found = (file for file in folder.rglob("*") if file.is_file() and ".locks" not in file.parts)
        return {file: file.read_bytes() for file in found}

    folder = Path(cache())
    unbroken = files()
    for name in unwritten:
        (folder / name).unlink()
    cache()
    assert files() == unbroken


def test_only_missing_and_damaged_shards_are_redone(cache):
    folder = cache()
    before, untouched = shards(folder), (folder / "shard_00002.safetensors").stat().st_mtime_ns
    (folder / "shard_00000.safetensors").unlink()
    (folder / "shard_00001.safetensors").write_bytes(before["shard_00001.safetensors"][:-4] + b"oops")
    assert "2 of 7 shards to compute" in cache(command=run)
    assert shards(folder) == before
    assert (folder / "shard_00002.safetensors").stat().st_mtime_ns == untouched


def test_the_self_check_catches_a_padding_bug(cache, monkeypatch):
    tiny.save(Path("bert"), tiny.model("bert", initializer_range=0.3))
    sound, pad = shards(cache("teacher.name=bert", "teacher.batch_size=1", "cache_dir=sound")), tower.pad
    monkeypatch.setattr(tower, "pad", lambda *given: (ids := pad(*given)[0], torch.ones_like(ids)))
    output = cache("teacher.name=bert", command=run)
    assert "one prompt at a time" in output
    assert shards(output.splitlines()[-1]) == sound


def test_a_cache_that_differs_is_refused_with_the_difference(cache, world):
    cache("teacher.cache=mine")
    assert "data.max_len: 32 in the cache, 16 in the recipe" in cache(
        "teacher.cache=mine", "data.max_len=16", command=refusal
    )
    assert "the teacher's weights" in cache("teacher.cache=mine", f"teacher.name={world.student}", command=refusal)
    assert cache("seed=5", "optim.lr=1") == cache() != cache("data.seed=1")


def test_a_full_disk_and_nan_are_refused(cache, monkeypatch):
    model = tiny.model()
    model.model.norm.weight.data[0] = torch.nan
    tiny.save(Path("sick"), model)
    assert "NaN or inf" in refusal_of(cache, "teacher.name=sick")
    monkeypatch.setattr(storage, "free_bytes", lambda _: 1000)
    assert "free" in cache(command=refusal)
    assert not list(Path("cache").rglob("shard*.safetensors"))


def refusal_of(cache, *more):
    return cache(*more, command=lambda *arguments: refusal(*arguments, kind=Failure))


def test_ours_and_a_pt_cache_train_alone_and_alike(cache, world, monkeypatch):
    shutil.copytree(world.teacher, "teacher")
    shutil.copy(world.prompts, "p.txt")
    cache("teacher.name=teacher", "data.sources=p.txt", "teacher.cache=ours", "--to-pt", "pt")
    for gone in ("teacher", "pt/tokenizer"):
        shutil.rmtree(gone)
    Path("p.txt").unlink()
    shard = torch.load("pt/shard_00000.pt", weights_only=True)
    assert shard["items"][0]["ids"].dtype == torch.int32
    assert shard["items"][0]["y"].dtype == torch.bfloat16
    assert shard["kinds"][0] == "pool"

    for name in ("ours", "pt"):
        alone = {"task": "distill_hidden", "model": {"name": str(world.student)}, "teacher": {"cache": name}}
        Path(f"{name}.yaml").write_text(json.dumps(alone))
        run(
            f"{name}.yaml",
            "train.steps=3",
            "seed=3",
            "train.precision=bf16",
            "adapter.width=8",
            "log.wandb.mode=disabled",
        )
    assert column("runs/ours", "loss") == pytest.approx(column("runs/pt", "loss"))
    monkeypatch.setattr(Teacher, "__init__", None)
    run(
        world.distill_hidden,
        "teacher.name=teacher",
        "data.sources=p.txt",
        "teacher.cache=ours",
        "adapter.cache_features=false",
    )


def test_a_pipeline_folder_is_a_teacher(cache, world):
    AutoModel.from_pretrained(world.teacher).save_pretrained("pipeline/text_encoder")
    tiny.tokenizer().save_pretrained("pipeline/tokenizer")
    assert shards(cache("teacher.name=pipeline")) == shards(cache())


def test_a_streamed_teacher_gives_the_same_targets(cache, monkeypatch):
    resident, forward = [], Teacher.forward

    def watched(self, batch, packed):
        model = self.model
        resident.append(sum(p.numel() for p in model.parameters() if not p.is_meta) / model.num_parameters())
        return forward(self, batch, packed)

    cache = partial(cache, "teacher.precision=fp32")  # in a CPU's native bf16, most of the teacher would fit
    whole = shards(cache("teacher.batch_size=1", "cache_dir=whole"))
    shards_packed = shards(cache("cache_dir=resident"))
    monkeypatch.setattr(Teacher, "forward", watched)
    assert shards(cache("teacher.batch_size=1", "teacher.max_memory=100KB")) == whole
    assert shards(cache("teacher.max_memory=100KB", "cache_dir=packed")) == shards_packed
    assert max(resident) < 0.5


@pytest.mark.parametrize("more", [[], ["teacher.max_memory=100KB"]], ids=["resident", "streamed"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")])
def test_running_out_of_memory_halves_the_batch_and_is_remembered(cache, monkeypatch, error, more):
    whole, forward, failures = TargetCache(cache("cache_dir=whole")), Teacher.forward, []

    def tight(self, batch, packed):
        if len(batch) > 1 and sum(len(example.ids) for example in batch) > 200:
            failures.append(len(batch))
            raise error
        return forward(self, batch, packed)

    monkeypatch.setattr(Teacher, "forward", tight)
    halved = TargetCache(cache("teacher.shard_size=14", *more))
    assert halved.meta["events"]["batches halved after running out of memory"] > len(failures)
    assert len(failures) <= 4  # of five shards
    torch.testing.assert_close([e.y for e in halved], [e.y for e in whole], atol=0.05, rtol=0.05)


def test_a_teacher_that_runs_out_of_memory_while_loading_gets_advice(cache, monkeypatch):
    monkeypatch.setattr(Teacher, "_load", Mock(side_effect=torch.OutOfMemoryError))
    assert "lower teacher.max_memory" in refusal_of(cache)


@pytest.mark.parametrize("more", [[], ["teacher.max_memory=10KB"]], ids=["resident", "streamed"])
def test_a_teacher_that_overflows_fp16_is_loaded_once_and_overflows_once(cache, monkeypatch, more):
    loads, passes, load, forward = [], [], Teacher._load, Teacher.forward
    monkeypatch.setattr(Teacher, "_load", lambda self: loads.append(1) or load(self))
    monkeypatch.setattr(Teacher, "forward", lambda self, *rest: passes.append(self.is_widened) or forward(self, *rest))
    tiny.save(Path("loud"), model := tiny.loud(tiny.model()))
    targets = TargetCache(cache("teacher.name=loud", "teacher.precision=fp16", "teacher.shard_size=16", *more))
    assert (len(loads), passes.count(False)) == (1, 1)
    assert_close(targets, lambda example: model.model(example.ids[None]).last_hidden_state[0], 0.02)


@pytest.mark.parametrize(
    ("setting", "tolerance"),
    [("teacher.storage=int8", 0.02), ("teacher.quantize=8bit", 0.15), ("teacher.quantize=4bit", 0.8)],
)
def test_smaller_forms_are_close_and_never_mixed(cache, setting, tolerance):
    tiny.save(
        Path("wide"), model := tiny.model(hidden_size=64, intermediate_size=64, head_dim=16, initializer_range=0.05)
    )
    targets = TargetCache(cache("teacher.name=wide", "teacher.cache=mine", setting))
    assert_close(targets, lambda example: model.model(example.ids[None]).last_hidden_state[0], tolerance)
    assert 0 <= targets.meta["storage_error"] < 0.01
    assert setting.partition("=")[0] in cache("teacher.name=wide", "teacher.cache=mine", command=refusal)
