import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

from stillhouse import console

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
console.quiet_libraries()

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
# Page faults can halve a trainer's speed on a CPU, so every side of a comparison gets these.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}
REPORT = "report: "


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


def in_turns(commands, turns):
    """Runs each module in a process of its own, one turn at a time, and returns what each passed to `take_turns`.

    So a machine whose speed drifts slows all sides alike.
    """
    processes, reports = {}, {name: [] for name in commands}
    with ExitStack() as stack:
        for name in list(commands) * turns:
            if name in processes:
                print(file=processes[name].stdin, flush=True)
            else:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                command = [sys.executable, "-m", *commands[name]]
                processes[name] = stack.enter_context(subprocess.Popen(command, env=os.environ | ALLOCATOR, **pipes))
            line = next(line for line in processes[name].stdout if line.startswith(REPORT))
            reports[name].append(json.loads(line.removeprefix(REPORT)))
    return reports


def take_turns(report):
    print(f"\n{REPORT}{json.dumps(report)}", file=sys.__stdout__, flush=True)
    if not sys.stdin.readline():
        raise Enough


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
