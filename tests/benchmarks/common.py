import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from pathlib import Path

from stillhouse import console

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
console.quiet_libraries()

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
# Page faults can halve a trainer's speed on a CPU, so every side of a comparison gets these.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}


def absolute(path):
    return Path(path).resolve(strict=True)


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield


def write_recipe(name="recipe.yaml", **recipe):
    Path(name).write_text(json.dumps({"out": "run"} | recipe, default=str))
    return name


def gsm8k(path, **settings):
    source = {"path": path, "columns": {"prompt": "question", "completion": "answer"}}
    return {"sources": [source], "max_len": 512} | settings


def in_a_process(module, *arguments):
    """Runs a benchmark's one side by itself, and returns the JSON on its last line."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=os.environ | ALLOCATOR, text=True)
    return json.loads(output.splitlines()[-1])


def cost_of(*arguments):
    """Seconds and peak host bytes of a whole command."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "stillhouse", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def now():
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Enough(BaseException):
    """Leaves a run once it has been measured, before it saves."""
