"""`train.deterministic`: the kernels that give the same bits each time, on which an exact resume on a GPU rests."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.utils.deterministic

LACKING = r"(.+?) does not have a deterministic implementation"
TORCHS_WARNINGS = rf"{LACKING}|.*defaults to a non-deterministic algorithm"
# cuDNN's search may pick another kernel each time. We read no tensor before writing it, so none needs filling.
SWITCHED_OFF = ((torch.backends.cudnn, "benchmark"), (torch.utils.deterministic, "fill_uninitialized_memory"))


@contextmanager
def setting(wanted: bool | str, device: torch.device) -> Iterator[None]:
    """With `auto`, an operation that has no such kernel runs as usual, except inside `insisting`."""
    with ExitStack() as undo:
        is_on = torch.are_deterministic_algorithms_enabled()
        only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(torch.use_deterministic_algorithms, is_on, warn_only=only_warns)
        if wanted is True or is_automatic(wanted, device):
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # it is read at the first matrix product
            for owner, name in SWITCHED_OFF:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, False)
            undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", TORCHS_WARNINGS)
            torch.use_deterministic_algorithms(True, warn_only=wanted == "auto")
        yield


def is_automatic(wanted: bool | str, device: torch.device) -> bool:
    """A CPU's kernels are deterministic as they are."""
    return wanted == "auto" and device.type == "cuda"


@contextmanager
def noting_what_lacks_a_kernel() -> Iterator[set[str]]:
    """The set has those operations' names after the block."""
    names: set[str] = set()
    torch.use_deterministic_algorithms(True, warn_only=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", LACKING)
        yield names
    names.update(filter(None, (lacking_in(str(warning.message)) for warning in caught)))


def lacking_in(message: str) -> str | None:
    """The operation, if torch's warning or error is about one without a deterministic kernel."""
    return found[1] if (found := re.match(LACKING, message)) else None


@contextmanager
def insisting(can: bool) -> Iterator[None]:
    """Attention's backward pass is deterministic only while torch is set to raise instead of warning."""
    torch.use_deterministic_algorithms(can)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(True, warn_only=True)
