import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import tiny
import tiny_pipelines
from harness import assert_identical, column, folder_from, opened_task, run, summary
from stillhouse import TargetCache, load_encoder
from stillhouse.corpus.examples import read_all
from stillhouse.corpus.sampler import Sampler
from stillhouse.files import storage
from stillhouse.models import shared_rows
from stillhouse.models.kernels import collated
from stillhouse.targets.teacher import Teacher

VARIANTS = {
    "frozen": [],
    "lora": ["model.lora.rank=2", "adapter.attention_blocks=1"],
    "full": ["adapter.train_student=true", "data.template=chat"],
    "masked": ["teacher.padding=masked", "teacher.name=t5", "model.name=t5", "adapter.attention_blocks=1"],
    "unmasked": ["teacher.padding=unmasked", "teacher.name=t5", "model.name=t5", "model.lora.rank=2"],
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_export_gives_the_validation_that_was_reported(world, variant):
    tiny.save(Path("t5"), tiny.model("t5"))
    shutil.copytree(world.student, "student")
    recipe = [world.distill_hidden, "model.name=student", *VARIANTS[variant]]
    output = run(*recipe)
    cache = TargetCache(folder_from("cache", *recipe))
    shutil.rmtree("student")
    shutil.rmtree("t5")

    encoder, val = load_encoder("run/model"), [example for example in cache if example.kind == "val"]
    mean = torch.cat([example.y[1:] for example in cache if example.kind == "pool"]).float().mean(0)
    encoded = encoder.encode([example.text for example in val])
    predicted, y = torch.cat([rows[1:] for rows in encoded]), torch.cat([example.y[1:] for example in val]).float()
    expected = {
        "r2": 1 - (predicted - y).square().sum() / (y - mean).square().sum(),
        "cosine": F.cosine_similarity(predicted, y).mean(),
        "centred_cosine": F.cosine_similarity(predicted - mean, y - mean).mean(),
        "relative_error": ((predicted - y).norm(dim=1) / y.norm(dim=1)).mean(),
    }
    assert {name: summary("run")["val"][name] for name in expected} == pytest.approx(
        {name: value.item() for name, value in expected.items()}, abs=2e-3
    )
    assert all(label in output for label in ("mean predictor", "ridge start", "probe fox", "load_encoder"))

    ids = torch.nn.utils.rnn.pad_sequence([example.ids for example in val], batch_first=True)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(example.ids) - example.masked for example in val])[:, None]
    for rows, wanted in zip(encoder(ids, mask.long()).last_hidden_state, encoded, strict=True):
        torch.testing.assert_close(rows[: len(wanted)], wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "more", "is_packed"),
    [
        ("llama", [], True),
        ("gpt2", ["teacher.padding=unmasked"], True),
        ("llama", ["teacher.padding=masked"], False),
        ("llama", ["train.packing=false"], False),
        ("t5", [], False),
        ("bert", ["train.precision=bf16"], False),
    ],
)
def test_a_trained_student_is_packed_only_where_that_changes_nothing(world, family, more, is_packed):
    tiny.save(Path("student"), tiny.model(family))
    task = opened_task(world.distill_hidden, "model.name=student", "model.lora.rank=2", *more)
    task.build()
    module, examples = task.module.eval(), read_all(task.corpus.splits["val"])

    def features_and_gradients():
        features = module.features(module.on_its_device(examples))
        trained = [weight for weight in module.tower.parameters() if weight.requires_grad]
        return features, torch.autograd.grad(features.sin().mean(), trained, allow_unused=True)

    padded = features_and_gradients()
    task.set_up()
    assert module.collate.packed == is_packed
    if is_packed:
        torch.testing.assert_close(features_and_gradients(), padded, atol=1e-5, rtol=1e-4)


def test_huge_first_tokens_are_predicted_and_spoil_nothing(world):
    model = tiny.model("gpt2", initializer_range=0.1)
    model.transformer.wpe.weight.data[0, 5] = 28_000
    tiny.save(Path("sink"), model)
    run(
        world.distill_hidden,
        "teacher.name=sink",
        "model.name=sink",
        "teacher.layers=[1]",
        "optim.lr=1e-4",
        "train.precision=fp16",
    )
    val = summary("run")["val"]
    assert val["r2"] > 0.9
    assert val["first_error"] < 0.01


def test_special_prompts_come_at_their_rate(world):
    task = opened_task(world.distill_hidden, "data.special_rate=0.2")
    sampler = Sampler(task.mix(), 512, 0)
    kinds = [draw.read().kind for _ in range(50) for draw in sampler.next_step()]
    assert {kind: kinds.count(kind) / len(kinds) for kind in set(kinds)} == pytest.approx(
        {"pool": 0.8, "empty": 0.1, "neg": 0.1}, abs=0.01
    )


