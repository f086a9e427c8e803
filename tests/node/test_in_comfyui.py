"""From the encoder's file to conditioning in a real ComfyUI, against that ComfyUI's own encoder."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import in_comfyui as there
import tiny_comfyui
from harness import summary
from tiny_comfyui import HELD, Trained, r2

pytestmark = pytest.mark.skipif(not there.ROOT.is_dir(), reason="launch/test.sh installs the ComfyUI for these")
TEXT, WEIGHTED = "a red kite over the harbour at dawn", "a (red kite:1.4) over the (harbour:0.6) at dawn"
RUN_HERE = [title for title in tiny_comfyui.PIPELINES if "klein" not in title]
# How many tokens of the conditioning stand before a prompt's own, and how many of the text after them.
AROUND = {"Lumina 2": (1, 0), "Z-Image": (3, 5), "Qwen-Image": (0, 5)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("files"), {}
    return lambda title: runs.get(title) or runs.setdefault(title, Trained(folder, title).train())


@pytest.fixture(scope="module")
def flux(trained):
    return trained("Flux.1")


@pytest.fixture(scope="module")
def call(flux):
    with there.running(flux.comfyui) as call:
        yield call


@pytest.fixture(scope="module")
def clip_l(flux):
    tiny_comfyui.save_clip_l(flux.file.with_name("clip_l.safetensors"))
    return "clip_l.safetensors"


def both(call, run, texts):
    return call(there.encode_all, there.student, run.ours, texts), call(
        there.encode_all, there.original, run.theirs, texts
    )


def what_is_read(states, more):
    return states[more["attention_mask"][0] == 1] if "attention_mask" in more else states[states.any(1)]


@pytest.mark.parametrize("title", RUN_HERE)
def test_what_the_run_reports_is_what_comfyui_gets(title, trained, call):
    run = trained(title)
    found, right = ([what_is_read(*pair) for pair in side] for side in both(call, run, HELD))
    words, (before, after) = tiny_comfyui.tokenizer(run.encoder.words), AROUND.get(title, (1, 1))
    lengths = [len(x) if title in AROUND else len(words(text).input_ids) for text, x in zip(HELD, right, strict=True)]
    own = ([x[before : length - after] for x, length in zip(side, lengths, strict=True)] for side in (found, right))

    reported = summary(run.out)["val"]["comfyui"]
    assert reported["r2"] > 0.1
    assert r2(*own) == pytest.approx(reported["r2"], abs=0.005)
    assert r2(found, right) == pytest.approx(reported["all_r2"], abs=0.02)
    for printed in (run.printed, run.exported):
        assert f"{reported['r2']:.4g}" in printed


@pytest.mark.parametrize("title", ["Flux.1", "Chroma", "LTX", "Wan", "Lumina 2"])
def test_prompt_weights_move_the_states_from_the_same_empty_row(title, trained, call):
    """A weight of 0 leaves only that row's states."""
    texts = [
        WEIGHTED,
        WEIGHTED.replace("1.4", "0").replace("0.6", "0"),
        WEIGHTED.replace("1.4", "1").replace("0.6", "1"),
    ]
    (weighted, zeroed, plain), (_, right, rights_plain) = (
        [x for x, _ in side] for side in both(call, trained(title), texts)
    )
    moved = np.flatnonzero(np.abs(right - rights_plain).max(1) > 1e-3)
    assert len(moved) >= 3
    assert weighted[moved[0]] == pytest.approx(zeroed[moved[0]] + 1.4 * (plain - zeroed)[moved[0]], abs=1e-3)
    tolerance = 0.5 if title == "Flux.1" else 0.01  # its row depends on the length, so the student has to learn it
    assert np.linalg.norm((zeroed - right)[moved]) <= tolerance * np.linalg.norm(right[moved])


@pytest.mark.parametrize("title", ["Flux.1", "LTX", "Lumina 2", "Z-Image"])
def test_prompts_of_any_length_have_the_originals_shape(title, trained, call):
    for (found, more), (right, rights_more) in zip(*both(call, trained(title), ["", " ".join(HELD * 6)]), strict=True):
        assert found.shape == right.shape
        assert np.isfinite(found).all()
        assert np.array_equal(more.get("attention_mask"), rights_more.get("attention_mask"))
    assert len(found) > 700


