"""What only a GPU can show. This process keeps to the CPU, so runs are launched, and each says where it ran."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import faults
import tiny
from harness import (
    MAIN,
    assert_identical,
    column,
    finish,
    launch_many,
    log,
    planned_peak,
    resolved,
    run,
    start,
    summary,
)
from stillhouse import TargetCache, load_encoder
from stillhouse.engine.checkpoints import Checkpoints
from stillhouse.files import bundled
from stillhouse.models import causal

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CARDS = torch.cuda.device_count()
BACK_ENDS = {
    "single_gpu": "one process",
    "multi_gpu": "DDP",
    "zero2": "ZeRO-2",
    "zero2_offload": "ZeRO-2 with offload",
}
TASKS = ("distill_hidden", "distill_logits", "sft", "pretrain")
MIB = 2**20


def config_file(config):
    """By its path, as the harness's own names hide the cards."""
    return bundled.ROOT / f"accelerate_configs/{config}.yaml"


def on_one_card(config, commands):
    return launch_many(config_file(config), commands, options=["--num_processes", 1])


def assert_ran_on(folder, config, ranks=1):
    hardware = Checkpoints(Path(folder)).all()[-1].info["hardware"]
    assert torch.cuda.get_device_name(0) in hardware["device"]
    assert hardware["back end"] == BACK_ENDS[config]
    assert hardware["ranks"] == ranks


def peak_of(folder):
    return MIB * max(row.get("rank0/peak_memory_mib", 0) for row in log(folder))


@pytest.fixture(scope="module")
def bigger(world, tmp_path_factory):
    """Large enough for activations to outweigh CUDA's own workspaces, with three query heads to a key."""
    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 12, "num_attention_heads": 6}
    model = tiny.save(tmp_path_factory.mktemp("bigger"), tiny.model(**sizes, head_dim=32, initializer_range=0.02))
    steps = ["train.steps=2", "log.every=1", "data.val_size=0"]
    return [
        world.sft,
        f"model.name={model}",
        "train.batch_tokens=4096",
        "train.precision=fp16",
        "train.loss_scale=128",
        *steps,
    ]


@pytest.mark.parametrize("config", BACK_ENDS)
def test_every_task_follows_the_cpu_and_resumes_exactly(world, config):
    if config == "multi_gpu" and CARDS < 2:
        pytest.skip("needs two GPUs")
    common = ["train.steps=12", "train.precision=fp16", "train.loss_scale=1e7"]
    commands = {task: [getattr(world, task), *common] for task in TASKS}
    begun = {
        f"{task} begun": [*command, f"out={task}/resumed", "train.stop_at=6"] for task, command in commands.items()
    }
    unbroken = {task: [*command, f"out={task}/unbroken"] for task, command in commands.items()}
    launch_many(config_file(config), begun | unbroken)
    launch_many(config_file(config), {task: [*command, f"out={task}/resumed"] for task, command in commands.items()})
    for task in TASKS:
        assert_ran_on(f"{task}/resumed", config, 1 if config == "single_gpu" else CARDS)
        assert_identical(f"{task}/unbroken", f"{task}/resumed")
        assert column(f"{task}/resumed", "loss_scale")[0] < 1e7
        assert not any(column(f"{task}/resumed", "skipped"))
        run(getattr(world, task), "train.steps=12", f"out={task}/cpu")
        assert column(f"{task}/unbroken", "loss") == pytest.approx(column(f"{task}/cpu", "loss"), rel=0.02)


@pytest.mark.parametrize("config", ["single_gpu", "zero2_offload"])
def test_the_card_skips_and_clips_the_steps_that_the_cpu_does(world, config):
    recipe = [world.sft, "train.steps=9", "train.batch_tokens=400", "guard.spike_factor=10", "optim.clip=0.5"]
    spoiled = {"nan": {"step": 3, "rank": 0, "factor": "nan"}, "spike": {"step": 7, "rank": 0, "factor": 1000}}
    on_one_card(config, {name: [*recipe, f"out={name}", {"spoiled_example": how}] for name, how in spoiled.items()})
    for name, how in spoiled.items():
        with faults.spoiled_example(**how):
            run(*recipe, f"out=cpu/{name}")
        assert column(name, "skipped") == [step == how["step"] for step in range(1, 10)]
        assert column(name, "clipped") == column(f"cpu/{name}", "clipped")
        assert column(name, "loss")[-1] == pytest.approx(column(f"cpu/{name}", "loss")[-1], rel=1e-3)


