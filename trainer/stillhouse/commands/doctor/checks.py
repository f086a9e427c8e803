"""The checks, and the report of them."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from stillhouse import console
from stillhouse.commands.doctor import samples, timing
from stillhouse.commands.doctor.samples import STEPS, TASKS, sample_recipe, steps_of
from stillhouse.commands.train import train
from stillhouse.engine import machine
from stillhouse.engine.checkpoints import Checkpoints
from stillhouse.engine.launch_config import Launch
from stillhouse.engine.meters import collecting_quickly
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import Failure
from stillhouse.files import storage

TOLERANCE = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 5e-2}
LAUNCHER_VARIABLES = ("ACCELERATE_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


def doctor(speed: bool = False) -> None:
    machine.describe()
    with _checking("starting"):
        ranks = Ranks()
    with _workshop(ranks) as folder, _training_on_the_cpu(folder, ranks) as reference, collecting_quickly():
        for task in TASKS:
            _train_three_ways(folder, task)
        precision = Checkpoints(folder / "here" / TASKS[0]).all()[-1].info["recipe"]["train"]["precision"]
        machine.describe_launch(ranks, Launch.of(ranks), precision)

        problems = []
        with ranks.together("training on the CPU"):
            if reference:
                _wait_for(reference, folder)
                problems = _compare(folder, TOLERANCE[precision])
        with _checking("timing a step"):
            lines = timing.of_a_deep_model(folder, ranks, precision)
            lines += timing.of_compiling(folder, ranks, precision) if speed else []
        console.say("\n".join(["", *lines]))
    if problems := ranks.gather(problems)[0]:
        raise Failure("this machine does not train correctly:" + "".join(f"\n  {problem}" for problem in problems))
    console.say("All checks passed", "green")


@contextmanager
def _checking(what: str) -> Iterator[None]:
    """Keeps a run's own output out of the report. A refusal is a failed check here, so it ends with status 1."""
    try:
        with console.silenced():
            yield
    except Failure as error:
        raise Failure(f"{what} failed: {error}") from None


@contextmanager
def _workshop(ranks: Ranks) -> Iterator[Path]:
    """A temporary folder with the tiny models. Several machines share the working directory, but not /tmp."""
    with ExitStack() as stack:
        folder = Path()
        with _checking("making the tiny models"), ranks.together("writing them"):
            if ranks.main:
                parent = None if ranks.on_one_machine else Path.cwd()
                temporary = tempfile.TemporaryDirectory(
                    prefix="stillhouse-doctor-", dir=parent, ignore_cleanup_errors=True
                )
                folder = Path(stack.enter_context(temporary))
                samples.write_models(folder)
        yield ranks.gather(folder)[0]


@contextmanager
def _training_on_the_cpu(folder: Path, ranks: Ranks) -> Iterator[subprocess.Popen[bytes] | None]:
    """Rank 0 starts a process that knows nothing of the launcher or the cards, and that works meanwhile."""
    if not ranks.main:
        yield None
        return
    environment = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
    environment |= {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", samples.__name__, str(folder)]
    with (
        (folder / "cpu.log").open("wb") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def _wait_for(reference: subprocess.Popen[bytes], folder: Path) -> None:
    if reference.wait():
        last_lines = (folder / "cpu.log").read_text(errors="replace").splitlines()[-20:]
        raise Failure("training on the CPU failed:\n" + "\n".join(last_lines))


def _train_three_ways(folder: Path, task: str) -> None:
    """Without dropout, to compare with the CPU; with it; and with it again, from the middle of that run."""
    middle = Checkpoints(folder / "unbroken" / task).path(STEPS // 2)
    runs = [
        ("student", "here", []),
        ("with_dropout", "unbroken", [f"checkpoint.every={STEPS // 2}", f"checkpoint.keep={STEPS}"]),
        ("with_dropout", "resumed", [f"checkpoint.resume_from={middle}"]),
    ]
    console.say(f"Training {task}")
    for model, out, overrides in runs:
        recipe = sample_recipe(folder, task, model, out, *overrides)
        with _checking(task):
            train(recipe)


def _compare(folder: Path, tolerance: float) -> list[str]:
    """Prints a row for each task, and returns what is wrong."""
    rows, problems = [], []
    for task in TASKS:
        here, cpu = (steps_of(folder / out / task) for out in ("here", "cpu"))
        # AdamW hides a gradient of the wrong size from the losses, so the first one's norm is compared too.
        ours, theirs = (torch.tensor([steps[0]["grad_norm"], *(row["loss"] for row in steps)]) for steps in (here, cpu))
        difference = float((ours / theirs - 1).abs().max())
        exact = _last_state(folder / "unbroken" / task) == _last_state(folder / "resumed" / task)
        if not difference <= tolerance:
            problems.append(f"{task}: the losses or the gradient differ from the CPU's by {difference:.2%}")
        if not exact:
            problems.append(f"{task}: a resumed run ends with other weights than an unbroken one")
        losses = f"{here[0]['loss']:.4g} to {here[-1]['loss']:.4g}"
        rows.append([task, losses, f"{difference:.3%}", "bit for bit" if exact else "differs"])
    console.table(["task", f"loss over {STEPS} steps", f"from the CPU's (limit {tolerance:.1%})", "resume"], rows)
    return problems


def _last_state(run_folder: Path) -> list[str]:
    """Checksums of the last weights and optimizer state."""
    files = Checkpoints(run_folder).path(STEPS).glob("tensors_*.safetensors")
    return [storage.read_digest(file) for file in sorted(files)]
