"""`train.compile`: the repeated layers and the losses' elementwise work, through torch.compile.

Only a training step runs the compiled code. Validation and generation have other shapes, and run too seldom to gain.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from stillhouse.errors import UserError, first_line

P = ParamSpec("P")
T = TypeVar("T")
_is_on = False


def when_asked(function: Callable[P, T]) -> Callable[P, T]:
    """The function, which is compiled for any sizes inside `switched_on`."""
    compiled = cache(lambda: torch.compile(function, dynamic=True))

    @wraps(function)
    def either(*args: P.args, **kwargs: P.kwargs) -> T:
        return (compiled() if _is_on else function)(*args, **kwargs)

    return either


def left_out(attend: Callable[P, tuple[Tensor, None]]) -> Callable[P, tuple[Tensor, None]]:
    """An attention function that runs as it is written, between the compiled code before it and after."""

    @torch.compiler.disable
    def uncompiled(*args: P.args, **kwargs: P.kwargs) -> tuple[Tensor, None]:
        output, _ = attend(*args, **kwargs)
        # The code after it would be compiled again for each layout of the tensor that the output is a view of.
        return output.clone(memory_format=torch.contiguous_format) if _is_on else output, None

    return uncompiled


def prepare_layers(module: nn.Module, is_a_layer: bool = False) -> None:
    """Each part of a layer is compiled, as gradient checkpointing would hide a whole layer from the compiler.

    Layers of one kind share their code, so a deep model compiles as quickly as a shallow one.
    """
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            for layer in child:
                prepare_layers(layer, True)
        elif not is_a_layer:
            prepare_layers(child)
        elif not type(child).__module__.startswith("torch."):  # each of torch's own is one kernel already
            child.forward = when_asked(child.forward)


@contextmanager
def switched_on(may_compile: bool) -> Iterator[None]:
    """Unless it `may_compile`, a call that no compiled code fits runs as it is written."""
    global _is_on
    _is_on = True
    # Sizes that happen to be equal in the first batch would be taken to be equal in all.
    with torch.fx.experimental._config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        try:
            with torch.compiler.set_stance("default" if may_compile else "eager_on_recompile"):
                yield
        finally:
            _is_on = False


def obstacle(device: torch.device) -> str | None:
    """Why nothing can be compiled for this device, found by trying."""
    try:
        torch.compile(lambda x: x * 2 + 1)(torch.ones(2, device=device))
    except Exception as error:  # the compilers underneath raise their own exception types
        needs = "Triton, which an RTX 20 card and Windows may lack" if device.type == "cuda" else "a C++ compiler"
        return f"it needs {needs} ({first_line(error)})"
    return None


def require_compiler(device: torch.device) -> None:
    if reason := obstacle(device):
        raise UserError(f"train.compile does not work here: {reason}; set train.compile=false")
