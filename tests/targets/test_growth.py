"""The teacher runs once for each example, whatever becomes of the data around it."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import tiny
from harness import MAIN, assert_identical, finish, flip_a_bit, folder_from, fork, refusal, run
from stillhouse import TargetCache
from stillhouse.corpus.examples import Example
from stillhouse.targets.shard import Shard, write_shard
from stillhouse.targets.teacher import Teacher

PROMPTS = (tiny.DATA / "prompts.txt").read_text("utf-8").splitlines()[:330:3]
RELEASED = Path(__file__).parents[1] / "format_v1"


@pytest.fixture
def computed(monkeypatch):
    """The texts that a teacher has been given since the list was last cleared."""
    texts, targets = [], Teacher.targets

    def watched(self, examples, batching):
        texts.extend(example.text for example in examples)
        return targets(self, examples, batching)

    monkeypatch.setattr(Teacher, "targets", watched)
    return texts


@pytest.fixture
def cache(world):
    def cache(prompts, *more, command=folder_from):
        Path("p.txt").write_text("\n".join(prompts))
        return command("cache", world.distill_hidden, "cache_dir=cache", "data.sources=p.txt", *more)

    return cache


def by_text(folder):
    return {example.text: example.y for example in TargetCache(folder)}


def disk(pattern):
    files = (file for folder in Path("cache").glob(pattern) for file in folder.rglob("*") if file.is_file())
    return sum({file.stat().st_ino: file.stat().st_size for file in files}.values())


@pytest.mark.parametrize("storage", ["bf16", "int8"])
def test_adding_editing_removing_and_reordering_compute_only_what_is_new(cache, computed, storage):
    before = by_text(cache(PROMPTS[:100], f"teacher.storage={storage}"))
    computed.clear()
    changed = ["an edited prompt", *PROMPTS[109:4:-1]]
    output = cache(changed, f"teacher.storage={storage}", command=run)
    assert sorted(computed) == sorted(["an edited prompt", *PROMPTS[100:]])
    assert "98 examples reused, 11 new" in output
    grown = TargetCache(output.splitlines()[-1])
    assert all(torch.equal(example.y, before[example.text]) for example in grown if example.text in before)

    afresh = TargetCache(cache(changed, f"teacher.storage={storage}", "cache_dir=afresh"))
    assert [(e.text, e.kind, e.source, e.ids.tolist()) for e in grown] == [
        (e.text, e.kind, e.source, e.ids.tolist()) for e in afresh
    ]
    torch.testing.assert_close([e.y for e in grown], [e.y for e in afresh], atol=0.08, rtol=0.05)
    assert grown.meta["mean"] == pytest.approx(afresh.meta["mean"], abs=2e-3)


def test_a_tenth_more_takes_about_a_tenth_more_disk(cache):
    tiny.save(Path("wide"), tiny.model(hidden_size=512))
    cache(PROMPTS[:100], "teacher.name=wide")
    before = disk("targets-*")
    cache(PROMPTS[:110], "teacher.name=wide")
    assert 1.05 < disk("targets-*") / before < 1.16


@pytest.mark.parametrize("change", ["data.val_size=20", "data.limit=9", "data.seed=4", "data.negatives=[]"])
def test_another_view_does_not_load_the_teacher(cache, monkeypatch, change):
    first = cache(PROMPTS)
    monkeypatch.setattr(Teacher, "__init__", None)
    second = cache(PROMPTS, change)
    assert second != first
    assert by_text(second).keys() <= by_text(first).keys()


@pytest.mark.parametrize("change", ["teacher.layers=[1]", "teacher.precision=bf16", "teacher.batch_size=1"])
def test_other_settings_of_the_teacher_reuse_nothing(cache, change):
    cache(PROMPTS[:20], "teacher.precision=fp32")
    assert ": 0 examples reused" in cache(PROMPTS[:20], "teacher.precision=fp32", change, command=run)


def test_a_grown_cache_travels_alone_and_outlives_those_it_grew_from(cache):
    cache(PROMPTS[:50])
    grown = cache(PROMPTS[:60])
    expected = by_text(grown)
    shutil.copytree(grown, "elsewhere", symlinks=True)
    shutil.rmtree("cache")
    torch.testing.assert_close(by_text("elsewhere"), expected, atol=0, rtol=0)


def test_a_named_cache_stays_as_it_is_and_is_the_start_of_a_grown_one(cache, computed):
    cache(PROMPTS[:50], "teacher.cache=mine")
    meta = Path("mine/meta.json").read_bytes()
    computed.clear()
    grown = cache(PROMPTS[:51], "teacher.cache=mine")
    assert computed == [PROMPTS[50]]
    assert Path("mine/meta.json").read_bytes() == meta
    assert grown == cache(PROMPTS[:51], "teacher.cache=mine") != Path("mine")


def test_a_disk_without_hard_links_gets_copies(cache, computed, monkeypatch):
    def refuse(*_):
        raise OSError

    cache(PROMPTS[:20])
    computed.clear()
    monkeypatch.setattr(os, "link", refuse)
    assert len(TargetCache(cache(PROMPTS[:21]))) == 24
    assert computed == [PROMPTS[20]]


def test_an_unfinished_cache_gives_the_shards_that_it_has(cache, computed):
    folder = cache(PROMPTS[:50])
    for name in ("meta.json", "shard_00001.safetensors"):
        (folder / name).unlink()
    computed.clear()
    cache(PROMPTS[:51])
    assert len(computed) == 16 + 1


def test_a_damaged_shared_shard_is_computed_again_and_only_once(cache, computed):
    expected = by_text(cache(PROMPTS[:50]))
    grown = cache(PROMPTS[:60])
    flip_a_bit(grown / "reused_00001.safetensors")
    computed.clear()
    assert cache(PROMPTS[:60]) == grown
    assert 0 < len(computed) <= 16
    found = by_text(grown)
    torch.testing.assert_close({text: found[text] for text in expected}, expected, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("unwritten", [["reused_00001.safetensors"], ["shard_00000.safetensors", "labels.jsonl"]])
def test_growth_that_was_killed_ends_with_the_files_of_an_unbroken_one(cache, unwritten):
    def files():
        return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and ".locks" not in file.parts}

    cache(PROMPTS[:50])
    folder = cache(PROMPTS[:60])
    unbroken = files()
    for name in ("meta.json", *unwritten):
        (folder / name).unlink()
    cache(PROMPTS[:60])
    assert files() == unbroken


def test_two_ranks_and_a_job_with_other_data_grow_one_cache_at_once(cache, world):
    before = by_text(cache(PROMPTS[:50]))
    jobs = []
    for config, count in (("ddp2", 100), ("one", 70)):
        Path(f"{count}.txt").write_text("\n".join(PROMPTS[:count]))
        settings = ["cache_dir=cache", f"data.sources={count}.txt", "teacher.shard_size=2"]
        jobs.append(fork(config, MAIN, "cache", world.distill_hidden, *settings))
    for job, count in zip(jobs, (100, 70), strict=True):
        grown = by_text(finish(job).splitlines()[-1])
        assert len(grown) == count + 3
        assert all(torch.equal(grown[text], y) for text, y in before.items())


def test_features_grow_too_and_an_unfinished_run_reads_what_it_read(world, computed):
    Path("few.txt").write_text("\n".join(PROMPTS[:50]))
    Path("more.txt").write_text("\n".join(PROMPTS[:55]))
    recipe = [world.distill_hidden, "cache_dir=cache", "data.sources=few.txt"]
    run(*recipe, "out=unbroken")
    run(*recipe, "out=broken", "train.stop_at=2")
    computed.clear()
    run(*recipe, "out=grown", "data.sources=more.txt")
    assert sorted(computed) == sorted(PROMPTS[50:55] * 2)  # once by the teacher, and once by the student
    run(*recipe, "out=broken")
    assert_identical("unbroken", "broken")


def test_chats_grow_with_their_head_and_take_new_weights_without_the_teacher(world, computed, monkeypatch):
    chats = [json.loads(line) for line in world.chats.read_text("utf-8").splitlines()[:12]]

    def cached():
        Path("c.jsonl").write_text("\n".join(map(json.dumps, chats)))
        return TargetCache(folder_from("cache", world.distill_logits, "cache_dir=cache", "data.sources=c.jsonl"))

    first = cached()
    monkeypatch.setattr(Teacher, "__init__", None)
    for chat in chats:
        chat["messages"][-1]["weight"] = 0.5
    second = cached()
    assert torch.equal(second.head().weight, first.head().weight)
    assert all(example.weights[example.trained[-1] + 1] == 0.5 for example in second)


@pytest.mark.parametrize(("task", "file", "line"), [
    ("distill_hidden", "prompts.txt", "a new prompt"),
    ("distill_logits", "chats.jsonl", '{"prompt": "New?", "completion": "Yes."}'),
])  # fmt: skip
def test_a_released_cache_is_the_start_of_a_grown_one(computed, task, file, line):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    before = {tuple(e.ids.tolist()): e.y for e in TargetCache(folder_from("cache", f"{task}.yaml"))}
    Path(file).write_text(f"{Path(file).read_text('utf-8').rstrip()}\n{line}\n", "utf-8")
    grown = {tuple(e.ids.tolist()): e.y for e in TargetCache(folder_from("cache", f"{task}.yaml"))}
    assert len(computed) == len(grown) - len(before) == 1
    assert all(torch.equal(grown[ids], y) for ids, y in before.items())


def test_a_released_job_that_was_killed_is_finished_from_its_shards(computed):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    (folder,) = (folder for folder in Path("cache").glob("targets-*") if not (folder / "head.safetensors").exists())
    expected = by_text(folder)
    for name in ("meta.json", "val_00000.safetensors"):
        (folder / name).unlink()
    finished = folder_from("cache", "distill_hidden.yaml")
    assert len(computed) == 2
    torch.testing.assert_close(by_text(finished), expected, atol=0.02, rtol=0.02)


def test_a_shard_names_its_targets_and_their_codecs():
    examples = [Example(torch.tensor(ids), "") for ids in ([4, 5, 0, 0, 0], [7])]
    targets = [{"y": torch.randn(rows, 8), "pooled": torch.randn(3)} for rows in (2, 1)]
    write_shard(Path("s"), examples, targets, "int8")
    shard = Shard(Path("s"))
    assert shard.targets == {"y": {"per": "token", "codec": "int8"}, "pooled": {"per": "example", "codec": "bf16"}}
    for row, wanted in enumerate(targets):
        torch.testing.assert_close(shard.example(row)[1], wanted, atol=0.03, rtol=0.01, check_dtype=False)


def worst_error(folder, plain):
    errors = []
    for example in TargetCache(folder):
        wanted = plain(example.ids[None]).last_hidden_state[0]
        errors.append(((example.y.float() - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
    return max(errors)


@pytest.mark.parametrize("family", ["clip_text_model", "gpt_neo"])
def test_a_model_whose_limit_holds_for_a_whole_row_is_teacher_and_student(world, family):
    settings = {"hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 77, **tiny.COMMON}
    if family == "gpt_neo":
        settings |= {"num_layers": 2, "num_heads": 4, "attention_types": [[["global", "local"], 1]]}
    else:
        settings |= {"num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **settings)).eval()
    tiny.save(Path("short"), model)
    recipe = [world.distill_hidden, "teacher.name=short", "model.name=short", "teacher.precision=fp32"]
    run(*recipe)
    assert worst_error(folder_from("cache", *recipe), model) < 0.005


@pytest.mark.parametrize("declared", [True, False])
def test_a_long_prompt_does_not_change_its_neighbours_under_longrope(cache, monkeypatch, declared):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    settings = tiny.COMMON | tiny.DECODER | {"original_max_position_embeddings": 64, "rope_parameters": rope}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("phi3", **settings)).eval()
    tiny.save(Path("phi"), model)
    if not declared:  # as for a model whose dependence on the batch we have never heard of
        monkeypatch.setattr("stillhouse.models.loading.length_boundary", lambda _: None)
    prompts = [*(prompt[:40] for prompt in PROMPTS[:100]), "a very long prompt " * 12]
    folder = cache(prompts, "teacher.name=phi", "teacher.precision=fp32", "data.max_len=256", "teacher.shard_size=200")
    assert worst_error(folder, model) < 0.005
    assert TargetCache(folder).meta["batching"]["size"] == (None if declared else 1)


def test_named_chat_templates_are_cached_and_fingerprinted(cache, world):
    tiny.save(Path("named"), tiny.model(), tiny.tokenizer({"default": tiny.CHATML, "tool_use": "{{ messages }}"}))
    first = cache(PROMPTS[:20], "teacher.name=named", "teacher.cache=mine")
    assert (first / "tokenizer/additional_chat_templates/tool_use.jinja").is_file()
    Path("named/additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    assert "the teacher's tokenizer" in cache(PROMPTS[:20], "teacher.name=named", "teacher.cache=mine", command=refusal)
