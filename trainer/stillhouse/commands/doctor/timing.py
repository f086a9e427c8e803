"""How long a step takes here, beside a plain loop, and what deterministic and compiled kernels change."""

import time
from itertools import islice, pairwise
from pathlib import Path
from statistics import median

from stillhouse.commands.doctor.plain_loop import plain_steps
from stillhouse.commands.doctor.samples import sample_recipe, steps_of, write_model
from stillhouse.commands.train import train
from stillhouse.engine.ranks import Ranks
from stillhouse.models.kernels import compiling
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.recipe.schema import Recipe

WARM_UP_STEPS, TIMED_STEPS = 3, 10
WORTH_COMPILING = 1.1  # times as fast; less may be noise
# A third of SmolLM2-135M's layers. Gains on a narrow model would not carry over to a real one.
WIDE = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 10,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 16384,
    "initializer_range": 0.02,
}


def of_a_deep_model(folder: Path, ranks: Ranks, precision: str) -> list[str]:
    settings = [f"train.precision={precision}", f"train.batch_tokens={256 * ranks.size}"]
    recipe = _recipe(folder, "deep", "timed", *settings)
    ours, _ = _time(recipe, ranks)
    with ranks.together("timing a plain loop"):
        plain = _time_plain_loop(recipe, ranks) if ranks.main else 0
    lines = [
        f"A step of a narrow 30-layer Llama takes {ours:,.0f} ms. "
        f"A plain transformers loop on one device takes {plain:,.0f} ms for one rank's share of it"
    ]
    if ranks.device.type != "cuda":
        return [*lines, "An exact resume costs nothing on a CPU"]
    inexact, _ = _time(_recipe(folder, "deep", "inexact", *settings, "train.deterministic=false"), ranks)
    return [
        *lines,
        f"An exact resume costs {ours / inexact - 1:.0%}: train.deterministic=false takes {inexact:,.0f} ms",
    ]


def of_compiling(folder: Path, ranks: Ranks, precision: str) -> list[str]:
    if obstacle := next(filter(None, ranks.gather(compiling.obstacle(ranks.device))), None):
        return [f"Leave train.compile off: {obstacle}"]
    with ranks.together("writing a wider model"):
        if ranks.main:
            write_model(folder / "wide", WIDE, load_tokenizer(folder / "student"))
    tokens = 2048 if ranks.device.type == "cuda" else 512
    settings = [f"train.precision={precision}", f"train.batch_tokens={tokens * ranks.size}"]
    eager, _ = _time(_recipe(folder, "wide", "eager", *settings), ranks)
    compiled, first = _time(_recipe(folder, "wide", "compiled", *settings, "train.compile=true"), ranks)
    line = f"A step of a wider Llama takes {eager:,.0f} ms, or {compiled:,.0f} after {first / 1000:,.0f} s of compiling"
    if eager < WORTH_COMPILING * compiled:
        return [line, "Leave train.compile off: it gains too little here"]
    return [line, f"Set train.compile=true for runs of more than {first / (eager - compiled):,.0f} such steps"]


def _recipe(folder: Path, model: str, out: str, *settings: str) -> Recipe:
    steps = WARM_UP_STEPS + TIMED_STEPS
    return sample_recipe(folder, "sft", model, out, f"train.steps={steps}", "log.every=10", *settings)


def _time(recipe: Recipe, ranks: Ranks) -> tuple[float, float]:
    """The milliseconds of a usual step, and of the first."""
    train(recipe)
    times = ranks.gather([row["step_ms"] for row in steps_of(Path(recipe.out))] if ranks.main else [])[0]
    return median(times[WARM_UP_STEPS:]), times[0]


def _time_plain_loop(recipe: Recipe, ranks: Ranks) -> float:
    steps = islice(plain_steps(recipe, ranks.device, ranks.size), WARM_UP_STEPS + TIMED_STEPS)
    ends = [time.perf_counter() for _ in steps]
    return 1000 * median(end - start for start, end in pairwise(ends[WARM_UP_STEPS - 1 :]))
