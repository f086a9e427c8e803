"""`teacher.pipeline` and its export, from the outside: through diffusers' own loading and `encode_prompt`."""

import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch
import yaml
from accelerate import cpu_offload
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForCausalLM

import tiny
import tiny_pipelines
from harness import assert_identical, folder_from, inspected, refusal, run, summary
from stillhouse import TargetCache, load_encoder
from stillhouse.corpus.examples import Example
from stillhouse.files import bundled
from stillhouse.models import hub, locate
from stillhouse.models.modeling_stillhouse import Outputs
from stillhouse.targets.pipeline.prompts import sample_padding
from stillhouse.targets.teacher import Teacher
from tiny_pipelines import HELD, TRAINED, load_text_parts, paint, write_recipe

SHORT = {"max_sequence_length": 96}


def recipe_for(family, component="text_encoder", **teacher):
    pipeline, student = tiny_pipelines.save_text_parts("pipe", family), tiny_pipelines.components(family)[component]
    return write_recipe(Path(), pipeline, student, component=component, **teacher)


def unmasked(returned):
    return returned[0][returned[1].bool()] if returned[1] is not None else returned[0][0]


def sana(pipe, prompt):
    instruction = inspect.signature(pipe.__call__).parameters["complex_human_instruction"].default
    return unmasked(pipe.encode_prompt(prompt, complex_human_instruction=instruction))


def r2(found, wanted):
    return float(1 - (found - wanted).square().sum() / (wanted - wanted.mean(0)).square().sum())


# The family, the component, the pipeline's arguments, and what the denoiser gets of that component for one prompt.
CASES = [
    ("ZImage", "text_encoder", {}, lambda pipe, prompt: pipe.encode_prompt(prompt)[0][0]),
    ("Flux2Klein", "text_encoder", SHORT, lambda pipe, prompt: pipe.encode_prompt(prompt, **SHORT)[0][0]),
    ("QwenImage", "text_encoder", {}, lambda pipe, prompt: unmasked(pipe.encode_prompt(prompt))),
    ("QwenImage21", "text_encoder", {}, lambda pipe, prompt: unmasked(pipe.encode_prompt(prompt))),
    ("Sana", "text_encoder", {}, sana),
    ("Flux", "text_encoder_2", SHORT, lambda pipe, prompt: pipe.encode_prompt(prompt, **SHORT)[0][0]),
    ("StableDiffusionXL", "text_encoder", {}, lambda pipe, prompt: pipe.encode_prompt(prompt)[0][0, :, :32]),
    ("StableDiffusionXL", "text_encoder_2", {}, lambda pipe, prompt: pipe.encode_prompt(prompt)[0][0, :, 32:]),
    ("Wan", "text_encoder", {}, lambda pipe, prompt: (x := pipe.encode_prompt(prompt)[0][0])[x.any(1)]),
]


