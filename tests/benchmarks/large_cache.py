"""A large cache from a tiny teacher: a random read by the count of shards, and a run by the count of prompts."""

import argparse
import random
import time
from pathlib import Path

from benchmarks.common import absolute, cost_of, scratch
from harness import World, folder_from
from stillhouse import TargetCache

READS = 20_000


def write_prompts(texts, count):
    with Path("prompts.txt").open("w") as file:
        file.writelines(f"{number // len(texts)} {texts[number % len(texts)]}\n" for number in range(count))
    return "data.sources=prompts.txt"


def milliseconds_a_read(folder):
    """It includes the first read of each shard, which parses its header."""
    cache = TargetCache(folder)
    rows = random.Random(0).choices(range(len(cache)), k=READS)
    started = time.process_time()
    for row in rows:
        cache[row]
    return (time.process_time() - started) * 1000 / READS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=absolute)
    parser.add_argument("--shards", type=int, nargs="*", default=[100, 1000, 10_000])
    parser.add_argument("--prompts", type=int, nargs="*", default=[10_000, 100_000, 1_000_000])
    options = parser.parse_args()
    texts = options.texts.read_text("utf-8").splitlines()
    with scratch():
        recipe = World(Path.cwd()).distill_hidden
        for shards in options.shards:
            sources = write_prompts(texts, 2 * shards)
            folder = folder_from("cache", recipe, sources, "teacher.shard_size=2", f"cache_dir=shards/{shards}")
            print(f"{shards:,} shards: {milliseconds_a_read(folder):.3f} ms a read", flush=True)
        for count in options.prompts:
            command = [recipe, write_prompts(texts, count), "teacher.shard_size=null", f"cache_dir=prompts/{count}"]
            for run in ("first", "second"):
                seconds, peak = cost_of(*command, "train.stop_at=1", f"out={run}/{count}")
                print(
                    f"{count:,} prompts, {run} run: {seconds:.0f} s and {peak / 2**20:.0f} MiB to one step", flush=True
                )
            print(f"  {milliseconds_a_read(folder_from('cache', *command)):.3f} ms a read", flush=True)


if __name__ == "__main__":
    main()