def test_features_and_the_ridge_start_are_cached_once_and_the_choice_outlives_a_resume(world, monkeypatch):
    recipe = [world.distill_hidden, "cache_dir=cache"]
    run("cache", *recipe)
    with monkeypatch.context() as full:
        full.setattr(storage, "free_bytes", lambda _: 0)
        run(*recipe, "out=live", "train.stop_at=2")
    run(*recipe, "out=live")
    assert not list(Path("cache").glob("features-*"))

    run(*recipe, "out=first")
    monkeypatch.setattr(Teacher, "__init__", None)
    assert "Fitting the ridge" not in run(*recipe, "out=second")
    assert column("second", "loss") == column("first", "loss") == pytest.approx(column("live", "loss"), rel=0.01)
    for number, change in enumerate(["seed=1", "adapter.ridge_tokens=100", "data.special_rate=0.3"]):
        assert "Fitting the ridge" in run(*recipe, change, f"out={number}", "train.stop_at=1")
    for folder in Path("cache").glob("ridge-*"):
        (folder / "start.safetensors").write_bytes(b"")
    run(*recipe, "out=mended")
    assert_identical("first", "mended")


def test_eval_adds_the_worst_prompts_and_lengths(world):
    run(world.distill_hidden)
    val = json.loads(folder_from("eval", "run").read_text("utf-8"))["val"]
    assert val["r2"] == pytest.approx(summary("run")["val"]["r2"], abs=2e-3)
    assert sum(row["prompts"] for row in val["by_length"].values()) == 7
    assert [row["loss"] for row in val["worst"]] == sorted((row["loss"] for row in val["worst"]), reverse=True)
    assert val["worst"][0]["text"] in world.prompts.read_text("utf-8")


@pytest.mark.parametrize("how", ["model.lora.rank=2", "adapter.train_student=true", "adapter.cache_features=false"])
def test_a_t5_student_that_runs_in_each_step_does_not_overflow_fp16(world, how):
    tiny.save(Path("loud"), tiny.loud_t5())
    directions = []
    for precision in ("fp16", "fp32"):
        task = opened_task(world.distill_hidden, "model.name=loud", how, f"train.precision={precision}")
        task.build()
        module, examples = task.module.eval(), read_all(task.corpus.splits["val"])
        with torch.autocast("cpu", torch.float16, enabled=precision == "fp16"):
            features = module.features(module.on_its_device(examples))
        directions.append(module.adapter.normalise(features, None, torch.zeros(len(features))))
    torch.testing.assert_close(*directions, atol=0.05, rtol=0)


def test_the_default_decay_takes_three_fifths_of_a_run_also_when_the_run_is_made_longer(world):
    Path("recipe.yaml").write_text(world.distill_hidden.read_text("utf-8").replace("decay_steps: null", ""), "utf-8")
    run("recipe.yaml", "train.steps=10", "out=planned")
    for steps in (5, 10):
        run("recipe.yaml", f"train.steps={steps}", "out=extended")
    assert_identical("planned", "extended")
    assert column("planned", "lr")[3:] == pytest.approx([3e-3 * sixths / 6 for sixths in (6, 6, 5, 4, 3, 2, 1)])


def test_the_export_drops_into_a_diffusers_pipeline(world):
    import diffusers

    tiny.save(Path("t5"), tiny.model("t5"))
    run(world.distill_hidden, "teacher.name=t5", "model.name=t5", "teacher.padding=masked", "optim.lr=1e-5")
    encoder, teacher = load_encoder("run"), tiny.transformers.T5EncoderModel.from_pretrained("t5")
    sizes = {
        "sample_size": 8,
        "num_layers": 1,
        "attention_head_dim": 8,
        "num_attention_heads": 3,
        "caption_channels": 32,
        "cross_attention_dim": 24,
    }
    parts = {
        "transformer": diffusers.PixArtTransformer2DModel(**sizes).eval(),
        "vae": diffusers.AutoencoderKL().eval(),
        "scheduler": diffusers.DDIMScheduler(),
    }

    def paint(text_encoder, prompt):
        pipeline = diffusers.PixArtAlphaPipeline(tokenizer=encoder.tokenizer, text_encoder=text_encoder, **parts).to(
            "cpu"
        )
        settings = {
            "num_inference_steps": 2,
            "output_type": "np",
            "use_resolution_binning": False,
            "clean_caption": False,
            "max_sequence_length": 32,
        }
        return pipeline(prompt, generator=torch.Generator().manual_seed(0), **settings).images

    wanted = paint(teacher, "a fox in the snow")
    assert (
        np.abs(paint(encoder, "a fox in the snow") - wanted).mean()
        < 0.3 * np.abs(paint(teacher, "an iron key") - wanted).mean()
    )
    assert encoder.half().dtype == torch.float16
    assert encoder.config.d_model == 32


