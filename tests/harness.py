"""Running the real command line: in this process, or many commands in one real `accelerate launch`."""

import csv
import gc
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import tiny
from forking import WITHOUT_A_GPU, Forked
from stillhouse import cli
from stillhouse.engine.checkpoints import Checkpoints
from stillhouse.errors import UserError
from stillhouse.files import bundled
from stillhouse.health.step_files import read_rows
from stillhouse.stages.prepared import Prepared
from stillhouse.stages.targets import find_targets, write_targets
from stillhouse.stages.tokens import prepare_tokens
from stillhouse.tasks import lookup
from stillhouse.tasks.base import open_task

MAIN, DRIVER = bundled.ROOT / "trainer/main.py", Path(__file__).with_name("driver.py")
LAUNCHES = {
    "one": ("cpu", 1),
    "ddp2": ("cpu_ddp", 2),
    "ddp3": ("cpu_ddp", 3),
    "zero1": ("cpu_zero2_offload", 1),
    "zero2": ("cpu_zero2_offload", 2),
    "zero1_resident": ("zero2", 1),
    "zero2_resident": ("zero2", 2),
    "two_machines": ("multi_node", 2),
}
posix_only = pytest.mark.skipif(os.name == "nt", reason="it needs what only POSIX has")
TIMINGS = ("step_ms", "tokens_per_s")


class World:
    """A tiny teacher, tiny students, and a recipe for each task.

    Tests share its `cache_dir`, whose rounding is that of the test that filled it: threads and batch sizes change it.
    So a test that compares two caches bit for bit makes both itself.
    """

    def __init__(self, folder):
        self.folder = folder
        self.teacher = tiny.save(folder / "teacher", tiny.model(seed=1, hidden_size=48, num_hidden_layers=3))
        self.student = tiny.save(folder / "student", tiny.model())
        self.with_dropout = tiny.save(folder / "with_dropout", tiny.model(attention_dropout=0.1))
        self.prompts = folder / "prompts.txt"
        self.prompts.write_text(
            "".join((tiny.DATA / "prompts.txt").read_text("utf-8").splitlines(True)[:342:6]), "utf-8"
        )
        self.chats, self.text = tiny.DATA / "chats.jsonl", tiny.DATA / "text.txt"

        student, teacher = {"name": str(self.student)}, {"name": str(self.teacher), "shard_size": 16}
        chats = {"sources": [{"path": str(self.chats)}], "max_len": 128, "val_size": 5}
        scratch = {
            "model_type": "llama",
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
        }
        prompts = {
            "sources": [{"path": str(self.prompts)}],
            "max_len": 32,
            "val_size": 7,
            "negatives": ["blurry"],
            "probes": {"fox": "a fox in the snow"},
        }
        adapter = {"width": 32, "attention_blocks": 0}
        self.distill_hidden = self._recipe(
            "distill_hidden", model=student, teacher=teacher, data=prompts, adapter=adapter
        )
        self.distill_logits = self._recipe("distill_logits", model=student, teacher=teacher, data=chats)
        self.sft = self._recipe("sft", model=student, data=chats)
        self.pretrain = self._recipe(
            "pretrain",
            model={"config": scratch, "tokenizer": str(self.student)},
            data={"sources": [{"path": str(self.text)}], "max_len": 32},
        )

    def _recipe(self, task, **sections):
        common = {
            "out": "run",
            "cache_dir": str(self.folder / "cache"),
            "train": {"steps": 4, "batch_tokens": 192, "precision": "fp32", "eval_every": 10},
            "optim": {"lr": 3e-3, "warmup_steps": 2, "decay_steps": None},
            "log": {"wandb": {"mode": "disabled"}, "probe_tokens": 6},
        }
        path = self.folder / f"{task}.yaml"
        path.write_text(yaml.safe_dump({"task": task} | common | sections))
        return path


class Printed(str):
    """What a command printed. A path that a test looks for may have this system's separator in it."""

    def __contains__(self, text):
        return any(str.__contains__(self, form) for form in (text, text.replace("/", os.sep)))


def run(*arguments):
    """Runs a command in this process, and returns what it printed."""
    with redirect_stdout(io.StringIO()) as output:
        try:
            cli.execute(list(map(str, arguments)))
        except SystemExit as leaving:
            assert not leaving.code, output.getvalue()
        finally:
            cli.console.terminal.stderr = False
            if os.name == "nt":  # what the command had mapped must be let go, as it is when its process ends
                gc.collect()
    return Printed(output.getvalue())


def opened_task(recipe_file, *overrides):
    """A distillation task with its examples, as training would have it before `build`."""
    recipe, cpu = lookup.load_recipe(recipe_file, overrides), torch.device("cpu")
    cache = find_targets(recipe) or write_targets(prepare_tokens(recipe), cpu)
    return open_task(lookup.task_class(recipe.task), Prepared.from_cache(recipe, cache), cpu)


