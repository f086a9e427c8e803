"""Random generators: seeding them, and restoring them from a checkpoint."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import load, set_seed


def seed_rank(seed: int, rank: int, step: int) -> None:
    """Gives a rank dropout of its own, from `step` on."""
    set_seed(int(np.random.SeedSequence([seed, rank, step]).generate_state(1)[0]))


def capture(device: torch.device) -> dict[str, Any]:
    """torch's generators, under the names that `accelerator.save_state` gives them."""
    cuda = {"torch_cuda_manual_seed": [torch.cuda.get_rng_state(device)]} if device.type == "cuda" else {}
    return {"torch_manual_seed": torch.get_rng_state(), **cuda}


def restore_torch(states: dict[str, Any], device: torch.device) -> None:
    """torch takes a generator's state only as a CPU uint8 tensor, wherever it was loaded to."""
    torch.set_rng_state(states["torch_manual_seed"].to("cpu", torch.uint8))
    if device.type == "cuda" and (saved := states.get("torch_cuda_manual_seed")):
        torch.cuda.set_rng_state(saved[min(device.index or 0, len(saved) - 1)].to("cpu", torch.uint8), device)


@contextmanager
def untouched(device: torch.device) -> Iterator[None]:
    """What the block draws is drawn again after it."""
    pythons, numpys, torchs = random.getstate(), np.random.get_state(), capture(device)
    yield
    random.setstate(pythons)
    np.random.set_state(numpys)
    restore_torch(torchs, device)


def restore(folder: Path, rank: int, device: torch.device) -> None:
    """Unlike `accelerator.load_state`, this does not carry on after a failure."""
    states = load(folder / f"random_states_{rank}.pkl", map_location="cpu", weights_only=True)
    random.setstate(states["random_state"])
    np.random.set_state(states["numpy_random_seed"])
    restore_torch(states, device)
