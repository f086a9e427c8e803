"""A growing cache, a validation set and a pipeline's encoder, on a GPU."""

import json
from pathlib import Path

import diffusers
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
import tiny_pipelines
from harness import assert_identical, column, folder_from, run, summary
from stillhouse import TargetCache, load_encoder
from stillhouse.files import bundled
from test_gpu import on_one_card
from tiny_pipelines import write_recipe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
FP16 = ["teacher.precision=fp16", "train.precision=fp16", "train.loss_scale=128"]


def test_a_cache_grows_on_the_card_and_a_file_is_scored_there(world):
    Path("more.txt").write_text(world.prompts.read_text("utf-8") + "one more prompt\n", "utf-8")
    Path("held.txt").write_text("a held-out prompt\nand another\n")
    recipe = [world.distill_hidden, "cache_dir=cache", *FP16]
    commands = {
        "first": ["cache", *recipe],
        "grown": [*recipe, "data.sources=more.txt"],
        "eval": ["eval", "run", "data.validation=held.txt"],
    }
    outputs = on_one_card("single_gpu", commands)
    assert "60 examples reused, 1 new" in outputs["grown"]
    assert TargetCache(outputs["first"].splitlines()[-1]).meta["teacher_mode"] == "fp16"
    result = json.loads(Path(outputs["eval"].splitlines()[-1]).read_text("utf-8"))
    assert result["val"]["r2"] == pytest.approx(result["val_at_start"]["r2"], abs=0.05)


@pytest.mark.parametrize(
    ("family", "component", "config", "more"),
    [
        ("StableDiffusionXL", "text_encoder_2", "zero2_offload", ["model.lora.rank=2", "adapter.attention_blocks=1"]),
        ("QwenImage", "text_encoder", "single_gpu", ["teacher.max_memory=100KB"]),
    ],
)
def test_a_pipelines_encoder_follows_the_cpu_and_resumes_exactly(family, component, config, more):
    pipeline = tiny_pipelines.save_text_parts("pipe", family)
    recipe = [write_recipe(Path(), pipeline, tiny_pipelines.components(family)[component], component=component), *more]
    commands = {"unbroken": ["out=unbroken"], "begun": ["out=resumed", "train.stop_at=2"], "resumed": ["out=resumed"]}
    outputs = on_one_card(config, {name: [*recipe, *FP16, *own] for name, own in commands.items()})
    assert "Proof:" in outputs["unbroken"]
    assert torch.cuda.get_device_name(0) in outputs["unbroken"]
    assert_identical("unbroken", "resumed")
    run(*recipe, "out=cpu")
    assert summary("unbroken")["val"]["r2"] == pytest.approx(summary("cpu")["val"]["r2"], abs=0.02)


