"""A student with another tokenizer than its teacher's, and where a stand-in fails."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors
from transformers import AutoModel

import tiny
import tiny_pipelines
from harness import assert_identical, folder_from, refusal, run, summary, tensors_in
from stillhouse import TargetCache, load_encoder
from stillhouse.models.modeling_stillhouse import Bridge


def bridge(teacher, student, context=None):
    return Bridge(teacher.backend_tokenizer.to_str(), student.backend_tokenizer.to_str(), context)


def other_student(family="bert", **settings):
    return tiny.save(Path("other"), tiny.model(family, **settings), tiny.word_piece_tokenizer())


TEACHERS = [tiny.tokenizer(adds_bos=True), tiny.byte_fallback_tokenizer(), tiny_pipelines.tokenizer("t5")]
BRIDGES = [bridge(teacher, tiny.word_piece_tokenizer(), 6) for teacher in TEACHERS]


@given(
    st.lists(st.sampled_from(["fox", "Harbour", "42", "雪", "🦊", "été", "\u200b", "[SEP]", "a,"]), max_size=9),
    st.integers(0, 2),
)
def test_each_teacher_token_reads_a_student_token_of_its_own_word(words, number):
    text, student = " ".join(words), tiny.word_piece_tokenizer()
    encoded = TEACHERS[number](text, return_offsets_mapping=True)
    windows, index = BRIDGES[number](torch.tensor(encoded.input_ids), len(encoded.input_ids))
    assert max(map(len, windows)) <= 6
    assert len(index) == len(encoded.input_ids)
    read = student.convert_ids_to_tokens(torch.cat(windows)[index].tolist())
    for token, (start, end) in zip(read, encoded.offset_mapping, strict=True):
        if end > start and text[end - 1].isascii() and text[end - 1].isalnum():
            assert token == "[UNK]" or text[end - 1].lower() in token


def test_the_teachers_special_tokens_and_padding_read_the_students_outermost():
    ids = torch.tensor(tiny_pipelines.tokenizer("clip")("a fox", padding="max_length", max_length=9).input_ids)
    (window,), index = bridge(tiny_pipelines.tokenizer("clip"), tiny.word_piece_tokenizer())(ids, 9)
    read = tiny.word_piece_tokenizer().convert_ids_to_tokens(window[index].tolist())
    assert read[:2] == ["[CLS]", "a"]
    assert read[-3:] == ["[SEP]"] * 3


@pytest.mark.parametrize(
    "settings",
    [
        ["adapter.attention_blocks=1", "data.template=Describe: {prompt}"],
        ["model.lora.rank=2", "teacher.padding=masked"],
    ],
)
def test_the_export_takes_the_teachers_ids_and_gives_the_validation_that_was_reported(world, settings):
    other_student(max_position_embeddings=12)
    recipe = [world.distill_hidden, "model.name=other", *settings]
    run(*recipe)
    cache = TargetCache(folder_from("cache", *recipe))
    shutil.rmtree("other")
    encoder, errors, spreads = AutoModel.from_pretrained("run/model", trust_remote_code=True), 0, 0
    for example in (example for example in cache if example.kind == "val"):
        mask = (torch.arange(len(example.ids)) < len(example.ids) - example.masked).long()
        errors += (encoder(example.ids[None], mask[None]).last_hidden_state[0] - example.y)[1:].square().sum()
        spreads += (example.y[1:] - torch.tensor(cache.meta["mean"])).square().sum()
    assert summary("run")["val"]["r2"] == pytest.approx((1 - errors / spreads).item(), abs=3e-3)
    assert len(load_encoder("run").encode(["", "雪 🦊"])) == 2
    halved = load_encoder("run", dtype=torch.bfloat16)
    assert {weight.dtype for weight in halved.student.parameters()} == {torch.bfloat16}
    assert {weight.dtype for weight in halved.adapter.parameters()} == {torch.float32}


def test_the_teachers_embeddings_help_and_a_resume_needs_no_teacher(world):
    other_student()
    shutil.copytree(world.teacher, "teacher")
    recipe = [world.distill_hidden, "model.name=other", "teacher.name=teacher", "cache_dir=cache"]
    run(*recipe, "out=without", "adapter.token_embeddings=0")
    run(*recipe, "out=whole")
    assert summary("whole")["val"]["r2"] > summary("without")["val"]["r2"] + 0.05
    run(*recipe, "out=parts", "train.stop_at=2")
    for gone in ("teacher", *Path("cache").glob("embeddings-*")):
        shutil.rmtree(gone)
    run(*recipe, "out=parts")
    assert_identical("whole", "parts")


def test_it_stands_in_for_a_pipelines_encoder_and_is_saved_with_it():
    folder, short = tiny_pipelines.save_whole_flux("pipe"), {"max_sequence_length": 64}
    run(tiny_pipelines.write_recipe(Path(), folder, "t5", pipeline_args=short), f"model.name={other_student()}")
    load = tiny_pipelines.diffusers.DiffusionPipeline.from_pretrained
    load(folder, text_encoder_2=load_encoder("run")).save_pretrained("saved")
    with torch.no_grad():
        pipes = load(folder), load("saved", trust_remote_code=True)
        wanted, found = (pipe.encode_prompt(tiny_pipelines.HELD, **short)[0].flatten(0, 1) for pipe in pipes)
    r2 = 1 - (found - wanted).square().sum() / (wanted - wanted.mean(0)).square().sum()
    assert summary("run")["val"]["r2"] == pytest.approx(r2.item(), abs=0.03)


def test_a_frozen_student_is_not_given_another_familys_ids(world):
    other_student()
    message = refusal(world.distill_hidden, "model.name=other", f"model.tokenizer={world.teacher}", "cache_dir=cache")
    assert "remove it" in message
    assert not list(Path("cache").glob("targets-*"))


def test_a_student_from_a_config_is_trained(world):
    config = json.dumps({"model_type": "llama", **tiny.DECODER})
    recipe = [world.distill_hidden, "model.name=null", f"model.config={config}", "data.val_size=0"]
    run(*recipe, "out=trained")
    run(*recipe, "out=frozen", "adapter.train_student=false")
    name = "model.safetensors:student.layers.0.mlp.up_proj.weight"
    assert not torch.equal(tensors_in("trained/model")[name], tensors_in("frozen/model")[name])


def test_eval_scores_unseen_tokens_apart_and_the_run_says_when_it_saw_few(world):
    Path("few.txt").write_text("\n".join(f"a {'red ' * n}fox" for n in range(12)), "utf-8")
    Path("held.txt").write_text("a red fox 7\na red red fox at Quay")
    assert "data.bundled_prompts=true adds" in run(world.distill_hidden, "data.sources=few.txt", "data.val_size=0")
    val = json.loads(folder_from("eval", "run", "data.validation=held.txt").read_text("utf-8"))["val"]
    seen = {i for line in Path("few.txt").read_text("utf-8").splitlines() for i in tiny.tokenizer()(line).input_ids}
    held = [
        i for line in Path("held.txt").read_text("utf-8").splitlines() for i in tiny.tokenizer()(line).input_ids[1:]
    ]
    assert val["by_frequency"]["never seen"]["tokens"] == sum(i not in seen for i in held)
    assert val["by_frequency"]["never seen"]["r2"] < val["by_frequency"]["often seen"]["r2"]


def test_an_export_has_the_tokenizer_that_the_student_was_trained_with(world):
    run(world.distill_hidden, f"model.name={other_student()}")
    tiny.tokenizer().save_pretrained("other")
    ids = torch.tensor([tiny.tokenizer()("a fox in the snow").input_ids])
    again = load_encoder(folder_from("export", "run", "--to", "again"))
    assert torch.equal(again(ids).last_hidden_state, load_encoder("run")(ids).last_hidden_state)


def students_tokens(teacher, student, text):
    """For each of the teacher's tokens, the student's token that it reads."""
    ids = teacher(text, add_special_tokens=False).input_ids
    windows, index = bridge(teacher, student)(torch.tensor(ids), len(ids))
    return student.convert_ids_to_tokens(torch.cat(windows)[index].tolist())


def test_a_student_that_trims_its_offsets_reads_the_same_tokens():
    teacher, trimming = tiny.byte_fallback_tokenizer(), copy.deepcopy(tiny.tokenizer())
    trimming.backend_tokenizer.post_processor = processors.ByteLevel(add_prefix_space=False, trim_offsets=True)
    text = "fox on a red kite"
    assert students_tokens(teacher, trimming, text) == students_tokens(teacher, tiny.tokenizer(), text)


def test_the_bytes_of_a_character_do_not_read_later_words():
    read = students_tokens(tiny.byte_fallback_tokenizer(), tiny.word_piece_tokenizer(), "雪の森雪 red fox")
    assert set(read[:12]) <= {"[CLS]", "[UNK]"}
