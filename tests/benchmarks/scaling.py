"""Each task's host memory and time for a start and one step on finished stages, at one and ten times the data."""

import argparse
import json
from pathlib import Path

from benchmarks.common import absolute, cost_of, scratch
from harness import World


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=absolute)
    texts = parser.parse_args().prompts.read_text("utf-8").splitlines()[:5000]
    with scratch():
        world = World(Path.cwd())
        for times in (1, 10):
            Path(f"{times}.jsonl").write_text(
                "".join(json.dumps({"text": f"{copy} {text}"}) + "\n" for copy in range(times) for text in texts)
            )
        for task in ("distill_hidden", "distill_logits", "sft", "pretrain"):
            costs = []
            for times in (1, 10):
                command = [
                    getattr(world, task),
                    f"data.sources={times}.jsonl",
                    "train.epochs=1",
                    "train.stop_at=1",
                    "data.val_size=7",
                ]
                command += ["teacher.shard_size=null"] * task.startswith("distill")
                cost_of(*command, f"out={task}/{times}/first")
                costs.append(cost_of(*command, f"out={task}/{times}/second"))
            print(
                f"{task}: " + ", then ".join(f"{seconds:.1f} s and {peak / 2**20:.0f} MiB" for seconds, peak in costs),
                flush=True,
            )


if __name__ == "__main__":
    main()
