"""launch/colab.ipynb in a real kernel. Colab's own module is a stand-in, and the models are tiny."""

import re
import shutil
import zipfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import tiny
import tiny_pipelines
from harness import assert_identical, posix_only, run, summary
from stillhouse.files import bundled

pytestmark = posix_only  # as Colab is
COLAB = """
import importlib.machinery, importlib.util, shutil, sys, types
spec = importlib.machinery.ModuleSpec("google.colab", None)
colab = sys.modules["google.colab"] = importlib.util.module_from_spec(spec)
colab.drive = types.SimpleNamespace(mount=lambda folder: None)
colab.files = types.SimpleNamespace(download=lambda file: shutil.copy(file, {downloads!r}))
"""
# The stop button sends this signal.
STOP_AT = """
import os, signal, time
from stillhouse.{module} import {kind}
real, calls = {kind}.{method}, []
def slowly(*arguments):
    calls.append(time.sleep(0.3))
    if len(calls) == {call}:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)
    return real(*arguments)
{kind}.{method} = slowly
"""
WORK = Path("drive/MyDrive/stillhouse-work")


def notebook(more=""):
    """Its cells by their headings. `more` is what the user writes under the first one's settings."""
    cells, heading = {"Colab": f"exec({COLAB.format(downloads=str(Path.cwd()))!r}, {{}})"}, None
    for cell in nbformat.read(bundled.ROOT / "launch/colab.ipynb", 4).cells:
        if cell.cell_type == "markdown":
            heading = re.findall("^## (.*)", cell.source, re.MULTILINE)[-1]
        else:
            cells[heading] = cell.source.replace("/content/drive", str(Path("drive").resolve()))
    cells["What to train"] += f"\n{more}"
    return cells


def in_a_new_kernel(*sources, **options):
    """What each cell gave."""
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    manager = NotebookClient(book, timeout=600, **options)
    manager.create_kernel_manager().transport = "ipc"
    return [cell.outputs for cell in manager.execute().cells]


def text_of(outputs):
    return "".join(output.get("text", "") for output in outputs)


def test_it_goes_from_nothing_to_a_download_and_resumes_after_a_disconnect():
    tiny.save(WORK / "google/flan-t5-base", tiny.sequence_to_sequence())
    tiny.save(WORK / "google/flan-t5-small", tiny.model("t5"))
    shorter = ["data.limit=60", "data.max_len=32", "adapter.layers=[1,2]", "adapter.width=16", "train.steps=10"]
    shorter += ["adapter.token_embeddings=8", "downstream=null", "log.wandb.mode=disabled"]
    cells = notebook(f"SETTINGS += {shorter}")
    begun = [cells[name] for name in ("Colab", "What to train", "Install")]

    stop = STOP_AT.format(module="training.step", kind="Stepper", method="take", call=6)
    stopped = text_of(in_a_new_kernel(*begun, stop, cells["Train"])[-1])
    assert "Saved at step 6 of 10" in stopped
    assert len(re.findall(r"\rtraining: \d/10", stopped)) >= 2
    assert "\x1b" not in stopped

    outputs = dict(zip(cells, in_a_new_kernel(*cells.values()), strict=True))
    assert "All checks passed" in text_of(outputs["Check the machine"])
    assert "Resuming from runs/trial/checkpoints/step-00000006" in text_of(outputs["Train"])
    assert "image/png" in outputs["The curves"][0].data
    assert "modeling_stillhouse.py" in zipfile.ZipFile("trial.zip").namelist()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(WORK)
        run("launch/recipes/t5_encoder.yaml", *shorter, "out=unbroken")
        assert_identical("unbroken", "runs/trial")


def test_an_interrupted_teacher_is_let_go_and_a_student_for_comfyui_comes_with_its_node():
    WORK.mkdir(parents=True)
    folder = WORK.resolve()
    recipe = tiny_pipelines.write_recipe(folder, tiny_pipelines.save_text_parts(folder / "flux", "Flux"), "t5")
    cells = notebook(f"RECIPE, SETTINGS = {str(recipe)!r}, []")
    stop = STOP_AT.format(module="targets.teacher", kind="Teacher", method="targets", call=1)
    held = "import gc; print(sum(issubclass(type(thing), Teacher) for thing in gc.get_objects()))"
    begun = [cells[name] for name in ("Colab", "What to train", "Install")]
    *_, interrupted, teachers, _, _ = in_a_new_kernel(
        *begun, stop, cells["Train"], held, cells["Train"], cells["Download"], allow_error_names=["KeyboardInterrupt"]
    )
    assert interrupted[-1].ename == "KeyboardInterrupt"
    assert text_of(teachers).split()[-1] == "0"
    assert summary(WORK / "runs/trial")["finished"]
    shutil.unpack_archive("trial.zip", "ComfyUI")
    assert Path("ComfyUI/models/text_encoders/trial.safetensors").is_file()
    assert Path("ComfyUI/custom_nodes/stillhouse/__init__.py").is_file()
