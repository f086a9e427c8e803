"""A teacher that is read from its files a part at a time, against the same model as transformers loads it."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
import tiny_pipelines
from stillhouse.corpus.examples import Example
from stillhouse.engine.precision import DTYPES
from stillhouse.errors import UserError
from stillhouse.models import loading, stored_weights
from stillhouse.recipe import schema
from stillhouse.targets import room
from stillhouse.targets.teacher import Teacher
from tracing import TensorPeak

CPU, IDS = torch.device("cpu"), torch.arange(3, 20)
NETWORKS = {
    **{family: lambda family=family: tiny.model(family) for family in (*tiny.FAMILIES, *tiny.RECURRENT)},
    **{name: lambda name=name: tiny_pipelines.encoder(name) for name in ("umt5", "qwen2.5vl", "qwen3vl", "mistral3+")},
    "qwen3.5": tiny.multimodal,
    "loud t5": tiny.loud_t5,
}


def teacher_of(layers, precision="fp32", max_memory=1, **spec):
    spec = schema.Teacher(name="model", max_memory=max_memory, **spec)
    return Teacher(Path("model"), spec, precision, CPU, None, layers)


def targets_of(teacher, ids=IDS):
    example = Example(ids, "a test", torch.ones(len(ids)) if teacher.logits else None)
    return teacher.targets([example], teacher.batching())[0]["y"]


@torch.no_grad()
def by_transformers(layer, precision="fp32"):
    model = loading.load_tower(Path("model"), schema.Teacher(name="model"), DTYPES[precision])
    output = model(input_ids=IDS[None], attention_mask=torch.ones_like(IDS)[None], output_hidden_states=True)
    return (output.last_hidden_state if layer == -1 else output.hidden_states[layer])[0]


@pytest.fixture
def read(monkeypatch):
    """The names of the weights that have been read from files."""
    names, in_files = [], stored_weights.in_files

    def noting(files):
        return {name: lambda n=name, r=read: names.append(n) or r() for name, read in in_files(files).items()}

    monkeypatch.setattr(stored_weights, "in_files", noting)
    return names


@pytest.mark.parametrize("family", NETWORKS)
def test_each_layer_is_that_of_transformers_bit_for_bit(family):
    NETWORKS[family]().bfloat16().save_pretrained("model", max_shard_size="40KB")
    for layer, precision in ((-1, "fp16"), (1, "fp32"), (-2, "bf16"), (0, "fp32")):
        assert torch.equal(targets_of(teacher_of([layer], precision)), by_transformers(layer, precision))


@pytest.mark.parametrize("family", ["llama", "phi", "gemma2", "qwen3_moe", "qwen2.5vl", "qwen3.5"])
def test_a_streamed_language_models_head_gives_its_logits(family):
    (model := NETWORKS[family]()).save_pretrained("model")
    teacher = teacher_of([schema.HEAD_INPUT])
    with torch.no_grad():
        wanted = model(input_ids=IDS[None, :-1]).logits[0]
    torch.testing.assert_close(teacher.head().apply(torch.Tensor.float).logits(targets_of(teacher)), wanted)


@pytest.mark.parametrize("max_memory", [1, None], ids=["streamed", "resident"])
def test_only_the_layers_up_to_the_deepest_that_is_wanted_are_read(read, max_memory):
    tiny_pipelines.encoder("qwen3vl").save_pretrained("model")
    targets_of(teacher_of([2, 4], max_memory=max_memory))
    assert {name.partition(".layers.")[2][:1] for name in read} == {"", "0", "1", "2", "3"}
    assert not [name for name in read if "visual" in name or "lm_head" in name]


@pytest.mark.parametrize("family", ["t5", "umt5", "qwen3.5"])
def test_a_streamed_teacher_keeps_no_embedding_on_the_device(family):
    NETWORKS[family]().save_pretrained("model")
    targets_of(teacher := teacher_of([-1]))
    assert all(weight.is_meta for weight in teacher.model.parameters() if len(weight) == tiny.VOCABULARY)


def test_the_head_does_not_come_along_with_each_batch(read):
    tiny.model("phi").save_pretrained("model")
    targets_of(teacher_of([schema.HEAD_INPUT]))
    assert "lm_head.weight" not in read


def test_a_resident_teacher_reads_each_weight_once_and_a_tied_one_too(read):
    tiny.model().save_pretrained("model")
    teacher = teacher_of([schema.HEAD_INPUT], max_memory=None)
    targets_of(teacher), targets_of(teacher), teacher.head()
    assert sorted(read) == sorted(load_file("model/model.safetensors"))


def test_pickled_weights_and_an_adapter_stream_too():
    model = tiny.model()
    model.config.save_pretrained("model")
    torch.save(model.state_dict(), "model/pytorch_model.bin")
    plain = targets_of(teacher_of([-1]))
    assert torch.equal(plain, by_transformers(-1))
    lora = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    peft.get_peft_model(model.model, lora).save_pretrained("model")
    adapted = teacher_of([-1])
    assert all(weight.is_meta for weight in adapted.model.layers.parameters())
    assert torch.equal(targets_of(adapted), by_transformers(-1))
    assert not torch.equal(targets_of(adapted), plain)


@pytest.mark.parametrize(("weight", "message"), [(None, "lacks 1 weights"), (torch.ones(2, 2), r"is \[2, 2\]")])
def test_a_weight_that_is_missing_or_misshapen_is_refused_by_name(weight, message):
    tiny.model().save_pretrained("model")
    weights = load_file("model/model.safetensors", backend="pread") | {"model.layers.1.mlp.up_proj.weight": weight}
    save_file({name: x.clone() for name, x in weights.items() if x is not None}, "model/model.safetensors")
    with pytest.raises(UserError, match=message) as refusal:
        targets_of(teacher_of([-1]))
    assert "layers.1.mlp.up_proj.weight" in str(refusal.value)


def loud_gemma():
    """A real Gemma 3 has its large values in the residual stream, from the gains of its norms."""
    model = tiny.loud(tiny.model("gemma3_text"))
    model.model.layers[0].post_feedforward_layernorm.weight.data[:2] = 6e4
    return model


def loud_gpt2():
    model = tiny.model("gpt2")
    for layer in (model.transformer.h[0].mlp.c_fc, model.transformer.h[0].mlp.c_proj):
        layer.weight.data *= 1e4
    return model


def loud_falcon():
    """It multiplies by its weights' transposes itself."""
    model = transformers.FalconModel(transformers.FalconConfig(**tiny.COMMON | tiny.FAMILIES["bert"]))
    for layer in (model.h[0].mlp.dense_h_to_4h, model.h[0].mlp.dense_4h_to_h):
        layer.weight.data *= 1e4
    return model


