"""Kills `prepare`, `cache` and `train` at seeded random moments, and compares every result with an unbroken one."""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path

from benchmarks.common import absolute, scratch
from harness import World, assert_identical, run


def _job(arguments):
    os.setsid()
    run(*arguments)


def attempt(context, arguments, seconds):
    """Whether the job ended by itself. It is forked with its imports done, so that the kills land in real work."""
    job = context.Process(target=_job, args=(arguments,))
    job.start()
    job.join(seconds)
    if job.is_alive():
        os.kill(job.pid, signal.SIGKILL)
        job.join()
    assert job.exitcode in (0, -signal.SIGKILL)
    return job.exitcode == 0


def stored(folder):
    files = {
        str(file.relative_to(folder)): file.read_bytes()
        for file in Path(folder).rglob("*")
        if file.is_file() and ".locks" not in file.parts
    }
    assert files
    return files


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=absolute)
    parser.add_argument("prompts", type=absolute)
    parser.add_argument("--kills", type=int, default=100)
    options, chance = parser.parse_args(), random.Random(0)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "benchmarks.common",
            "harness",
            "stillhouse.commands.train",
            "transformers.models.llama.modeling_llama",
            "transformers.models.auto.tokenization_auto",
            "matplotlib.figure",
        ]
    )

    with scratch():
        world = World(Path.cwd())
        training = ["train.steps=40", "checkpoint.every=2", "train.threads=1"]
        jobs = {
            "prepare": ["prepare", world.pretrain, f"data.sources={options.text}"],
            "cache": [
                "cache",
                world.distill_hidden,
                f"data.sources={options.prompts}",
                "teacher.shard_size=256",
                "train.threads=1",
            ],
            "train distill_hidden": [world.distill_hidden, *training],
            "train distill_logits": [world.distill_logits, f"model.name={world.with_dropout}", *training],
            "train sft": [world.sft, f"model.name={world.with_dropout}", *training],
        }
        attempt(context, ["prepare", world.sft], None)  # starts the fork server
        for name, arguments in jobs.items():
            started = time.perf_counter()
            attempt(context, [*arguments, "out=whole/run", "cache_dir=whole/cache"], None)
            whole, kills, results = time.perf_counter() - started, 0, 0
            while kills < options.kills // len(jobs):
                broken = [*arguments, "out=broken/run", "cache_dir=broken/cache"]
                while not attempt(
                    context, broken, chance.uniform(0, 0.7 * whole) if kills < options.kills // len(jobs) else None
                ):
                    kills += 1
                ours, theirs = stored("broken/cache"), stored("whole/cache")
                assert ours == theirs, [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
                if name.startswith("train"):
                    assert_identical("whole/run", "broken/run")
                results += 1
                shutil.rmtree("broken")
            shutil.rmtree("whole")
            print(f"{name}: {kills} kills, {results} results, all identical to the unbroken one", flush=True)


if __name__ == "__main__":
    main()
