"""The NVIDIA cards as their driver lists them, and the build of torch that suits them.

The launcher asks this before anything is installed, so it imports only Python's own library.
"""

import re
import subprocess
from dataclasses import dataclass

INDEX = "https://download.pytorch.org/whl"


@dataclass(frozen=True)
class Build:
    """One of the CUDA builds that PyTorch publishes."""

    tag: str
    driver: int  # the oldest that runs it
    oldest_card: float  # compute capability
    newest_card: float

    def pip_arguments(self, release: str) -> list[str]:
        return [f"torch=={release}+{self.tag}", "--index-url", f"{INDEX}/{self.tag}"]


BUILDS = (Build("cu130", 580, 7.5, 12.9), Build("cu126", 525, 5.0, 9.0))  # the preferred one first


@dataclass(frozen=True)
class Card:
    name: str
    driver: str
    capability: float | None  # old drivers do not tell

    @property
    def driver_series(self) -> int:
        return int(self.driver.partition(".")[0])


def installed_cards() -> list[Card]:
    """As the driver lists them, whatever torch makes of them."""
    capabilities = _ask_driver("compute_cap")
    cards = []
    for number, line in enumerate(_ask_driver("name,driver_version")):
        name, _, driver = line.rpartition(", ")
        known = capabilities and re.fullmatch(r"\d+\.\d", capabilities[number])
        cards.append(Card(name, driver, float(capabilities[number]) if known else None))
    return cards


def _ask_driver(fields: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def build_for(cards: list[Card]) -> Build | None:
    """The best that has kernels for them all. If their driver is too old for each, the one that needs the least."""
    capabilities = [card.capability for card in cards if card.capability]
    builds = [build for build in BUILDS if all(build.oldest_card <= cc <= build.newest_card for cc in capabilities)]
    running = [build for build in builds if build.driver <= cards[0].driver_series]
    return next(iter(running or builds[::-1]), None)
