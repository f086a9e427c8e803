import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from harness import column, launch, posix_only, refusal, run

AUTO = {
    "zero_optimization": {
        "stage": 2,
        "offload_optimizer": {"device": "cpu"},
        "reduce_bucket_size": "auto",
        "round_robin_gradients": True,
    },
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupLR",
        "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto"),
    },
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
    "bf16": {"enabled": "auto"},
    **dict.fromkeys(
        ("gradient_clipping", "gradient_accumulation_steps", "train_batch_size", "train_micro_batch_size_per_gpu"),
        "auto",
    ),
}
INLINE = {
    "zero_stage": 2,
    "offload_optimizer_device": "cpu",
    "offload_param_device": "none",
    "gradient_accumulation_steps": 4,
    "gradient_clipping": 1.0,
    "zero3_init_flag": False,
}


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"deepspeed_config": {"deepspeed_config_file": "ds.json"}}, "round_robin_gradients"),
        ({"deepspeed_config": INLINE, "mixed_precision": "bf16"}, "in bf16"),
    ],
    ids=["file", "inline"],
)
@posix_only
def test_users_own_offload_configs_train_as_the_recipe_says_with_no_compiler(world, settings, note, monkeypatch):
    Path("bin").mkdir()
    for compiler in ("c++", "g++", "gcc", "cc", "ninja"):  # so DeepSpeed's CPUAdam cannot be built
        Path("bin", compiler).symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", "extensions")
    Path("ds.json").write_text(json.dumps(AUTO))
    Path("mine.yaml").write_text(
        yaml.safe_dump(
            {
                "compute_environment": "LOCAL_MACHINE",
                "distributed_type": "DEEPSPEED",
                "num_processes": 1,
                "use_cpu": False,
            }
            | settings
        )
    )
    assert note in launch(
        Path("mine.yaml"), world.sft, "train.precision=" + ("auto" if "mixed_precision" in settings else "fp32")
    )
    run(world.sft, "out=plain")
    assert column("run", "loss") == pytest.approx(column("plain", "loss"), rel=5e-3)


@pytest.mark.parametrize(
    ("change", "override", "words"),
    [
        ({"gradient_clipping": 0.5}, "seed=0", ["ds.json has gradient_clipping = 0.5", "optim.clip = 1.0"]),
        (
            {"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}},
            "seed=0",
            ["optimizer.params.lr = 0.1", "optim.lr = 0.003"],
        ),
        ({"fp16": {"enabled": True}}, "seed=0", ["fp16.enabled in ds.json", "train.precision"]),
        ({"zero_optimization": {"stage": 3}}, "seed=0", ["ZeRO-3"]),
        ({}, "optim.name=muon", ["muon", "ZeRO-2 flattens"]),
    ],
)
def test_contradictions_are_refused_naming_both_places(world, monkeypatch, change, override, words):
    Path("ds.json").write_text(json.dumps(AUTO | change))
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", "ds.json")
    message = refusal(world.sft, override)
    assert all(word in message for word in words), message


def test_fsdp_is_refused(world, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    assert "FSDP" in refusal(world.sft)
