"""`teacher.weights`: one file's targets against those of the same weights in a folder."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import one_files
import tiny
import tiny_pipelines
from harness import folder_from, refusal, run, summary
from stillhouse.corpus.examples import Example
from stillhouse.errors import UserError
from stillhouse.recipe import schema
from stillhouse.targets.teacher import Teacher
from tracing import TensorPeak

CPU, IDS = torch.device("cpu"), torch.arange(3, 20)
GEMMA_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def gemma3_with_vision():
    config = transformers.Gemma3Config(text_config=tiny.config("gemma3_text").to_dict(), vision_config=GEMMA_VISION)
    return transformers.Gemma3ForConditionalGeneration(config)


# Each network, the prefix of its text tower's names there and in ComfyUI's files, and llama.cpp's name for it.
NETWORKS = {
    "t5": (partial(tiny_pipelines.encoder, "t5"), "", "", "t5encoder"),
    "umt5": (partial(tiny_pipelines.encoder, "umt5"), "", "", "t5encoder"),
    "qwen3": (partial(tiny_pipelines.encoder, "qwen3"), "", "model.", "qwen3"),
    "qwen2.5vl": (partial(tiny_pipelines.encoder, "qwen2.5vl"), "model.language_model.", "model.", "qwen2vl"),
    "gemma2": (partial(tiny_pipelines.encoder, "gemma2"), "", "model.", "gemma2"),
    "gemma3": (gemma3_with_vision, "model.language_model.", "model.", "gemma3"),
}
WAYS = {
    "bf16": one_files.plain,
    "fp8": one_files.fp8,
    **{f"scaled, {how}": partial(one_files.scaled, spelling=how) for how in ("older", "newer", "in the metadata")},
    "in a checkpoint": one_files.in_a_checkpoint,
    "gguf": one_files.as_gguf,
}


def made(family):
    """Saves its config alone. Returns it, and its text tower's weights under ComfyUI's names."""
    make, ours, theirs, _ = NETWORKS[family]
    network = make()
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)  # so that no two norms or biases are alike
    network.config.save_pretrained("config")
    own = {name: weight.data for name, weight in network.named_parameters() if name.startswith(ours)}
    return network, {theirs + name.removeprefix(ours): weight for name, weight in own.items()}


def targets_of(name, weights=None, precision="fp32", layers=(-1, 1)):
    spec = schema.Teacher(name=name, weights=weights, max_memory=1)
    teacher = Teacher(Path(name), spec, precision, CPU, None, layers)
    example = Example(IDS, "a test", torch.ones(len(IDS)) if teacher.logits else None)
    return teacher.targets([example], teacher.batching())[0]["y"]


def refused(weights, **options):
    with pytest.raises(UserError) as caught:
        targets_of("config", weights, **options)
    return str(caught.value)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", NETWORKS)
def test_its_targets_are_those_of_the_same_weights_in_a_folder(family, way):
    (network, weights), (_, ours, theirs, architecture) = made(family), NETWORKS[family]
    file, options = ("one.gguf", {"architecture": architecture}) if way == "gguf" else ("one.safetensors", {})
    for name, weight in WAYS[way](file, weights, **options).items():
        network.get_parameter(ours + name.removeprefix(theirs)).data = weight
    network.save_pretrained("folder")
    for precision in ("fp32", "fp16"):
        assert torch.equal(targets_of("config", file, precision), targets_of("folder", None, precision))


def test_a_llama_in_a_gguf_has_its_rows_put_back_and_its_head_read():
    (network := tiny.model("llama", tie_word_embeddings=False)).save_pretrained("folder")
    weights = dict(network.state_dict())
    for name in (name for name in weights if "q_proj" in name or "k_proj" in name):
        first_halves, second_halves = weights[name].view(-1, 2, 4, 32).unbind(1)
        weights[name] = torch.stack([first_halves, second_halves], 2).view(-1, 32)
    one_files.as_gguf("one.gguf", weights, "llama", one_files.KINDS.F32)
    network.config.save_pretrained("config")
    teacher = Teacher(
        Path("config"), schema.Teacher(name="config", weights="one.gguf"), "fp32", CPU, None, ["head_input"]
    )
    states = targets_of("config", "one.gguf", layers=["head_input"])
    torch.testing.assert_close(teacher.head().logits(states), network(IDS[None, :-1]).logits[0].detach())


def test_gemma_3s_embedding_may_end_with_its_tokenizer():
    _, weights = made("gemma3")
    one_files.as_gguf("whole.gguf", weights, "gemma3")
    one_files.as_gguf(
        "cut.gguf", weights | {"model.embed_tokens.weight": weights["model.embed_tokens.weight"][:-64]}, "gemma3"
    )
    assert torch.equal(targets_of("config", "cut.gguf"), targets_of("config", "whole.gguf"))


@pytest.mark.parametrize("way", ["fp8", "scaled, older", "gguf"])
def test_it_is_never_whole_in_memory(way):
    network = tiny.model("qwen3", num_hidden_layers=24, hidden_size=64, intermediate_size=512)
    network.config.save_pretrained("config")
    file, options = ("one.gguf", {"architecture": "qwen3"}) if way == "gguf" else ("one.safetensors", {})
    WAYS[way](file, network.state_dict(), **options)
    with TensorPeak() as peak:
        targets_of("config", file)
    assert peak.peak < network.num_parameters()  # a quarter of its size in fp32


@pytest.mark.parametrize("spelling", ["newer", "in the metadata"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "int8_tensorwise"])
def test_an_unknown_quantization_is_refused_by_name(format, spelling):
    one_files.scaled("one.safetensors", made("t5")[1], spelling, format=format)
    assert f"is quantized as {format}" in refused("one.safetensors")


@pytest.mark.parametrize(
    ("dtype", "beside", "said"),
    [
        (torch.uint8, "weight.quant_state.bitsandbytes__nf4", "bitsandbytes__nf4"),
        (one_files.FP8, "weight_scale_inv", "several scales"),
        (one_files.FP8, "weight_scale", "several scales"),
        (one_files.FP8, "pre_quant_scale", "pre_quant_scale"),
    ],
)
def test_a_quantization_that_does_not_name_itself_is_refused_too(dtype, beside, said):
    weights, layer = made("qwen3")[1], "model.layers.1.mlp.up_proj"
    weights |= {f"{layer}.weight": weights[f"{layer}.weight"].to(dtype), f"{layer}.{beside}": torch.ones(2, 2)}
    save_file(weights, "one.safetensors")
    assert said in refused("one.safetensors")


@pytest.mark.parametrize(
    ("teacher", "other", "said"),
    [
        ("t5", "qwen3", "a t5 of 3 layers and width 32: it has weights whose names begin with model.layers"),
        ("t5", "umt5", "it has encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight, and the teacher"),
        ("umt5", "t5", "it lacks 2 of the teacher's weights"),
        ("qwen3", "qwen2.5vl", "such as layers.0.self_attn.q_norm.weight"),
        ("gemma2", "gemma3", "it lacks 11 of the teacher's weights"),
    ],
)
def test_a_file_of_another_model_is_refused(teacher, other, said):
    weights = made(other)[1]
    one_files.plain("one.safetensors", weights)
    one_files.as_gguf("one.gguf", weights, NETWORKS[other][3])
    made(teacher)
    assert said in refused("one.safetensors")
    assert f"a GGUF of the architecture {NETWORKS[other][3]}" in refused("one.gguf")


def test_another_size_of_the_same_model_is_refused():
    made("qwen3")
    one_files.plain("wider.safetensors", tiny.model("qwen3", hidden_size=64).state_dict())
    one_files.plain("deeper.safetensors", deeper := tiny.model("qwen3", num_hidden_layers=4).state_dict())
    one_files.as_gguf("deeper.gguf", deeper, "qwen3")
    assert "its embed_tokens.weight is [448, 64], and the teacher's is [448, 32]" in refused("wider.safetensors")
    assert "it has layers.3." in refused("deeper.safetensors")
    assert "it has blk.3." in refused("deeper.gguf")


def test_two_models_that_fit_are_not_guessed_between():
    weights = made("t5")[1]
    one_files.plain("two.safetensors", {f"{which}.{name}": x for which in "ab" for name, x in weights.items()})
    assert "several models that fit, under a. and b." in refused("two.safetensors")


@pytest.mark.parametrize("file", ["one.safetensors", "one.gguf"])
@pytest.mark.parametrize("share", [0, 0.001, 0.9])
def test_a_download_that_stopped_is_refused(file, share):
    weights = made("t5")[1]
    one_files.plain("one.safetensors", weights)
    one_files.as_gguf("one.gguf", weights, "t5encoder")
    content = Path(file).read_bytes()
    Path(file).write_bytes(content[: int(share * len(content))])
    assert "was not downloaded whole" in refused(file)


@pytest.fixture
def in_one_file(world):
    shutil.copytree(world.teacher, "teacher")
    Path("teacher/model.safetensors").rename("one.safetensors")
    return ["teacher.name=teacher", "teacher.weights=one.safetensors", "cache_dir=cache"]


@pytest.mark.parametrize("task", ["distill_hidden", "distill_logits"])
def test_a_run_is_the_same_as_from_the_folder(task, world, in_one_file):
    more = ["adapter.token_embeddings=8"] if task == "distill_hidden" else []
    run(getattr(world, task), *in_one_file, *more, "out=file")
    run(getattr(world, task), *more, "out=folder", "cache_dir=of_the_folder")
    assert summary("file")["val"] == summary("folder")["val"]


def test_its_cache_follows_the_files_content_and_outlives_it(world, in_one_file):
    first = folder_from("cache", world.distill_hidden, *in_one_file)
    Path("one.safetensors").rename("moved.safetensors")
    assert folder_from("cache", world.distill_hidden, *in_one_file) == first
    assert folder_from("cache", world.distill_hidden, *in_one_file, "teacher.weights=moved.safetensors") == first
    assert "there is no file typo.gguf" in refusal(
        "cache", world.distill_hidden, *in_one_file, "teacher.weights=typo.gguf"
    )
    one_files.fp8("one.safetensors", load_file("moved.safetensors"))
    assert folder_from("cache", world.distill_hidden, *in_one_file) != first


def test_the_wrong_file_is_refused_before_anything_is_written(world, in_one_file):
    one_files.plain("one.safetensors", made("t5")[1])
    assert "cannot be the teacher" in refusal(world.distill_hidden, *in_one_file)
    assert not Path("cache").exists()


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["teacher.name=one.safetensors"], "make it teacher.weights"),
        (["teacher.weights=teacher"], "one .safetensors or .gguf file"),
        (["teacher.name=null"], "teacher.pipeline or teacher.name"),
        (["teacher.quantize=4bit"], "remove teacher.quantize"),
        (["downstream.steps=1"], "downstream=null"),
    ],
)
def test_a_recipe_that_cannot_work_names_the_way_out(overrides, said, world, in_one_file):
    assert said in refusal(world.distill_hidden, *in_one_file, *overrides)