def refusal(*arguments, kind=UserError):
    with pytest.raises(kind) as caught:
        run(*arguments)
    return Printed(caught.value)


def folder_from(*arguments):
    return Path(run(*arguments).splitlines()[-1])


def inspected(*arguments):
    return [json.loads(line) for line in run("inspect", *arguments, "--json").splitlines()]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def skip_where_it_cannot_launch(config):
    if os.name == "nt" and config not in ("one", "cpu", "single_gpu"):
        pytest.skip("on Windows there is no DeepSpeed, and one rank")


def start(config, *arguments, options=(), cwd=None, python=sys.executable):
    """Starts `accelerate launch`. `config` is a key of LAUNCHES, or names an accelerate config."""
    words, environment = _launch_line(config, *options, *arguments)
    return subprocess.Popen(
        [python, "-m", "accelerate.commands.launch", *words],
        cwd=cwd,
        env=environment,
        encoding="utf-8",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def fork(config, *arguments, options=(), cwd=None):
    """As `start`, and quicker for the keys of LAUNCHES that go through torchrun."""
    if config == "one" or config not in LAUNCHES:
        return start(config, *arguments, options=options, cwd=cwd)
    return Forked(*_launch_line(config, *options, *arguments), cwd)


def _launch_line(config, *arguments):
    """The launcher's arguments and its environment. The keys of LAUNCHES hide any GPU."""
    skip_where_it_cannot_launch(config)
    name, ranks = LAUNCHES.get(config, (config, None))
    file = name if isinstance(name, Path) else bundled.ROOT / f"accelerate_configs/{name}.yaml"
    words = ["--config_file", file, "--main_process_port", free_port(), *(["--num_processes", ranks] if ranks else [])]
    environment = {name: value for name, value in os.environ.items() if name != "ACCELERATE_USE_CPU"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo"} | (WITHOUT_A_GPU if ranks else {})
    return list(map(str, [*words, *arguments])), environment


def installed_launcher():
    """A copy of run.sh or run.bat that takes this environment for its own, and installs nothing."""
    shutil.copytree(bundled.ROOT / "launch", "launch")
    file = Path("launch/launcher.py")
    instead = f"install, python = lambda extra: None, lambda: Path({sys.executable!r})\n"
    file.write_text(file.read_text("utf-8").replace("if __name__", f"{instead}if __name__"), "utf-8")
    return Path("launch", "run.bat" if os.name == "nt" else "run.sh")


def finish(process, succeeds=True):
    try:
        output = process.communicate(timeout=600)[0]
    finally:
        process.terminate()
    assert succeeds is None or (process.returncode == 0) == succeeds, output[-6000:]
    return Printed(output)


def launch(config, *arguments, succeeds=True, by=fork, **settings):
    return finish(by(config, MAIN, *arguments, **settings), succeeds)


def launch_many(config, commands, cwd=None, succeeds=True, options=(), by=fork):
    """Runs {name: arguments} in one launch.

    A dict among the arguments names faults. Returns rank 0's output by name.
    """
    with tempfile.TemporaryDirectory() as folder:
        jobs = Path(folder, "jobs.json")
        jobs.write_text(json.dumps(commands, default=str))
        output = finish(by(config, DRIVER, jobs, cwd=cwd, options=options), succeeds)
        if not succeeds:
            return output
        return {name: Printed(text) for name, text in json.loads(jobs.with_name("results.json").read_bytes()).items()}


def metrics(folder):
    with Path(folder, "metrics.csv").open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


def column(folder, name):
    return [row[name] for row in metrics(folder)]


def log(folder):
    return list(read_rows(Path(folder, "log.jsonl")))


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text("utf-8"))


def resolved(folder):
    """The recipe as the run resolved it."""
    return yaml.safe_load(Path(folder, "recipe.yaml").read_text("utf-8"))


def planned_peak(output):
    size, unit = re.search(r"training +([\d.]+) (MiB|GiB)", output).groups()
    return float(size) * {"MiB": 2**20, "GiB": 2**30}[unit]


def tensors_in(folder):
    files = sorted(Path(folder).rglob("*.safetensors"))
    assert files
    return {
        f"{file.relative_to(folder)}:{name}": tensor
        for file in files
        for name, tensor in load_file(file, backend="pread").items()
    }


def flip_a_bit(path, at=-1):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def assert_identical(one, other):
    """The exports, the last weights and optimizer state, and the metrics but for timings."""
    for part in (lambda folder: Path(folder, "model"), lambda folder: Checkpoints(Path(folder)).all()[-1].folder):
        ours, theirs = tensors_in(part(one)), tensors_in(part(other))
        assert ours.keys() == theirs.keys()
        assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []
    ours, theirs = (
        [{name: str(value) for name, value in row.items() if name not in TIMINGS} for row in metrics(folder)]
        for folder in (one, other)
    )
    assert ours == theirs
    assert summary(one)["val"] == summary(other)["val"]
    assert not list(Path(other).rglob("*.tmp"))
