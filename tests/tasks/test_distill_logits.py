import json
from pathlib import Path

import pytest
import torch.nn.functional as F
from torch.distributions import Categorical, kl_divergence

import tiny
from harness import column, opened_task, refusal, run, summary
from stillhouse.corpus.examples import read_all


def kl(p, q):
    return kl_divergence(Categorical(p), Categorical(q))


DIVERGENCES = {
    "forward_kl": kl,
    "reverse_kl": lambda p, q: kl(q, p),
    "jsd": lambda p, q: (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2,
}


@pytest.mark.parametrize(
    ("family", "rows", "divergence", "temperature", "mix"),
    [
        ("llama", 448, "forward_kl", 1, 0),
        ("gemma2", 512, "reverse_kl", 2, 0),
        ("phi", 448, "jsd", 0.7, 0.25),
        ("granite", 460, "forward_kl", 2, 0.5),
    ],
)
@pytest.mark.parametrize("student_rows", [448, 480])
def test_loss_and_gradients_equal_a_live_teachers(world, family, rows, divergence, temperature, mix, student_rows):
    teacher, plain = tiny.model(family, seed=1, vocab_size=rows), tiny.model(vocab_size=student_rows)
    if family == "phi":
        teacher.lm_head.bias.data.normal_()
    tiny.save(Path("teacher"), teacher)
    tiny.save(Path("student"), plain)
    turns = [
        {"role": "user", "content": "Why?", "weight": 0.25},
        {"role": "assistant", "content": "The mill stood by the river."},
    ]
    Path("a.jsonl").write_text(json.dumps({"messages": turns}) + '\n{"text": "A fox in the snow."}\n')
    settings = [
        "teacher.name=teacher",
        "teacher.precision=fp32",
        "model.name=student",
        "data.sources=a.jsonl",
        "data.val_size=0",
    ]
    loss_settings = f"distill={{divergence: {divergence}, temperature: {temperature}, ce_weight: {mix}}}"
    task = opened_task(world.distill_logits, *settings, loss_settings)
    examples = read_all(task.corpus.splits["train"])
    assert [len(e.y) for e in examples] == [e.weights.count_nonzero() for e in examples]
    task.build()
    loss = task.module(task.collate(examples)).loss
    loss.backward()

    expected = 0
    for e in examples:
        theirs, ours = teacher(e.ids[None]).logits[0, :-1].detach(), plain(e.ids[None]).logits[0, :-1]
        soft = DIVERGENCES[divergence](
            *((x[:, : min(rows, student_rows)] / temperature).softmax(1) for x in (theirs, ours))
        )
        expected += (
            (1 - mix) * temperature**2 * soft + mix * F.cross_entropy(ours, e.ids[1:], reduction="none")
        ) @ e.weights[1:]
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=0.002)
    for ours, theirs in zip(task.module.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 0.01 * theirs.grad.norm()


@pytest.mark.parametrize("data", ["chats", "text"])
def test_a_model_distilled_from_itself_starts_at_zero(world, data):
    source = world.chats if data == "chats" else world.text
    run(
        world.distill_logits,
        f"teacher.name={world.student}",
        "teacher.precision=fp32",
        f"distill.data={data}",
        f"data.sources={source}",
    )
    start = summary("run")["val_at_start"]
    assert max(column("run", "loss")[0], start["kl"]) < 1e-5
    assert start["top1"] > 0.97
    assert start["cross_entropy"] > 5


def test_an_offloaded_teacher_gives_the_same_loss(world):
    run(world.distill_logits, "cache_dir=resident", "out=resident")
    run(world.distill_logits, "cache_dir=offloaded", "teacher.max_memory=100KB")
    assert column("run", "loss") == pytest.approx(column("resident", "loss"), rel=1e-3)


def test_a_trimmed_student_learns_from_the_whole_teachers_cache(world):
    Path("few.jsonl").write_text("".join(world.chats.read_text("utf-8").splitlines(True)[:4]), "utf-8")
    recipe = [world.distill_logits, f"teacher.name={world.student}", "teacher.precision=fp32", "data.val_size=1"]
    run("trim-vocab", *recipe, "data.sources=few.jsonl", "--to", "trimmed")
    run(*recipe, "data.sources=few.jsonl", "model.name=trimmed")
    assert column("run", "loss")[0] < 1e-5
    assert len(tiny.transformers.AutoTokenizer.from_pretrained("run/model")) < tiny.VOCABULARY
    assert "the trimmed student lacks the token" in refusal(*recipe, "model.name=trimmed", "out=other")


def test_the_cache_alone_is_enough_even_for_a_student_from_scratch(world):
    run("cache", world.distill_logits, "teacher.cache=mine")
    config = {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2}
    Path("alone.yaml").write_text(
        json.dumps({"task": "distill_logits", "model": {"config": config}, "teacher": {"cache": "mine"}})
    )
    run("alone.yaml", "train.batch_tokens=256", "log.wandb.mode=disabled")
    assert summary("runs/alone")["val"]["kl"] < summary("runs/alone")["val_at_start"]["kl"]