@pytest.mark.parametrize(("family", "component", "arguments", "read"), CASES, ids=[" ".join(c[:2]) for c in CASES])
def test_the_reported_r2_is_that_of_what_encode_prompt_returns(family, component, arguments, read):
    run(recipe_for(family, component, pipeline_args=arguments))
    real, swapped = (load_text_parts("pipe", family, **parts) for parts in ({}, {component: load_encoder("run")}))
    with torch.no_grad():
        wanted, found = ([read(pipe, prompt) for prompt in HELD] for pipe in (real, swapped))
    assert summary("run")["val"]["r2"] == pytest.approx(r2(torch.cat(found), torch.cat(wanted)), abs=0.03)
    stored = [
        example.y.float() for example in TargetCache(folder_from("cache", "recipe.yaml")) if example.kind == "val"
    ]
    torch.testing.assert_close(stored, wanted, atol=0.02, rtol=0.02)
    torch.testing.assert_close(load_encoder("run").encode(HELD[:3]), found[:3], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "component", "arguments"), [c[:3] for c in CASES], ids=[" ".join(c[:2]) for c in CASES]
)
def test_a_streamed_encoder_gives_the_targets_of_a_resident_one(family, component, arguments):
    recipe = [recipe_for(family, component, pipeline_args=arguments), "data.validation=[]", "data.val_size=0"]
    resident = TargetCache(folder_from("cache", *recipe, "data.limit=6"))
    streamed = TargetCache(folder_from("cache", *recipe, "data.limit=6", "teacher.max_memory=1", "cache_dir=streamed"))
    torch.testing.assert_close([e.y for e in streamed], [e.y for e in resident], atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("family", "component", "place"), [("Flux", "text_encoder", 1), ("StableDiffusionXL", "text_encoder_2", 2)]
)
def test_a_pooled_output_is_learned_and_has_its_own_metric(family, component, place):
    recipe = recipe_for(family, component)
    shutil.copytree(Path("pipe", component), "student", dirs_exist_ok=True)
    run(recipe, "adapter.layers=[-1]")
    real, swapped = (load_text_parts("pipe", family, **parts) for parts in ({}, {component: load_encoder("run")}))
    with torch.no_grad():
        wanted, found = (pipe.encode_prompt(HELD)[place] for pipe in (real, swapped))
    assert summary("run")["val"]["pooled_r2"] == pytest.approx(r2(found, wanted), abs=0.03)
    assert r2(found, wanted) > 0.9


def test_a_negative_goes_as_the_pipeline_sends_it_and_a_constant_prefix_is_computed_once_a_batch(monkeypatch):
    recipe, tokens, load = recipe_for("Sana"), [], Teacher._load

    def watched(self):
        model = load(self)
        model.embed_tokens.register_forward_hook(lambda _, args, __: tokens.append(args[0].numel()))
        return model

    monkeypatch.setattr(Teacher, "_load", watched)
    cache = TargetCache(folder_from("cache", recipe))
    (negative,) = (example for example in cache if example.kind == "neg" and example.text)
    assert tiny.tokenizer().decode(negative.ids, skip_special_tokens=True) == "blurry"
    assert sum(len(example.y) for example in cache) < 0.15 * sum(len(example.ids) for example in cache)
    assert sum(tokens) < 0.6 * sum(len(example.ids) for example in cache)  # with the proof and the self-check


def test_sampled_padding_has_the_expected_weight_of_all_of_it():
    outputs, weights = Outputs([-1], 1, "unmasked", 512, None, True, 0), []
    for number in range(3000):
        ids = torch.tensor([number + 1, 5, 6] + [0] * 509)
        weights.append(sample_padding(Example(ids, "", torch.ones(512)), outputs).weights)
    weights = torch.stack(weights)
    assert (weights.sum(1) == 512).all()
    assert (weights[:, :3] == 1).all()
    assert (weights != 0).sum(1).max() < 32
    assert (weights.mean(0) - 1).abs().max() < 0.35  # four standard errors


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    """A whole pipeline, and a run that replaces its largest encoder."""
    folder = tmp_path_factory.mktemp("flux")
    recipe = write_recipe(folder, tiny_pipelines.save_whole_flux(folder / "pipe"), "t5")
    output = run(recipe, "adapter.attention_blocks=1")
    return folder, output


def swapped_flux(flux, **settings):
    encoder = load_encoder(flux[0] / "run", **settings)
    return diffusers.DiffusionPipeline.from_pretrained(flux[0] / "pipe", text_encoder_2=encoder, **settings)


def test_the_largest_encoder_is_taken_and_its_padding_is_sampled_and_reported_apart(flux):
    folder, output = flux
    assert "replacing text_encoder_2" in output
    assert "It is the largest" in output
    assert {"prompt_r2", "padding_r2"} <= summary(folder / "run")["val"].keys()
    cache = list(TargetCache(folder_from("cache", folder / "recipe.yaml")))
    assert {len(example.y) for example in cache if example.kind == "val"} == {512}
    padded = [example for example in cache if example.kind == "pool" and example.ids[-1] == 0]
    assert 0 < sum(len(example.y) for example in padded) < len(TRAINED) * 512 / 8


