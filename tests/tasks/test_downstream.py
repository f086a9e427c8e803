"""Judging and training an encoder through its downstream model."""

import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from matplotlib.image import imread
from transformers.modeling_outputs import BaseModelOutput

import tiny
import tiny_pipelines
from harness import assert_identical, column, folder_from, launch_many, log, planned_peak, refusal, run, summary
from stillhouse import TargetCache, load_encoder
from stillhouse.tasks.distill_hidden.downstream import pictures
from tiny_pipelines import paint

SAMPLING = {"num_inference_steps": 2, "height": 16, "width": 16}


@pytest.fixture
def t5(world):
    tiny.save(Path("t5"), tiny.sequence_to_sequence())
    return [world.distill_hidden, "teacher.name=t5", "teacher.precision=fp32"]


def verdict(*arguments):
    return json.loads(folder_from("eval", *arguments).read_text("utf-8"))["val"]["downstream"]


def test_the_decoders_kl_is_what_the_whole_model_gives_with_the_export(t5):
    run(*t5)
    whole, encoder = transformers.T5ForConditionalGeneration.from_pretrained("t5"), load_encoder("run")
    divergences = []
    for example in (example for example in TargetCache(folder_from("cache", *t5)) if example.kind == "val"):
        ids = example.ids[None]
        wanted = whole(ids, labels=ids).logits[0].log_softmax(1)
        found = whole(encoder_outputs=(encoder(ids).last_hidden_state,), labels=ids).logits[0].log_softmax(1)
        divergences.append((wanted.exp() * (wanted - found)).sum(1))
    found = verdict("run", "downstream={}")
    assert found["kl"] == pytest.approx(torch.cat(divergences).mean().item(), rel=0.02)
    assert found["mean_predictor"]["kl"] > found["kl"]


def test_the_last_steps_lower_the_decoders_kl_and_leave_the_others_as_they_were(t5, world):
    recipe = [*t5, "train.steps=30"]
    run(*recipe, "out=plain")
    run(*recipe, "out=through", "downstream={steps: 20, weight: 10}")
    assert column("through", "loss")[:10] == column("plain", "loss")[:10]
    assert [row["step"] for row in log("through") if row.get("phase")] == list(range(11, 31))
    through, plain = (
        verdict(out, "downstream={}", f"data.validation={world.prompts}")["kl"] for out in ("through", "plain")
    )
    assert through < 0.95 * plain


def test_the_phase_resumes_exactly_and_is_the_same_under_zero(t5):
    recipe = [*t5, "downstream.steps=3"]
    run(*recipe, "out=whole")
    run(*recipe, "out=parts", "train.stop_at=2")
    run(*recipe, "out=parts")
    assert_identical("whole", "parts")
    plain = [*recipe, "adapter.dropout=0"]
    run(*plain, "out=one")
    launch_many("zero2", {"zero": [*plain, "out=zero"]})
    assert column("zero", "loss") == pytest.approx(column("one", "loss"), rel=1e-3)


def test_plan_counts_the_consumer_and_one_that_cannot_fit_is_refused_before_the_teacher_runs(t5):
    without, through = (planned_peak(run("plan", *t5, *more)) for more in ([], ["downstream={}"]))
    assert through > without + 2**20
    assert "downstream=null" in refusal(*t5, "downstream={}", "train.max_memory=2MiB", "cache_dir=cache")
    assert not list(Path("cache").glob("targets-*"))


def test_a_teacher_without_a_consumer_is_refused(world):
    assert "sequence-to-sequence" in refusal(world.distill_hidden, "downstream={}")


