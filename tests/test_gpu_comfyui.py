"""From one file to a student on a GPU, and ComfyUI's loading and offloading of that student."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import in_comfyui as there
import one_files
from harness import run, summary
from test_gpu import on_one_card
from tiny_comfyui import Trained

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.skipif(not there.ROOT.is_dir(), reason="launch/test.sh installs the ComfyUI for these"),
]
TEXT = "a (red:1.4) kite over the harbour"


@pytest.mark.parametrize("title", ["Flux.1", "Z-Image"])
def test_a_student_from_a_scaled_file_encodes_alike_however_comfyui_offloads_it(title, tmp_path):
    trained = Trained(tmp_path, title)
    trained.save_teacher()
    trained.save_student()
    one_files.scaled(trained.file, {name: x.clone() for name, x in load_file(trained.file).items()})
    in_fp16 = ["train.precision=fp16", "teacher.precision=fp16", "teacher.max_memory=1", "train.loss_scale=128"]
    output = on_one_card("single_gpu", {"train": [*trained.arguments(), *in_fp16]})["train"]
    assert "error:" not in output, output[-600:]
    assert summary(trained.out)["val"]["comfyui"]["r2"] > 0.1
    run("export", trained.out, "--comfyui", trained.comfyui)

    with there.running(trained.comfyui) as call:
        ((on_the_cpu, _),) = call(there.encode_all, there.student, trained.ours, [TEXT])
    with there.running(trained.comfyui, cpu=False) as call:
        found, places = call(there.offloaded, trained.ours, TEXT)
    assert places == [{"cpu"}, {"cuda"}, {"cpu"}]
    for states in found:
        assert np.linalg.norm(states - on_the_cpu) < 0.01 * np.linalg.norm(on_the_cpu)