def test_the_printed_lines_run_without_stillhouse_and_the_pipeline_is_saved_and_loaded_again(flux):
    script = f"""
import sys
sys.modules["stillhouse"] = None
{flux[1].partition("To use it:")[2]}
from transformers import AutoTokenizer
assert AutoTokenizer.from_pretrained({str(flux[0] / "run/model")!r}, trust_remote_code=True)("a fox").input_ids
pipe.save_pretrained("saved")
again = DiffusionPipeline.from_pretrained("saved", trust_remote_code=True)
with torch.no_grad():
    torch.save([each.encode_prompt("a red kite")[0] for each in (pipe, again)], "states.pt")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    wanted = swapped_flux(flux).encode_prompt("a red kite")[0]
    torch.testing.assert_close(torch.load("states.pt"), [wanted, wanted])


def test_the_exports_code_is_the_file_that_trains(flux):
    ours = bundled.ROOT / "trainer/stillhouse/models/modeling_stillhouse.py"
    assert [file.read_bytes() for file in (flux[0] / "run/model").glob("*.py")] == [ours.read_bytes()]


def test_a_pipeline_with_a_loaded_encoder_is_saved_and_loaded_again(flux):
    pipe = swapped_flux(flux)
    pipe.save_pretrained("saved")
    again = diffusers.DiffusionPipeline.from_pretrained("saved", trust_remote_code=True)
    assert torch.equal(paint(again), paint(pipe))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_works_in_a_16_bit_pipeline_however_that_came_about(flux, dtype):
    wanted = paint(swapped_flux(flux))
    for pipe in (swapped_flux(flux, dtype=dtype), swapped_flux(flux).to(dtype)):
        assert pipe.text_encoder_2.adapter.target_mean.dtype == torch.float32
        assert (paint(pipe) - wanted).abs().mean() < 0.03


def test_it_works_with_its_weights_offloaded(flux):
    pipe = swapped_flux(flux)
    wanted = paint(pipe)
    cpu_offload(pipe.text_encoder_2, torch.device("cpu"))
    assert all(parameter.is_meta for parameter in pipe.text_encoder_2.parameters())
    assert torch.equal(paint(pipe), wanted)


def test_it_names_what_it_did_not_learn(flux):
    encoder, ids = load_encoder(flux[0] / "run"), torch.ones(1, 512, dtype=torch.long)
    output = encoder(ids, output_hidden_states=True)
    with pytest.raises(ValueError, match=r"did not learn hidden_states\[2\]; it learned last_hidden_state"):
        output.hidden_states[-2]
    with pytest.raises(ValueError, match="did not learn pooler_output"):
        torch.cat([output.pooler_output])


def test_inspect_and_plan_show_what_was_found_and_what_the_swap_saves(flux):
    for command in ("inspect", "plan"):
        output = run(command, flux[0] / "recipe.yaml")
        assert "It reads last_hidden_state, for at most 512 tokens" in output
        assert "The swap saves" in output


def test_a_cache_trains_without_the_pipeline_and_resumes_exactly(flux):
    shutil.copytree(folder_from("cache", flux[0] / "recipe.yaml"), "travelled")
    alone = yaml.safe_load((flux[0] / "recipe.yaml").read_text("utf-8")) | {
        "teacher": {"cache": "travelled"},
        "data": {},
    }
    Path("alone.yaml").write_text(yaml.safe_dump(alone), "utf-8")
    for out, more in (("whole", []), ("parts", ["train.stop_at=2"]), ("parts", [])):
        run("alone.yaml", "model.lora.rank=2", "train.batch_tokens=1024", f"out={out}", *more)
    assert_identical("whole", "parts")
    assert "is finished" in run("whole/recipe.yaml")
    assert "trained" in run("eval", "whole")


def test_the_resolved_recipe_runs_again_and_eval_scores_a_file_with_all_its_padding(flux):
    assert "is finished" in run(flux[0] / "run/recipe.yaml")
    result = json.loads(
        folder_from("eval", flux[0] / "run", f"data.validation={flux[0] / 'held.txt'}").read_text("utf-8")
    )
    own = json.loads(folder_from("eval", flux[0] / "run").read_text("utf-8"))
    for name in ("r2", "prompt_r2", "padding_r2"):
        assert result["val"][name] == pytest.approx(own["val"][name], abs=2e-3)


@pytest.mark.parametrize("padding", ["none", "masked"])
def test_padding_on_the_left_gives_the_states_of_padding_on_the_right(world, padding):
    run(world.distill_hidden, f"teacher.padding={padding}", "adapter.attention_blocks=1")
    encoder, states = AutoModel.from_pretrained("run/model", trust_remote_code=True), []
    for side in ("right", "left"):
        settings = {"padding": "max_length", "max_length": 32, "padding_side": side, "return_tensors": "pt"}
        batch = tiny.tokenizer()(["a red barn by the sea", "a fox"], **settings)
        states.append(encoder(**batch).last_hidden_state[batch.attention_mask.bool()])
    torch.testing.assert_close(*states)


def test_a_pipeline_that_gives_its_encoder_more_than_we_do_is_refused_before_the_long_pass(monkeypatch):
    def with_other_positions(self, prompt, device=None):
        ids = self.tokenizer(prompt, return_tensors="pt").input_ids
        return self.text_encoder(ids, position_ids=torch.arange(ids.shape[1])[None] * 3).last_hidden_state

    monkeypatch.setattr(diffusers.ZImagePipeline, "encode_prompt", with_other_positions)
    assert "output 1 of encode_prompt" in refusal(recipe_for("ZImage"))
    assert not list(Path("cache").glob("targets-*/*.safetensors"))


def test_a_hook_on_the_last_layer_gets_it_before_the_norm(monkeypatch):
    def hooked(self, prompt, device=None):
        seen = []
        with self.text_encoder.model.language_model.layers[-1].register_forward_hook(
            lambda *call: seen.append(call[2])
        ):
            self.text_encoder(**self.tokenizer(prompt, return_tensors="pt"))
        return seen[0]

    monkeypatch.setattr(diffusers.QwenImagePipeline, "encode_prompt", hooked)
    assert "the last layer before its norm" in run(recipe_for("QwenImage"))
    swapped = load_text_parts("pipe", "QwenImage", text_encoder=load_encoder("run"))
    assert torch.equal(swapped.encode_prompt("a fox")[0], load_encoder("run").encode("a fox")[0])


def test_clip_skip_learns_the_prompts_layer_and_the_negatives():
    output = run(recipe_for("StableDiffusionXL", "text_encoder_2", pipeline_args={"clip_skip": 1}))
    assert "It reads hidden_states[2], hidden_states[3], text_embeds" in output


def test_a_teacher_that_overflows_fp16_is_proved_in_fp32_and_loaded_in_bf16():
    recipe, loud = recipe_for("ZImage"), tiny_pipelines.encoder("qwen3")
    for weight in loud.layers[1].mlp.parameters():
        weight.data *= 700
    loud.save_pretrained("pipe/text_encoder")
    with_denoiser_in(torch.float16)
    assert "dtype=torch.bfloat16" in run(recipe, "teacher.precision=fp16")


def with_denoiser_in(dtype):
    Path("pipe/transformer").mkdir()
    weights = {"norm": torch.ones(2), "weight": torch.ones(8, 8, dtype=dtype)}
    save_file(weights, "pipe/transformer/diffusion_pytorch_model.safetensors")
    save_file({"weight": torch.ones(8, 8).half()}, "pipe/transformer/diffusion_pytorch_model.fp16.safetensors")


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16, None])
def test_the_printed_lines_name_the_denoisers_type_and_never_guess_fp16(stored):
    recipe = [recipe_for("ZImage"), "teacher.precision=fp16", "train.precision=fp16", "train.steps=1"]
    if stored:
        with_denoiser_in(stored)
    assert re.findall(r"dtype=([\w.]+)", run(*recipe)) == [str(stored or torch.bfloat16)] * 2


@pytest.mark.parametrize("more", [[], ["model.lora.rank=2", "train.precision=fp32"]], ids=["frozen", "lora"])
def test_fp16_is_not_advised_for_a_student_that_overflows_it(more):
    recipe = [recipe_for("ZImage"), "teacher.precision=fp16", "train.precision=fp16", "train.steps=1", *more]
    with_denoiser_in(torch.float16)
    tiny.loud(AutoModelForCausalLM.from_pretrained("student")).save_pretrained("student")
    first, again = run(*recipe), run(*recipe)
    for text in (first, again, (folder_from("export", "run", "--to", "later") / "README.md").read_text("utf-8")):
        assert "dtype=torch.bfloat16" in text
    assert load_encoder("run", dtype=torch.bfloat16).encode("a fox")[0].isfinite().all()
    with pytest.raises(OverflowError, match="bfloat16"):
        load_encoder("run", dtype=torch.float16).encode("a fox")


def test_a_student_with_fewer_positions_than_the_pipeline_says_so():
    recipe = recipe_for("ZImage")
    tiny.save(Path("short"), tiny.model("gpt2", n_positions=128))
    assert "at most 128 tokens" in run(recipe, "model.name=short")
    with pytest.raises(ValueError, match="at most 128 tokens"):
        load_encoder("run")(torch.ones(1, 129, dtype=torch.long))


def test_layers_that_are_taken_and_thrown_away_are_not_learned(monkeypatch):
    def stacked(self, prompt, device=None):
        output = self.text_encoder(**self.tokenizer(prompt, return_tensors="pt"), output_hidden_states=True)
        return torch.stack(output.hidden_states).detach()[2]

    monkeypatch.setattr(diffusers.ZImagePipeline, "encode_prompt", torch.no_grad()(stacked))
    assert "It reads hidden_states[2], for" in run(recipe_for("ZImage"))
    swapped = load_text_parts("pipe", "ZImage", text_encoder=load_encoder("run"))
    assert torch.equal(swapped.encode_prompt("a fox")[0], load_encoder("run").encode("a fox")[0])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("teacher.component=text_encoder_9", "it has text_encoder"),
        ("teacher.pipeline_args.max_length=5", "takes no max_length"),
        ("teacher.layers=[2]", "the pipeline decides layers"),
        ("data.template=chat", "applies its own template"),
        ("data.max_len=20", "max_sequence_length"),
        ("teacher.pipeline=student", "has no model_index.json"),
    ],
)
def test_a_setting_that_the_pipeline_cannot_take_is_refused(setting, message):
    assert message in refusal(recipe_for("ZImage"), setting)


def test_other_arguments_or_another_component_get_another_cache():
    recipe = recipe_for("Flux")
    settings = [[], ["teacher.component=text_encoder_2"], ["teacher.component=null", f"teacher.pipeline_args={SHORT}"]]
    caches = [TargetCache(folder_from("cache", recipe, *more)) for more in settings]
    assert [len(cache.corpus().splits["val"][0].ids) for cache in caches] == [77, 512, 96]


def test_only_the_text_parts_are_downloaded(flux, monkeypatch):
    def download(name, revision, patterns):
        for file in (file for pattern in patterns for file in (flux[0] / "pipe").glob(pattern)):
            copy = Path("snapshot", file.relative_to(flux[0] / "pipe"))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
        return Path("snapshot")

    def on_disk(name, revision, own=hub.on_disk):
        return own("snapshot" if name == "maker/flux" else name, revision) if Path("snapshot").exists() else None

    monkeypatch.setattr(hub, "download", download)
    monkeypatch.setattr(hub, "on_disk", on_disk)
    monkeypatch.setattr(locate, "local_tokenizer", lambda spec: Path("snapshot/tokenizer_2"))
    run("cache", flux[0] / "recipe.yaml", "teacher.pipeline=maker/flux", "cache_dir=cache")
    assert [file.as_posix() for file in Path("snapshot").rglob("*.safetensors")] == [
        "snapshot/text_encoder_2/model.safetensors"
    ]
    assert not any(Path("snapshot", part).exists() for part in ("transformer", "vae"))


def test_a_pipelines_folder_as_a_plain_teacher_gets_a_note(world):
    tiny_pipelines.save_text_parts("pipe", "ZImage")
    assert "With teacher.pipeline" in run("cache", world.distill_hidden, "teacher.name=pipe")
    assert inspected(world.distill_hidden, "teacher.name=pipe")[0]["weights"][0] == 1


@pytest.mark.parametrize("form", ["peft", "kohya"])
def test_a_loras_denoiser_half_applies_after_the_swap_and_the_rest_is_named(form):
    folder = tiny_pipelines.save_whole_sdxl("pipe")
    run(tiny_pipelines.write_recipe(Path(), folder, "clip+"))
    encoder = AutoModel.from_pretrained("run/model", trust_remote_code=True)
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, text_encoder_2=encoder)
    plain = tiny_pipelines.paint(pipe)

    def lora(layer, prefix, width):
        down, up = torch.randn(2, 2, width, generator=torch.Generator().manual_seed(0))
        if form == "peft":
            return {f"{prefix[0]}.{layer}.lora_A.weight": down, f"{prefix[0]}.{layer}.lora_B.weight": up.T}
        name = f"{prefix[1]}_{layer.replace('.', '_')}"
        return {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up.T, f"{name}.alpha": torch.tensor(2.0)}

    denoisers = lora("mid_block.attentions.0.transformer_blocks.0.attn1.to_v", ("unet", "lora_unet"), 8)
    encoders = lora("text_model.encoder.layers.1.self_attn.out_proj", ("text_encoder_2", "lora_te2"), 32)
    pipe.load_lora_weights(dict(denoisers))
    wanted = tiny_pipelines.paint(pipe)
    pipe.unload_lora_weights()
    with pytest.warns(UserWarning, match="2 weights of this LoRA are unused.*text_encoder_2"):
        pipe.load_lora_weights(denoisers | encoders, adapter_name="style")
    pipe.set_adapters("style", 1.0)
    assert torch.equal(tiny_pipelines.paint(pipe), wanted)
    assert not torch.equal(wanted, plain)


def test_downstream_runs_the_denoiser_in_the_type_that_it_is_stored_in(monkeypatch):
    diffusers.DiffusionPipeline.from_pretrained(
        tiny_pipelines.save_whole_sdxl("whole"), dtype=torch.bfloat16
    ).save_pretrained("pipe")
    seen, forward = set(), diffusers.UNet2DConditionModel.forward
    monkeypatch.setattr(
        diffusers.UNet2DConditionModel, "forward", lambda self, *a, **k: seen.add(self.dtype) or forward(self, *a, **k)
    )
    downstream = "downstream={steps: 1, sampling: {num_inference_steps: 2, height: 16, width: 16}}"
    run(
        tiny_pipelines.write_recipe(Path(), "pipe", "clip+"),
        downstream,
        "train.precision=fp16",
        "train.batch_tokens=160",
    )
    assert seen == {torch.bfloat16}


def test_a_pipelines_run_is_judged_by_its_prompts_tokens():
    output = run(recipe_for("Flux", "text_encoder_2"))
    start, now = (f"{summary('run')[name]['prompt_r2']:.4g}" for name in ("val_at_start", "val"))
    for text in (output, run("compare", "run")):
        assert re.search(rf"R² of the prompts' tokens (rose from {start} to|is) {now}", text)
