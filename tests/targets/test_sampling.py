"""`teacher.storage: sampled`."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import tiny
from harness import assert_identical, folder_from, launch, refusal, run, summary
from stillhouse import TargetCache
from stillhouse.models.kernels.distillation import Distillation
from stillhouse.models.kernels.distributions import Exact, Sampled
from stillhouse.targets import sampling
from stillhouse.targets.codec import CODECS

SAMPLED = "teacher.storage=sampled"


def stored(rows):
    parts = CODECS["sampled"].encode(rows, None)
    return CODECS["sampled"].decode(lambda name, some: parts[name][some], slice(None))


def loss_and_gradient(teacher, logits, temperature):
    targets = torch.zeros(len(logits), dtype=torch.long)
    loss = Distillation(targets, lambda _: teacher, "forward_kl", temperature, 0.0, logits.shape[1])
    return [found.mean(0) for found in loss(logits.clone(), slice(None), True)]


@pytest.mark.parametrize(("sharpness", "temperature"), [(0.0, 1), (1.0, 1), (3.0, 2), (6.0, 1), (40.0, 0.7)])
def test_the_expected_loss_and_gradient_are_the_exact_ones(sharpness, temperature):
    generator, repeats = torch.Generator().manual_seed(0), 4000
    theirs, ours = torch.randn(2, 1, 300, generator=generator)
    theirs = theirs * sharpness
    offsets = (torch.arange(repeats, dtype=torch.float64) + 0.5) / repeats  # the one random number, integrated over
    rows = stored(sampling.draw((theirs / temperature).expand(repeats, -1), sampling.TRAINING_DRAWS, offsets))
    sampled = Sampled(*sampling.unpack(rows), temperature)
    loss, gradient = loss_and_gradient(sampled, ours.expand(repeats, -1), temperature)
    exact_loss, exact = loss_and_gradient(Exact(theirs), ours, temperature)
    assert loss.item() == pytest.approx(exact_loss.item(), abs=0.01 * temperature**2)  # the codec rounds log p
    assert (gradient - exact).norm() < 0.01 * exact.norm()

    if sharpness <= 3:  # keeping only as many of the likeliest would fail this test
        cut = theirs.masked_fill(theirs.argsort(descending=True).argsort() >= sampling.TRAINING_DRAWS, -1e4)
        assert (loss_and_gradient(Exact(cut), ours, temperature)[1] - exact).norm() > 0.2 * exact.norm()


def test_the_likeliest_tokens_are_always_kept_with_their_own_probability():
    p = torch.cat([torch.full((996,), 0.2 / 996), torch.tensor([0.4, 0.2, 0.1, 0.1])])
    rows = sampling.draw(
        p.log().expand(50, -1), 13, torch.rand(50, generator=torch.Generator().manual_seed(0)).double()
    )
    log_p, log_chance, ids = sampling.unpack(stored(rows))
    assert (ids[:, -4:] == torch.arange(996, 1000)).all()
    assert (ids.diff() > 0).all()
    weights = torch.cat([torch.full((9,), 0.2 / 9), p[-4:]])
    assert torch.allclose((log_p - log_chance).exp(), weights.expand(50, -1), rtol=0.004)


def test_the_codec_keeps_the_largest_id_and_the_least_probability():
    rows = torch.tensor([[0.0, -30.0, 2**20 - 1, 0, -30.0]])
    assert torch.allclose(stored(rows), rows, rtol=1e-6)


@pytest.mark.parametrize("width", [32, 512])
def test_a_token_takes_at_most_64_bytes_and_there_is_no_head(world, width):
    tiny.save(Path("teacher"), tiny.model(hidden_size=width, num_hidden_layers=1))
    text = [f"data.sources={world.text}", "distill.data=text", "data.val_size=0", "data.val_tokens=0"]
    recipe = [
        world.distill_logits,
        "teacher.name=teacher",
        "teacher.shard_size=null",
        "cache_dir=cache",
        SAMPLED,
        *text,
    ]
    folder = folder_from("cache", *recipe)
    per_cache = {"meta.json", "plan.json"}
    sizes = {
        file.name: file.stat().st_size for file in folder.iterdir() if file.is_file() and file.name not in per_cache
    }
    assert "head.safetensors" not in sizes
    assert sum(sizes.values()) <= 64 * TargetCache(folder).meta["tokens"]


@pytest.mark.parametrize("temperature", [1, 2])
def test_validation_gives_the_figures_of_the_exact_cache(world, temperature):
    recipe = [world.distill_logits, f"distill.temperature={temperature}", "teacher.precision=fp32"]
    run(*recipe, "out=exact")
    run(*recipe, SAMPLED, "out=sampled")
    exact, sampled = summary("exact"), summary("sampled")
    for name in ("loss", "kl", "cross_entropy"):
        assert sampled["val_at_start"][name] == pytest.approx(exact["val_at_start"][name], rel=0.003)
    assert sampled["val"]["kl"] < sampled["val_at_start"]["kl"]

    # So does a file that is scored afterwards.
    Path("more.jsonl").write_text('{"prompt": "Who?", "completion": "A fox in the snow."}\n')
    run("eval", "sampled", "data.validation=more.jsonl")
    caches = [TargetCache(folder) for folder in (world.folder / "cache").glob("targets-*")]
    scored = [c for c in caches if c.meta["identity"].get("data.whole") and "distill.temperature" in c.meta["identity"]]
    assert {cache[0].y.shape[1] for cache in scored} == {2 * tiny.VOCABULARY + 1}


def test_a_large_vocabulary_is_scored_closely():
    generator = torch.Generator().manual_seed(0)
    theirs = 3 * torch.randn(200, 50_000, generator=generator)
    ours = theirs + torch.randn(200, 50_000, generator=generator)
    rows = sampling.draw(theirs, sampling.SCORING_DRAWS, torch.rand(200, generator=generator).double())
    found = loss_and_gradient(Sampled(*sampling.unpack(rows), 1), ours, 1)[0]
    assert found.item() == pytest.approx(loss_and_gradient(Exact(theirs), ours, 1)[0].item(), rel=0.01)


def test_ranks_and_reruns_draw_alike_and_a_grown_cache_keeps_its_draws(world):
    recipe = [world.distill_logits, SAMPLED]
    alone = TargetCache(folder_from("cache", *recipe, "cache_dir=alone"))
    launch("ddp2", "cache", *recipe, "cache_dir=ranks")
    shared = TargetCache(folder_from("cache", *recipe, "cache_dir=ranks"))
    assert all(torch.equal(one.y, other.y) for one, other in zip(alone, shared, strict=True))

    Path("more.jsonl").write_text(
        world.chats.read_text("utf-8") + '{"prompt": "Who?", "completion": "A fox."}\n', "utf-8"
    )
    output = run("cache", *recipe, "cache_dir=alone", "data.sources=more.jsonl")
    assert " 1 new" in output or " 2 new" in output  # the new chat may push another out of the validation set
    assert " 0 examples reused" in run("cache", *recipe, "cache_dir=alone", "distill.temperature=2")


def test_the_cache_alone_trains_at_its_temperature_and_refuses_what_it_cannot_serve(world):
    recipe = [world.distill_logits, SAMPLED, "distill.temperature=2"]
    run(*recipe, "out=whole")
    shutil.copytree(folder_from("cache", *recipe), "moved")
    alone = [world.distill_logits, "teacher={cache: moved}", "teacher.name=null", "data.sources=[]"]
    run(*alone, "out=resumed", "train.stop_at=2")
    run(*alone, "out=resumed")
    assert_identical("whole", "resumed")
    assert "drawn at distill.temperature=2" in refusal(*alone, "distill.temperature=3")
    assert "use forward_kl" in refusal(*alone, "distill.divergence=jsd")
    assert "use forward_kl" in refusal("cache", *recipe, "distill.divergence=reverse_kl")
    assert "no place" in refusal("cache", *recipe, "--to-pt", "pt")
    assert "head" not in json.loads(Path("moved/meta.json").read_text("utf-8"))


def test_plan_gives_the_disk_of_each_storage(world):
    output = run("plan", world.distill_logits, "cache_dir=cache")
    line = next(line for line in output.splitlines() if "By teacher.storage" in line)
    assert [part.split()[-1] for part in line.split(", ")[1:]] == ["bf16", "int8", "sampled"]
