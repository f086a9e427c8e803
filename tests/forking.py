"""`accelerate launch` and its ranks as forks of a process that has imported the libraries.

Importing them takes most of a tiny launch. Each rank is still a new process, which imports Stillhouse for itself.
Tests of what the launcher does with a signal or an error use `harness.start`, as a user would.
"""

import gc
import multiprocessing
import os
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

LIBRARIES = [
    "accelerate.commands.launch",
    "deepspeed",
    "matplotlib.figure",
    "peft",
    "torch.distributed.run",
    "transformers.models.llama.modeling_llama",
    "wandb",
]
WITHOUT_A_GPU = {"CUDA_VISIBLE_DEVICES": ""}  # DeepSpeed chooses its device as it is imported


class Forked:
    """Has as much of `subprocess.Popen` as `harness.finish` needs."""

    def __init__(self, arguments, environment, cwd):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(LIBRARIES)
        self.folder = tempfile.TemporaryDirectory()
        self.output = Path(self.folder.name, "output")
        self.process = context.Process(target=_launch, args=(arguments, environment, cwd or Path.cwd(), self.output))
        with patch.dict(os.environ, WITHOUT_A_GPU):
            self.process.start()

    @property
    def returncode(self):
        return self.process.exitcode

    def communicate(self, timeout):
        self.process.join(timeout)
        if self.process.is_alive():  # or a launch that hangs would pass for one that failed
            raise subprocess.TimeoutExpired("accelerate launch", timeout)
        with self.folder:
            return self.output.read_text("utf-8"), None

    def terminate(self):
        self.process.terminate()


def _launch(arguments, environment, cwd, output):
    from accelerate.commands.launch import launch_command, launch_command_parser

    gc.freeze()  # or each rank would copy the libraries' memory as it collects garbage
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    with output.open("wb") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    options = launch_command_parser().parse_args(arguments)
    options.run_path, options.start_method = True, "fork"  # accelerate hands these on to torchrun
    launch_command(options)