def test_several_layers_and_masked_padding_are_given_as_klein_reads_them(trained, call):
    run = trained("Flux.2 klein")
    sides = call(there.as_klein, run.ours, run.theirs, tiny_comfyui.KLEIN_LAYERS, HELD)
    found, right = ([states for states, _ in side] for side in sides)
    assert found[0].shape == (512, 3 * 32)
    assert r2(found, right) == pytest.approx(summary(run.out)["val"]["comfyui"]["all_r2"], abs=0.03)
    message = call(there.refusal, there.student, run.name, "lumina2")
    assert "asks for hidden_states[28], and this student for Flux.2 klein learned hidden_states[9], " in message


def test_it_is_a_real_clip_without_the_teacher(flux, call):
    is_a_clip, size, has_meta_weights = call(there.weights_held, flux.ours)
    assert is_a_clip
    assert size < flux.file.with_name("flux.safetensors").stat().st_size
    assert not has_meta_weights


def test_the_loader_offers_students_apart_from_the_other_files(flux, call):
    flux.file.with_name("unfinished.safetensors").write_bytes(b"\xff" * 9)
    choices = call(there.choices)
    assert "flux.safetensors" in choices["student"]
    assert choices["other"][0] == "none"
    assert flux.file.name in set(choices["other"]) - set(choices["student"])


def test_clip_l_beside_it_is_comfyuis_own_and_takes_a_lora(flux, clip_l, call):
    lora = {}
    for layer, width in (
        ("lora_te_text_model_encoder_layers_0_mlp_fc2", 3072),
        ("lora_te2_encoder_block_0_layer_0_SelfAttention_q", 32),
    ):
        lora |= {
            f"{layer}.lora_down.weight": torch.ones(1, width),
            f"{layer}.lora_up.weight": torch.randn(768 if width > 32 else 32, 1),
        }
    (flux.comfyui / "models/loras").mkdir()
    save_file(lora, flux.comfyui / "models/loras/style.safetensors")
    (states, changed), (plain_states, plain) = call(
        there.with_lora, flux.ours | {"other": clip_l}, TEXT, "style.safetensors"
    )
    ((_, right),) = call(there.encode_all, there.stock_clip, {"file": clip_l}, [TEXT])

    assert np.array_equal(plain["pooled_output"], right["pooled_output"])
    assert not np.allclose(changed["pooled_output"], plain["pooled_output"], atol=1e-2)
    assert np.array_equal(states, plain_states)


def test_sd3_has_its_other_encoders_states_first(clip_l, trained, call):
    run = trained("SD3")
    alone, _ = call(there.encode_narrowly, run.ours, TEXT)
    beside, more = call(there.encode_narrowly, run.ours | {"other": clip_l}, TEXT)
    assert (len(alone), len(beside)) == (77, 154)
    assert np.array_equal(beside[77:], alone)
    assert more["pooled_output"][0, :768].any()


def test_compare_shows_the_r2_of_one_prompt(flux, trained, call):
    end = len(tiny_comfyui.tokenizer("t5")(TEXT).input_ids) - 1
    for run, own in ((flux, slice(1, end)), (trained("Qwen-Image"), slice(0, -5))):
        ((found, _),), ((right, _),) = both(call, run, [TEXT])
        report, of_its_tokens, of_all = call(there.compare, run.theirs, run.ours, TEXT)
        assert of_its_tokens == pytest.approx(r2([found[own]], [right[own]]), abs=1e-4)
        assert of_all == pytest.approx(r2([found], [right]), abs=1e-4)
        assert f"{of_its_tokens:.3f}" in report
    assert "same type" in call(there.refusal, there.compare, trained("Chroma").theirs, flux.ours, TEXT)


def test_a_student_for_another_encoder_is_refused_with_both_names(trained, call):
    message = call(there.refusal, there.student, trained("Wan").name, "flux")
    assert "umt5 encoder of Wan (original_wan.safetensors)" in message
    assert "t5 encoder of Flux.1" in message


