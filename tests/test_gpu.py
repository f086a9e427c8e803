"""What only a GPU can show."""

from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tiny
from harness import assert_identical, column, launch_many, run, summary
from stillhouse import bundled
from stillhouse.models import causal

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("config", ["single_gpu", "multi_gpu", "zero2", "zero2_offload"])
def test_every_task_follows_the_cpu_and_resumes_exactly(world, config):
    tasks = ("distill_hidden", "distill_logits", "sft", "pretrain")
    common = ["train.steps=12", "train.deterministic=true", "train.precision=fp16", "train.loss_scale=128"]
    commands = {task: [getattr(world, task), *common] for task in tasks}
    begun = {
        f"{task} begun": [*command, f"out={task}/resumed", "train.stop_at=6"] for task, command in commands.items()
    }
    launch_many(config, begun | {task: [*command, f"out={task}/unbroken"] for task, command in commands.items()})
    launch_many(config, {task: [*command, f"out={task}/resumed"] for task, command in commands.items()})
    for task in tasks:
        assert_identical(f"{task}/unbroken", f"{task}/resumed")
    run(world.sft, "train.steps=12", "out=cpu")
    assert column("sft/unbroken", "loss") == pytest.approx(column("cpu", "loss"), rel=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_attention_never_needs_the_math_kernel(dtype):
    model = tiny.model("qwen3", head_dim=64).to("cuda", dtype)
    assert causal.enable_packing(model) is None
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        causal.hidden_states(model, [torch.arange(n) for n in (200, 150, 9)], packed=True).sum().backward()
    assert model.model.layers[0].self_attn.k_proj.weight.grad.isfinite().all()


def test_the_rtx_2060_recipe_trains_under_a_cap_of_6_gb(world):
    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    }
    tiny.save(
        Path("qwen"),
        tiny.model(
            "qwen3",
            **sizes,
            vocab_size=151_936,
            max_position_embeddings=4096,
            tie_word_embeddings=True,
            initializer_range=0.02,
        ),
    )
    Path("long.txt").write_text(world.text.read_text() * 20)
    settings = ["model.name=qwen", "data.sources=long.txt", "train.steps=3", "train.max_memory=5.5GiB", "out=run"]
    outputs = launch_many("zero2_offload", {"full": [bundled.ROOT / "launch/recipes/rtx2060_full.yaml", *settings]})
    assert "error" not in outputs["full"]
    assert summary("run")["finished"]