@pytest.mark.parametrize("student", ["packed", "padded", "another tokenizer", "a pipeline's"])
def test_a_gpus_padding_changes_neither_the_loss_nor_the_gradient(world, monkeypatch, student):
    recipe, more = world.distill_hidden, ["adapter.train_student=true", "adapter.attention_blocks=1"]
    if student == "a pipeline's":
        pipeline = tiny_pipelines.save_text_parts("pipe", "StableDiffusionXL")
        recipe = tiny_pipelines.write_recipe(Path(), pipeline, "clip+", component="text_encoder_2")
    if student == "another tokenizer":
        tiny.save(Path("other"), tiny.model("bert"), tiny.word_piece_tokenizer())
        more += ["model.name=other", "adapter.token_embeddings=0"]
    task = opened_task(recipe, *more, f"train.packing={student == 'packed'}")
    task.build()
    task.set_up()
    for parameter in task.module.eval().parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    examples = read_all(task.corpus.splits["train"])[:11]

    def results(sizes):
        batch = task.module.collate(examples, sizes)
        output = task.module(batch)
        trained = [parameter for parameter in task.module.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(output.loss, trained, materialize_grads=True)
        return len(batch.weights), (output.per_example(), gradients)

    monkeypatch.setattr(collated, "SIZES_IN_AN_OCTAVE", 1)
    (rows, exact), (more_rows, padded) = results(collated.EXACT), results(replace(task.sizes, on_gpu=True))
    assert more_rows > rows
    torch.testing.assert_close(padded, exact, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("family", "padding", "shares"),
    [
        ("t5", "none", True),
        ("t5", "masked", True),
        ("bert", "none", True),
        ("bert", "masked", True),
        ("llama", "masked", True),
        ("gpt2", "masked", True),
        ("mistral", "masked", False),
        ("qwen3_5_text", "none", False),
    ],
)
def test_texts_share_rows_only_where_each_keeps_the_states_that_it_has_alone(world, family, padding, shares):
    tiny.save(Path("student"), tiny.model(family))
    settings = ["model.name=student", "adapter.train_student=layers", f"teacher.padding={padding}"]
    task = opened_task(world.distill_hidden, *settings, "data.vary_padding=false")
    task.build()
    task.set_up()
    module, examples = task.module.eval(), read_all(task.corpus.splits["train"])[:10]
    examples = [
        replace(e, ids=e.ids[: 3 * n], y=e.y[: 3 * n], weights=None, masked=n * (padding == "masked"))
        for n, e in enumerate(examples, 1)
    ]
    torch.nn.init.normal_(module.adapter.down.weight)
    unshared = replace(module.collate, sharing=None)
    alone = torch.cat([module.predict(unshared([example])).y for example in examples])
    for sizes in (collated.EXACT, replace(task.sizes, on_gpu=True)):
        batch = module.collate(examples, sizes)
        assert (sum(len(call["input_ids"]) for call in batch.student_calls) < len(examples)) == shares
        assert (len(batch.student_calls) == 1) == shares
        torch.testing.assert_close(module.predict(batch).y[: len(alone)], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("length", "masked"), [(3, 3), (40, 0)], ids=["all masked", "longer than was proved"])
def test_a_text_that_the_check_does_not_cover_is_read_without_sharing(world, length, masked):
    tiny.save(Path("student"), tiny.model("t5"))
    task = opened_task(world.distill_hidden, "model.name=student", "adapter.train_student=layers")
    task.build()
    task.set_up()
    first, *others = read_all(task.corpus.splits["train"])[:4]
    odd = replace(first, ids=torch.arange(length) + 5, y=first.y[:1].expand(length, -1), masked=masked)
    masks = [task.collate(examples).student_calls[0]["attention_mask"] for examples in (others, [odd, *others])]
    assert [mask.ndim for mask in masks] == [4, 2]


def test_a_model_that_limits_a_whole_row_or_numbers_its_positions_otherwise_shares_none():
    sizes = tiny.COMMON | tiny.FAMILIES["bert"] | {"max_position_embeddings": 77, "pad_token_id": 1}
    clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes)).eval()
    assert not shared_rows.way_to_share(clip, longest=40)
    assert not shared_rows.way_to_share(transformers.RobertaModel(transformers.RobertaConfig(**sizes)).eval(), 16)


def test_a_model_whose_sliding_window_a_mask_would_replace_shares_no_rows():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0)
    config = transformers.ModernBertConfig(vocab_size=64, local_attention=32, **sizes, **tokens)
    model = transformers.ModernBertModel(config).eval()
    for weight in model.parameters():
        weight.data *= 10 if weight.ndim == 2 else 1
    assert shared_rows.way_to_share(model, longest=16)
    assert not shared_rows.way_to_share(model, longest=128)


def test_a_students_layers_each_move_by_a_like_share_and_the_rest_stays(world):
    original = tiny.model("t5")
    original.encoder.block[0].layer[0].SelfAttention.v.weight.data *= 8
    tiny.save(Path("student"), original)
    run(world.distill_hidden, "model.name=student", "adapter.train_student=layers", "data.val_size=0")
    before, after = original.state_dict(), load_encoder("run").student.state_dict()
    moved = {name: (x - before[name]).norm() / before[name].norm() for name, x in after.items()}
    assert moved["shared.weight"] == 0
    assert moved["encoder.final_layer_norm.weight"] == 0
    large, small = (moved[f"encoder.block.0.layer.0.SelfAttention.{name}.weight"] for name in "vk")
    assert 0.5 < large / small < 2