@pytest.mark.parametrize("move", ["to", "enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_the_export_encodes_on_the_card_in_fp16_however_the_pipeline_gets_there(move):
    folder, short = tiny_pipelines.save_whole_flux("pipe"), {"max_sequence_length": 48}
    run(write_recipe(Path(), folder, "t5", pipeline_args=short), "adapter.attention_blocks=1")

    def swapped(dtype):
        encoder = load_encoder("run", dtype=dtype)
        return diffusers.DiffusionPipeline.from_pretrained(folder, text_encoder_2=encoder, dtype=dtype)

    pipe = swapped(torch.float16)
    pipe.to("cuda") if move == "to" else getattr(pipe, move)(device="cuda")
    with torch.no_grad():
        found, wanted = (each.encode_prompt("a fox", **short)[0] for each in (pipe, swapped(torch.float32)))
    assert found.is_cuda
    assert (found.float().cpu() - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("config", ["single_gpu", "zero2_offload"])
def test_another_tokenizers_student_trains_through_a_decoder_and_resumes_exactly(world, config):
    tiny.save(Path("t5"), tiny.sequence_to_sequence())
    tiny.save(Path("other"), tiny.model("bert"), tiny.word_piece_tokenizer())
    recipe = [world.distill_hidden, "teacher.name=t5", "model.name=other", "downstream.steps=3"]
    commands = {"unbroken": ["out=unbroken"], "begun": ["out=resumed", "train.stop_at=2"], "resumed": ["out=resumed"]}
    commands = {name: [*recipe, *FP16, *own] for name, own in commands.items()}
    outputs = on_one_card(config, commands | {"eval": ["eval", "unbroken"]})
    assert_identical("unbroken", "resumed")
    run(*recipe, "out=cpu")
    found, wanted = (
        json.loads(Path(o.splitlines()[-1]).read_text("utf-8")) for o in (outputs["eval"], run("eval", "cpu"))
    )
    assert found["val"]["downstream"]["kl"] == pytest.approx(wanted["val"]["downstream"]["kl"], rel=0.05)
    assert found["val"]["by_frequency"].keys() == wanted["val"]["by_frequency"].keys()
    assert load_encoder("unbroken", "cuda", torch.float16).encode("a fox")[0].is_cuda


@pytest.mark.parametrize("config", ["single_gpu", "zero2_offload"])
def test_a_t5_student_trains_in_fp16_as_it_does_in_fp32(world, config):
    tiny.save(Path("loud"), tiny.loud_t5())
    recipe = [world.distill_hidden, "model.name=loud", "model.lora.rank=2"]
    on_one_card(config, {"train": [*recipe, *FP16]})
    run(*recipe, "out=cpu")
    assert column("run", "loss") == pytest.approx(column("cpu", "loss"), rel=0.1)  # the adapter's dropout differs


@pytest.mark.parametrize(("family", "padding"), [("bert", "none"), ("llama", "masked")])
def test_a_student_whose_texts_share_rows_follows_the_cpu(world, family, padding):
    tiny.save(Path("student"), tiny.model(family))
    recipe = [world.distill_hidden, "model.name=student", "model.lora.rank=2", f"teacher.padding={padding}"]
    on_one_card("single_gpu", {"train": [*recipe, "adapter.dropout=0", *FP16]})
    run(*recipe, "adapter.dropout=0", "train.packing=false", "out=cpu")
    assert column("run", "loss") == pytest.approx(column("cpu", "loss"), rel=0.02)


def test_the_printed_lines_work_on_the_card_for_a_student_that_overflows_fp16():
    recipe = write_recipe(Path(), tiny_pipelines.save_text_parts("pipe", "ZImage"), "qwen3")
    tiny.loud(AutoModelForCausalLM.from_pretrained("student")).save_pretrained("student")
    lora = ["model.lora.rank=2", "train.precision=fp32", "out=lora"]
    outputs = on_one_card("single_gpu", {"run": [recipe, *FP16], "lora": [recipe, *FP16, *lora]})
    for out, output in outputs.items():
        assert "dtype=torch.bfloat16" in output
        assert load_encoder(out, "cuda", torch.bfloat16).encode("a fox")[0].isfinite().all()
        with pytest.raises(OverflowError, match="bfloat16"):
            load_encoder(out, "cuda", torch.float16).encode("a fox")


def test_the_bundled_pipeline_recipe_trains_its_student_in_fp16_unless_told_not_to(world):
    tiny_pipelines.save_text_parts("pipe", "ZImage")
    tiny_pipelines.student("student", "qwen3")
    recipe = [bundled.ROOT / "launch/recipes/pipeline.yaml", "teacher.pipeline=pipe", "model.name=student"]
    recipe += [f"data.sources={world.prompts}", "data.limit=40", "train.steps=4", "adapter.width=16"]
    recipe += ["log.wandb.mode=disabled", *FP16]
    on_one_card("single_gpu", {"lora": [*recipe, "out=lora"], "frozen": [*recipe, "model.lora=null", "out=frozen"]})
    original = AutoModelForCausalLM.from_pretrained("student").model.layers[0].mlp.up_proj.weight
    lora, frozen = (load_encoder(out).student.layers[0].mlp.up_proj.weight for out in ("lora", "frozen"))
    assert (lora - original).norm() > 5 * (frozen - original).norm()  # a frozen one may be rounded to fp16


def test_a_denoiser_trains_and_judges_on_the_card():
    recipe = write_recipe(Path(), tiny_pipelines.save_whole_sdxl("pipe"), "clip+")
    downstream = "downstream={steps: 2, prompts: 2, sampling: {num_inference_steps: 2, height: 16, width: 16}}"
    settings = [downstream, "train.batch_tokens=160", "data.probes.kite=a kite"]
    outputs = on_one_card("single_gpu", {"train": [recipe, *FP16, *settings], "eval": ["eval", "run"]})
    result = Path(outputs["eval"].splitlines()[-1])
    assert result.with_suffix(".png").is_file()
    run(recipe, *settings, "out=cpu")
    found, wanted = (
        json.loads(path.read_text("utf-8"))["val"]["downstream"] for path in (result, folder_from("eval", "cpu"))
    )
    assert found["error"] == pytest.approx(wanted["error"], rel=0.1)
    assert found["mean_predictor"] == pytest.approx(wanted["mean_predictor"], rel=0.1)


def test_the_demo_decodes_its_probes_on_the_card(world):
    tiny.save(Path("t5"), tiny.sequence_to_sequence())
    on_one_card("single_gpu", {"train": [world.distill_hidden, *FP16, "teacher.name=t5", "log.decode_probes=true"]})
    assert summary("run")["val"]["decoded"]["fox"].keys() == {"prompt", "teacher", "student"}


def test_a_model_with_our_own_bpe_is_exported_from_the_card_with_its_bos(world):
    on_one_card("single_gpu", {"train": [world.pretrain, *FP16, "model.tokenizer=null", "model.bpe_size=400"]})
    words = AutoTokenizer.from_pretrained("run/model")
    assert words.decode(words("Once").input_ids) == "<|bos|>Once"


@pytest.mark.parametrize("config", ["single_gpu", "zero2_offload"])
def test_a_spoiled_encoder_is_exported_from_its_start_with_the_card_free(world, config):
    recipe = [world.distill_hidden, *FP16, "model.lora.rank=2", "optim.lr=0.1", "train.steps=6", "adapter.width=4096"]
    output = on_one_card(config, {"train": [*recipe, {"card_reported_at_export": {}}]})["train"]
    assert summary("run")["exported_step"] == 0
    assert summary("run")["val"] == summary("run")["val_at_start"]
    assert "0 trained tensors are on the card" in output.splitlines()


def test_a_denoiser_that_is_stored_in_bf16_is_run_and_named_so_after_training_in_fp16():
    whole = diffusers.DiffusionPipeline.from_pretrained(tiny_pipelines.save_whole_sdxl("whole"), dtype=torch.bfloat16)
    whole.save_pretrained("pipe")
    downstream = "downstream={steps: 2, sampling: {num_inference_steps: 2, height: 16, width: 16}}"
    recipe = [write_recipe(Path(), "pipe", "clip+"), *FP16, downstream, "train.batch_tokens=160"]
    assert on_one_card("single_gpu", {"train": recipe})["train"].count("dtype=torch.bfloat16") == 2
    assert not any(column("run", "skipped"))


def test_a_cache_that_shrinks_and_is_carried_trains_on_the_card(world):
    Path("fewer.txt").write_text("".join(world.prompts.read_text("utf-8").splitlines(True)[::2]), "utf-8")
    recipe = [world.distill_hidden, "cache_dir=cache", *FP16]
    commands = {
        "whole": ["cache", *recipe],
        "fewer": ["cache", *recipe, "data.sources=fewer.txt", "teacher.cache=carried"],
        "train": [*recipe, "teacher={cache: carried}", "data={}", "cache_dir=home"],
        "export": ["export", "run", "--to", "again"],
    }
    outputs = on_one_card("single_gpu", commands)
    carried = TargetCache("carried")
    assert "0 new" in outputs["fewer"]
    assert sum(file["examples"] for file in carried.meta["files"]) == len(carried)
    (on_the_card,), (on_the_cpu,) = (load_encoder("again", device).encode("a fox") for device in ("cuda", "cpu"))
    torch.testing.assert_close(on_the_card.cpu(), on_the_cpu, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("config", ["single_gpu", "zero2_offload"])
def test_a_t5_students_layers_train_on_the_bundled_prompts_at_many_lengths_and_resume_exactly(config):
    short = {"max_sequence_length": 32}
    recipe = [write_recipe(Path(), tiny_pipelines.save_text_parts("pipe", "Flux"), "t5", pipeline_args=short)]
    recipe += ["data.bundled_prompts=auto", "data.limit=30", "adapter.train_student=layers", "adapter.dropout=0"]
    commands = {"unbroken": ["out=unbroken"], "begun": ["out=resumed", "train.stop_at=2"], "resumed": ["out=resumed"]}
    on_one_card(config, {name: [*recipe, *FP16, *own] for name, own in commands.items()})
    assert_identical("unbroken", "resumed")
    run(*recipe, "out=cpu")
    assert summary("unbroken")["val"]["bundled"] == pytest.approx(summary("cpu")["val"]["bundled"], abs=0.02)


def test_a_run_that_begins_on_a_card_is_longer_and_stays_so_on_a_cpu(world):
    recipe = [world.distill_hidden, "data.sources=[]", "data.max_len=8", "train={}", "optim={}"]
    on_one_card("single_gpu", {"begun": [*recipe, "train.stop_at=1"]})
    run(*recipe, "train.stop_at=2")
    run(*recipe, "train.stop_at=1", "train.precision=fp32", "out=cpu")
    assert (summary("run")["steps"], summary("cpu")["steps"]) == (4000, 800)


def test_eval_draws_the_same_pictures_with_a_pipeline_that_does_not_fit_on_the_card():
    recipe = write_recipe(
        Path(), tiny_pipelines.save_whole_flux("pipe"), "t5", pipeline_args={"max_sequence_length": 32}
    )
    run(recipe, "data.probes.kite=a kite")
    command = ["eval", "run", "downstream={prompts: 2, sampling: {num_inference_steps: 2, height: 16, width: 16}}"]
    results = []
    for faults in ([], [{"card_nearly_full": {}}]):
        output = on_one_card("single_gpu", {"eval": [*command, *faults]})["eval"]
        assert ("a layer at a time" in output) == bool(faults)
        results.append(json.loads(Path(output.splitlines()[-1]).read_text("utf-8"))["val"])
    whole, offloaded = results
    assert offloaded["downstream"]["error"] == pytest.approx(whole["downstream"]["error"], rel=1e-3)
    assert offloaded["pictures"]["distance"] == pytest.approx(whole["pictures"]["distance"], rel=1e-3)