def test_another_layer_is_refused_with_both_names(flux, call):
    message = call(there.refusal, there.with_setting, flux.ours, TEXT, "clip_layer", -2)
    assert "hidden_states[1] after the final norm" in message
    assert "learned last_hidden_state" in message
    ((right, _),) = call(there.encode_all, there.student, flux.ours, [TEXT])
    assert np.array_equal(call(there.with_setting, flux.ours, TEXT, "clip_layer", -1)[0], right)


def test_what_a_student_has_not_learned_is_refused(flux, trained, call):
    chroma = trained("Chroma")
    assert "set `type` to chroma" in call(there.refusal, there.student, chroma.name, "flux")
    padded = ("set_tokenizer_option", "t5xxl_min_padding", 1)
    assert "min_padding" in call(there.refusal, there.with_setting, chroma.ours, TEXT, *padded)
    assert "pictures" in call(there.refusal, there.with_a_picture, trained("Qwen-Image").ours)
    (flux.comfyui / "models/embeddings").mkdir()
    save_file({"t5xxl": torch.ones(1, 32)}, flux.comfyui / "models/embeddings/mine.safetensors")
    assert "embedding:" in call(there.refusal, there.encode_all, there.student, flux.ours, ["a kite embedding:mine"])


def test_a_student_for_flux_serves_the_other_families_of_its_encoder(flux, trained, call):
    (found, _), (right, _) = (
        call(there.encode_all, there.student, flux.ours | {"type": kind}, [TEXT])[0] for kind in ("ltxv", "chroma")
    )
    assert np.array_equal(found[: len(right)], right)


def test_the_wrong_files_are_refused(flux, trained, clip_l, call):
    assert "is not a student" in call(there.refusal, there.student, flux.file.stem, "flux")
    assert "is not clip_l" in call(there.refusal, there.student, flux.name, "flux", flux.file.name)
    assert "no second text encoder" in call(there.refusal, there.student, flux.name, "chroma", clip_l)


def test_comfyuis_own_loaders_stop_at_a_student(flux, call):
    for files in (["flux.safetensors"], ["flux.safetensors", "flux.safetensors"]):
        with pytest.raises(RuntimeError, match="size mismatch"):
            call(there.in_the_stock_loader, *files)


@pytest.mark.parametrize("change", ["embeddings", "ids", "layer", "output", "template", "class"])
def test_a_comfyui_whose_inside_has_changed_is_refused_as_it_loads(change, flux, call):
    assert "ComfyUI" in call(there.refusal, there.after_a_change, change, flux.ours)


@pytest.mark.parametrize("version", ["4.50", "4.57"])
def test_the_transformers_of_an_older_comfyui_gives_the_same(version, flux, trained, call):
    if not (libraries := Path(sys.prefix, f"transformers-{version}")).is_dir():
        pytest.skip("launch/test.sh installs it")
    runs, with_a_qwen3 = [flux, trained("Wan"), trained("Lumina 2")], trained("Z-Image")
    with there.running(flux.comfyui, libraries) as older:
        for run in runs if version == "4.50" else [*runs, with_a_qwen3]:
            ((found, _),), ((right, _),) = (c(there.encode_all, there.student, run.ours, [TEXT]) for c in (older, call))
            assert found == pytest.approx(right, abs=1e-3)
        if version == "4.50":  # Qwen3 came in the next release
            assert "upgrade transformers" in older(there.refusal, there.student, **with_a_qwen3.ours)


def test_a_stored_student_still_loads(flux, call):
    """The node refuses one that does not give the states that it was saved with."""
    shutil.copy(Path(__file__).parents[1] / "format_v3/student.safetensors", flux.file.parent)
    ((states, _),) = call(there.encode_all, there.student, {"name": "student", "type": "chroma"}, [TEXT])
    assert states.shape == (len(tiny_comfyui.tokenizer("t5")(TEXT).input_ids), 2)


def test_a_copy_of_the_file_alone_is_enough(flux, call):
    shutil.copyfile(flux.file.with_name("flux.safetensors"), flux.file.with_name("from a friend.safetensors"))
    found, right = (
        call(there.encode_all, there.student, {"name": name, "type": "flux"}, [TEXT])
        for name in ("from a friend", "flux")
    )
    assert np.array_equal(found[0][0], right[0][0])