def loud_experts():
    model = tiny.model("qwen3_moe")
    for weight in model.model.layers[0].mlp.experts.parameters():
        weight.data *= 1e3
    return model


def loud_recurrent():
    return tiny.loud(tiny.model("qwen3_5_text"))


@pytest.mark.parametrize("make", [loud_gemma, loud_gpt2, loud_falcon, loud_experts, loud_recurrent])
def test_a_model_that_overflows_fp16_gives_what_fp32_does(make):
    make().save_pretrained("model")
    assert not by_transformers(-1, "fp16").isfinite().all()
    found, wanted = targets_of(teacher_of([-1], "fp16")), by_transformers(-1)
    assert (found - wanted).norm() < 0.005 * wanted.norm()


def test_a_quantized_model_that_overflows_fp16_gives_what_fp32_does():
    tiny.loud(tiny.model(hidden_size=64, intermediate_size=64, head_dim=16)).save_pretrained("model")
    narrow, wide = (teacher_of([-1], precision, None, quantize="4bit") for precision in ("fp16", "fp32"))
    found, wanted = targets_of(narrow), targets_of(wide)
    assert narrow.is_widened
    assert (found - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("family", ["t5", "qwen3", "gemma3_text", "qwen3_5_text"])
def test_a_streamed_teachers_batches_and_weights_fill_the_memory_and_stay_within_it(family, monkeypatch):
    sizes = {"d_model": 128, "d_ff": 512, "num_layers": 24} if family == "t5" else {"hidden_size": 128}
    if family != "t5":
        kinds = tiny.config(family).layer_types * 12
        sizes |= {"intermediate_size": 512, "num_hidden_layers": 24, "layer_types": kinds}
    tiny.model(family, **sizes).save_pretrained("model")
    free = 10 * 2**20
    monkeypatch.setattr(room, "free_memory", lambda device: free)
    monkeypatch.setattr(room, "CPU_ACTIVATION_FACTOR", 1)  # as on a card
    teacher, peaks, forward = teacher_of([-2], max_memory=None), [], Teacher.forward
    monkeypatch.setattr(teacher.room.stream._reader, "submit", lambda *_: None)  # what it reads ahead is on the host

    def watched(self, batch, packed):
        with TensorPeak(*self.model.parameters()) as counter:
            found = forward(self, batch, packed)
        peaks.append(counter.peak)
        return found

    monkeypatch.setattr(Teacher, "forward", watched)
    teacher.targets([Example((torch.arange(64) + n) % 400, "a test") for n in range(40)], teacher.batching())
    assert len(peaks) > 1
    assert 0.8 * free < max(peaks) < 0.95 * free
