"""Whether torch can use the machine's NVIDIA cards, and what to install if it cannot.

The launcher runs this module to choose its accelerate config.
"""

import os
import sys
import warnings

import torch

from stillhouse import console
from stillhouse.engine.drivers import BUILDS, Build, Card, build_for, installed_cards
from stillhouse.engine.meters import is_out_of_memory
from stillhouse.errors import UserError, first_line

ON_THE_CPU = "To train on the CPU instead, give the launcher --config cpu, or set CUDA_VISIBLE_DEVICES to -1."


def _why_unusable() -> str | None:
    """None if this rank's card runs a kernel, or if there is no card to use."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    with warnings.catch_warnings(record=True) as caught:  # torch only warns, and then reports no GPU
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
        if not (available or caught or torch.cuda.device_count() or installed_cards()):
            return None
        try:
            index = int(os.environ.get("LOCAL_RANK", 0)) % max(torch.cuda.device_count(), 1)
            torch.ones(1, device=torch.device("cuda", index)).add(1).item()
        except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
            if is_out_of_memory(error):
                raise UserError(f"card {index} has no memory free; see what holds it with nvidia-smi") from None
            return first_line(caught[0].message if caught else error)  # type: ignore[arg-type]
    return None if available else "it reports no CUDA device"


def require_usable() -> None:
    """Refuses to fall back to the CPU on a machine that has a card."""
    if reason := _why_unusable():
        cards = installed_cards()
        found = f"{cards[0].name} (driver {cards[0].driver})" if cards else "this machine's GPU"
        raise UserError(f"torch {torch.__version__} cannot use {found}: {reason}\n{remedy(cards)}\n{ON_THE_CPU}")


def remedy(cards: list[Card]) -> str:
    if not cards:
        return f"Check that nvidia-smi works. With a driver older than {BUILDS[0].driver}, {_install(BUILDS[-1])}"
    if not (build := build_for(cards)):
        return "No build of this torch has kernels for all of these cards; choose among them with CUDA_VISIBLE_DEVICES."
    installed = build.tag == f"cu{(torch.version.cuda or '').replace('.', '')}"
    if build.driver > cards[0].driver_series:
        then = "." if installed else f", then {_install(build)}"
        return f"Update the NVIDIA driver to {build.driver} or later{then}"
    if installed:
        return "This torch suits the driver and the card. Check CUDA_VISIBLE_DEVICES, and reboot after a driver update."
    return f"For this driver and card, {_install(build)}"


def _install(build: Build) -> str:
    release = torch.__version__.partition("+")[0]
    return f"run:\n  {console.typed(sys.executable, '-m', 'pip', 'install', *build.pip_arguments(release))}"


def default_config() -> str:
    """Cards that cannot be used get one process, which then says why."""
    try:
        require_usable()
    except UserError:
        return "single_gpu"
    return ("cpu", "single_gpu", "multi_gpu")[min(torch.cuda.device_count(), 2)]


if __name__ == "__main__":
    print(default_config())