def test_through_a_denoiser_the_error_falls_and_the_pictures_converge(monkeypatch):
    folder, short = tiny_pipelines.save_whole_flux("pipe"), {"max_sequence_length": 32}
    recipe = tiny_pipelines.write_recipe(Path(), folder, "t5", pipeline_args=short)
    Path("train.txt").write_text("a red kite\na grey fox\nan iron key")
    downstream = f"downstream={json.dumps({'steps': 20, 'weight': 1e4, 'sampling': SAMPLING, 'prompts': 3})}"
    settings = [downstream, "train.steps=20", "train.batch_tokens=96", "data.probes.kite=a kite", "optim.lr=1e-2"]
    settings += ["data.vary_padding=false"]  # so that all three prompts go through the denoiser
    run(recipe, *settings, "checkpoint.every=1", "checkpoint.keep=20")
    first, last = (verdict("run", "--checkpoint", step, "data.validation=train.txt") for step in (1, 20))
    assert last["error"] < 0.5 * first["error"] < first["mean_predictor"]["error"]

    def picture(**parts):
        return paint(diffusers.DiffusionPipeline.from_pretrained(folder, **parts), "a red kite", **short)

    early = folder_from("export", "run", "--checkpoint", 1)
    distances = [(picture(text_encoder_2=load_encoder(model)) - picture()).norm() for model in (early, "run")]
    assert distances[1] < distances[0]
    result = folder_from("eval", "run")

    def kite(seed, **parts):
        pipe, generator = (
            diffusers.DiffusionPipeline.from_pretrained(folder, **parts),
            torch.Generator().manual_seed(seed),
        )
        return pipe("a kite", generator=generator, output_type="np", **SAMPLING, **short).images[0]

    teachers, students, other_seed = wanted = kite(0), kite(0, text_encoder_2=load_encoder("run")), kite(1)
    assert abs(imread(result.with_suffix(".png"))[..., :3] - np.concatenate(wanted, 1)).max() < 0.01
    share = np.linalg.norm(students - teachers) / np.linalg.norm(other_seed - teachers)
    assert json.loads(result.read_text("utf-8"))["val"]["pictures"]["distance"] == pytest.approx(share, rel=0.1)

    result.unlink()
    monkeypatch.setattr(pictures, "draw", None)
    with pytest.raises(TypeError):
        run("eval", "run")
    assert "downstream" in json.loads(result.read_text("utf-8"))["val"]


@pytest.mark.parametrize("setting", ["downstream.steps=2", "log.decode_probes=true"])
def test_the_decoder_writes_each_probe_from_both_sides_states(world, setting):
    model, words = tiny.sequence_to_sequence().eval(), tiny.tokenizer()
    tiny.save(Path("t5"), model)
    recipe = [world.distill_hidden, "teacher.name=t5", "teacher.precision=fp32", setting]
    output = run(*recipe, "train.steps=30", "train.eval_every=0")
    found, ids = summary("run")["val"]["decoded"]["fox"], torch.tensor([words("a fox in the snow").input_ids])
    for side, encoder in {"teacher": model.encoder, "student": load_encoder("run")}.items():
        states = BaseModelOutput(last_hidden_state=encoder(ids).last_hidden_state)
        written = model.generate(encoder_outputs=states, max_new_tokens=6)
        assert found[side] == words.decode(written[0], skip_special_tokens=True)
    assert "stand-in: " in output
    assert "In 16 bits, the teacher takes" in output
    assert 2 <= output.count("Epoch ") <= 4


def test_the_demo_also_takes_a_teacher_that_has_no_decoder(world):
    models = [f"model.name={world.student}", f"teacher.name={world.teacher}", "adapter.layers=[1]"]
    run(*models, f"data.sources={world.prompts}", "data.val_size=4", "train.steps=2", "optim.decay_steps=1")
    assert "decoded" not in summary("runs/demo")["val"]
    assert "R²" in run("eval", "runs/demo")


@pytest.mark.parametrize("mistake", [{"num_steps": 2}, {"true_cfg_scale": 2, "negative_prompt": "ugly"}])
def test_a_mistake_in_the_sampling_arguments_shows_before_the_first_step(mistake):
    folder = tiny_pipelines.save_whole_flux("pipe")
    recipe = tiny_pipelines.write_recipe(Path(), folder, "t5", pipeline_args={"max_sequence_length": 32})
    downstream = f"downstream={json.dumps({'steps': 1, 'sampling': SAMPLING | mistake})}"
    assert "downstream.sampling" in refusal(recipe, downstream, "train.steps=4", "checkpoint.every=1")
    assert [path.name for path in Path("run").glob("checkpoints/step-*")] == ["step-00000000"]


def test_a_teacher_whose_config_has_generation_settings_is_exported(world):
    layers = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    config = transformers.BartConfig(vocab_size=tiny.VOCABULARY, d_model=32, init_std=0.2, **layers)
    tiny.save(Path("bart"), transformers.BartForConditionalGeneration(config))
    run(world.distill_hidden, "teacher.name=bart", "downstream.steps=1", "data.split_by=tokens")
    assert load_encoder("run").encode("a kite")[0].shape[1] == 32
    found = verdict("run", "downstream.steps=0")
    assert found["kl"] < found["mean_predictor"]["kl"]