def test_an_exported_encoder_runs_on_the_card_without_fetching_kernels(world, monkeypatch):
    run(world.distill_hidden, "adapter.attention_blocks=1")
    monkeypatch.delenv("USE_HUB_KERNELS")
    (found,), (expected,) = (load_encoder("run", device).encode("a fox") for device in ("cuda", "cpu"))
    assert found.is_cuda
    torch.testing.assert_close(found.cpu(), expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("task", ["sft", "distill_hidden"])
def test_a_step_launches_no_more_than_a_plain_loop_and_waits_once(world, monkeypatch, task):
    tiny.save(Path("deep"), tiny.model(num_hidden_layers=30, initializer_range=0.02))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    settings = ["model.name=deep", "train.batch_tokens=512", "train.precision=fp16", "train.loss_scale=128"]
    settings += ["log.every=10", *(["model.lora.rank=4"] if task == "distill_hidden" else [])]
    output = finish(start(config_file("single_gpu"), "-m", "benchmarks.operations", getattr(world, task), *settings))
    found = json.loads(output.splitlines()[-1])
    assert found["device"] == "cuda"
    assert found["ours"]["operations"] <= found["plain"]["operations"]
    assert found["ours"]["attention calls"] == 30
    assert found["ours"]["sorting scatters"] == 0
    assert found["ours"]["waits in an ordinary step"] == 1


@pytest.mark.parametrize("config", ["single_gpu", "zero2_offload"])
def test_the_plan_is_within_5_percent_of_the_peak(world, bigger, config):
    cases = {"full": [], "lora": ["model.lora.rank=8"], "cut": ["train.micro_batch_tokens=2048"]}
    commands = {name: [*bigger, *more, f"out={name}"] for name, more in cases.items()}
    commands["encoder"] = [
        world.distill_hidden,
        *bigger[1:],
        "train.batch_tokens=2048",
        "model.lora.rank=8",
        "out=encoder",
    ]
    commands["unpacked"] = [*commands["encoder"], "train.packing=false", "out=unpacked"]
    outputs = on_one_card(config, commands | {f"plan {name}": ["plan", *command] for name, command in commands.items()})
    for name in commands:
        assert_ran_on(name, config)
        assert planned_peak(outputs[f"plan {name}"]) == pytest.approx(peak_of(name), rel=0.05), name


@pytest.mark.parametrize("config", ["single_gpu", "zero2", "zero2_offload"])
def test_a_micro_batch_that_runs_out_of_memory_shrinks(bigger, config):
    too_little = ["train.max_memory=256MiB", {"optimistic_estimate": {}}]
    output = on_one_card(config, {"shrunk": [*bigger, *too_little]})["shrunk"]
    tokens = resolved("run")["train"]["micro_batch_tokens"]
    assert f"out of memory; going on with micro-batches of {tokens:,}" in output
    on_one_card(config, {"told": [*bigger, f"train.micro_batch_tokens={tokens}", "out=told"]})
    assert_ran_on("run", config)
    assert_identical("told", "run")


@pytest.mark.parametrize("task", ["sft", "distill_hidden"])
def test_offload_starts_and_evaluates_in_less_than_4_bytes_a_parameter(world, task):
    model = tiny.model(hidden_size=512, intermediate_size=4096, num_hidden_layers=16, initializer_range=0.02)
    tiny.save(Path("wide"), model)
    cap = f"train.max_memory={int(3.8 * model.num_parameters())}"
    settings = [
        "model.name=wide",
        "train.precision=fp16",
        "train.steps=1",
        "train.loss_scale=128",
        "data.limit=4",
        "data.val_size=1",
    ]
    settings += (
        ["adapter.train_student=true", "adapter.layers=16", "train.batch_tokens=32"] if task == "distill_hidden" else []
    )
    outputs = on_one_card("zero2_offload", {"train": [getattr(world, task), *settings, cap], "eval": ["eval", "run"]})
    assert "error:" not in outputs["train"] + outputs["eval"], outputs
    assert_ran_on("run", "zero2_offload")
    evaluated = json.loads(Path(f"run/eval-step-{summary('run')['exported_step']:08d}.json").read_text("utf-8"))
    assert evaluated["val"]["loss"] == pytest.approx(summary("run")["val"]["loss"], rel=1e-3)


@pytest.mark.parametrize("config", ["single_gpu", "zero2_offload"])
def test_a_users_own_task_is_made_longer_evaluated_and_exported(world, config):
    Path("halved.py").write_text(
        "import stillhouse\n"
        "class Halved(stillhouse.Sft):\n"
        "    def token_loss(self, logits, targets):\n"
        "        return super().token_loss(logits, targets) / 2\n"
    )
    recipe = [world.sft, "task=halved:Halved", "train.precision=fp16"]
    commands = {
        "short": [*recipe, "train.steps=5"],
        "longer": [*recipe, "train.steps=10"],
        "planned": [*recipe, "train.steps=10", "out=planned"],
        "eval": ["eval", "run", "--trust-remote-code"],
        "export": ["export", "run", "--trust-remote-code"],
    }
    outputs = on_one_card(config, commands)
    assert "error:" not in "".join(outputs.values()), outputs
    assert_ran_on("run", config)
    assert_identical("planned", "run")
    val = json.loads(Path("run/eval-step-00000010.json").read_text("utf-8"))["val"]
    assert val == summary("run")["val"]
    assert val["loss"] == pytest.approx(val["cross_entropy"] / 2)


@pytest.mark.parametrize("memory", ["1GiB", "10KB"], ids=["resident", "streamed"])
def test_a_teacher_that_overflows_fp16_stays_on_the_card(world, memory):
    model = tiny.loud(tiny.model())
    tiny.save(Path("loud"), model)
    command = [world.distill_hidden, "teacher.name=loud", "teacher.precision=fp16", "teacher.cache=targets"]
    on_one_card("single_gpu", {"train": [*command, f"teacher.max_memory={memory}"]})
    assert_ran_on("run", "single_gpu")
    targets = TargetCache("targets")
    assert targets.meta["batching"]["widened"]
    for example in targets:
        expected = model.model(example.ids[None]).last_hidden_state[0]
        assert (example.y.float() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("config", ["single_gpu", "zero2_offload"])
def test_the_doctor_passes(config):
    output = finish(start(config_file(config), MAIN, "doctor"))
    assert f"x cuda, {BACK_ENDS[config]};" in output
    assert "An exact resume costs" in output
    assert "All checks passed" in output


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_attention_never_needs_the_math_kernel(dtype):
    model = tiny.model("qwen3", head_dim=64).to("cuda", dtype)
    assert causal.enable_packing(model) is None
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        causal.hidden_states(model, [torch.arange(n) for n in (200, 150, 9)], packed=True).sum().backward()
    gradient = model.model.layers[0].self_attn.k_proj.weight.grad
    assert gradient.is_cuda
    assert gradient.isfinite().all()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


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
    Path("long.txt").write_text(world.text.read_text("utf-8") * 20, "utf-8")
    settings = ["model.name=qwen", "data.sources=long.txt", "train.max_memory=5.5GiB", "out=run"]
    settings += ["train.steps=2", "train.batch_tokens=4096"]  # two of the recipe's micro-batches reach its peak
    outputs = on_one_card("zero2_offload", {"full": [bundled.ROOT / "launch/recipes/rtx2060_full.yaml", *settings]})
    assert "error" not in outputs["full"]
    assert summary("run")["finished"]
    assert_ran_on("run", "zero2_offload")
