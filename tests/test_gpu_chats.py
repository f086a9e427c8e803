"""The rows that a LoRA trains for untrained tokens, on a GPU. Runs are launched, as this process keeps to the CPU."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from base_models import base_model
from harness import assert_identical, launch_many, summary
from stillhouse.engine.checkpoints import Checkpoints
from stillhouse.files import bundled

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("config", "tied", "more"),
    [("single_gpu", True, []), ("single_gpu", False, ["model.quantize=4bit"]), ("zero2_offload", False, [])],
    ids=["single_gpu", "single_gpu_4bit", "zero2_offload"],
)
def test_a_lora_learns_to_stop_and_resumes_exactly(world, config, tied, more):
    tiny.save(Path("base"), base_model(tie_word_embeddings=tied))
    Path("a.jsonl").write_text('{"prompt": "Who?", "completion": "A fox."}\n')
    model = ["model.name=base", "model.lora.rank=4", "train.precision=fp16", *more]
    data = ["data.sources=a.jsonl", "data.val_size=0", "data.probes.who=Who?", "log.probe_tokens=20"]
    steps = ["train.steps=60", "train.batch_tokens=128", "optim.lr=2e-2", "train.eval_every=0"]
    recipe = [world.sft, *model, *data, *steps]
    commands = {
        "whole": [*recipe, "out=unbroken"],
        "first half": [*recipe, "out=resumed", "train.stop_at=30"],
        "second half": [*recipe, "out=resumed"],
    }
    launch_many(bundled.ROOT / f"accelerate_configs/{config}.yaml", commands, options=["--num_processes", 1])

    assert torch.cuda.get_device_name(0) in Checkpoints(Path("resumed")).all()[-1].info["hardware"]["device"]
    assert summary("resumed")["val"]["probes"] == {"who": "A fox."}
    assert_identical("unbroken", "resumed")
    merged, base = (AutoModelForCausalLM.from_pretrained(folder) for folder in ("resumed/model", "base"))
    assert (merged.lm_head.weight != base.lm_head.weight).any(1).nonzero().flatten().tolist() == [1, 2]
