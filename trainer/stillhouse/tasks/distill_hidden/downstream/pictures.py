"""The pictures that a pipeline draws from the teacher's states and from the student's."""

from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.corpus.examples import Example
from stillhouse.targets.shard import Targets
from stillhouse.tasks.distill_hidden.downstream.denoiser import Denoiser
from stillhouse.tasks.distill_hidden.downstream.model import teachers


def draw(denoiser: Denoiser, examples: list[Example], states: list[Targets], path: Path) -> dict[str, Any]:
    """Writes a row for each example: the teacher's picture, the student's, and the teacher's with another seed.

    Returns the student's distance from the first picture, as a share of the third's.
    """
    from matplotlib.image import imsave

    rows = [
        [
            _picture(denoiser, example, side, seed)
            for side, seed in ((teachers(example), 0), (own, 0), (teachers(example), 1))
        ]
        for example, own in zip(examples, states, strict=True)
    ]
    imsave(path, np.concatenate([np.concatenate(row, 1) for row in rows]), format="png")
    by_prompt = [
        {"prompt": example.text, "distance": _share([row])} for example, row in zip(examples, rows, strict=True)
    ]
    return {"distance": _share(rows), "prompts": by_prompt}


def _picture(denoiser: Denoiser, example: Example, states: Targets, seed: int) -> np.ndarray:
    """[H, W, 3]. Of a video, its first frame."""
    frames = denoiser.sample(example, states, seed, output_type="np")[0]
    return np.reshape(frames, (-1, *np.shape(frames)[-3:]))[0].clip(0, 1)


def _share(rows: list[list[np.ndarray]]) -> float | None:
    """Distances are Euclidean, over all pixels. It is None if the seed changes nothing."""
    teacher, student, other_seed = map(np.stack, zip(*rows, strict=True))
    yardstick = np.linalg.norm(other_seed - teacher)
    return float(np.linalg.norm(student - teacher) / yardstick) if yardstick else None
