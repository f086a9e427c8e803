import gc
import os
from pathlib import Path

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    ACCELERATE_USE_CPU="true",
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).with_name("quick_start"))])),
)

import pytest
from hypothesis import settings

from harness import World
from stillhouse import console
from stillhouse.training import run_folder

console.quiet_libraries()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("world"))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def without_old_objects_to_collect():
    """Each run ends with a garbage collection. Going through the libraries' objects takes a third of a tiny run."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def without_drawing(request, monkeypatch):
    """Drawing the curves takes another third. Launches of main.py draw them, as do tests marked `draws`."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(run_folder, "plot", lambda runs, path: path.write_text(repr(runs)))
