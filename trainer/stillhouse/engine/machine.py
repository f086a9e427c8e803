"""Telling the user what their machine and launch are."""

import platform
from importlib.metadata import PackageNotFoundError, version

import psutil
import torch

from stillhouse import console
from stillhouse.engine import host_limits
from stillhouse.engine.drivers import installed_cards
from stillhouse.engine.launch_config import Launch
from stillhouse.engine.ranks import Ranks

LIBRARIES = ("stillhouse", "torch", "transformers", "accelerate", "deepspeed", "peft")
OPTIONAL = ("bitsandbytes", "flash-linear-attention", "causal-conv1d")


def describe() -> None:
    """It works with a card that torch cannot use, too."""
    cards = installed_cards()
    devices = _devices_of_torch() or [f"{card.name} (torch does not see it)" for card in cards]
    memory = console.size(host_limits.measure().total)
    console.say(f"Devices: {', '.join(devices) or 'no GPU'}; {psutil.cpu_count()} CPU threads, {memory} of host memory")
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    console.say(f"Driver: {cards[0].driver if cards else 'none found'}; torch is built for {build}")
    console.say(f"System: {platform.platform()}, Python {platform.python_version()}")
    console.say(f"Libraries: {', '.join(map(_installed, LIBRARIES))}")
    console.say(f"Optional kernels: {', '.join(map(_installed, OPTIONAL))}")


def describe_launch(ranks: Ranks, launch: Launch, precision: str) -> None:
    console.say(f"Launch: {ranks.size} x {ranks.device.type}, {launch.back_end}; precision {precision}\n")


def _devices_of_torch() -> list[str]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [
        f"{card.name} ({console.size(card.total_memory)}, compute capability {card.major}.{card.minor})"
        for card in map(torch.cuda.get_device_properties, range(count))
    ]


def _installed(name: str) -> str:
    try:
        return f"{name} {version(name)}"
    except PackageNotFoundError:
        return f"no {name}"
