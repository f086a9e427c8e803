"""The kernels that a step runs with: deterministic ones, and compiled ones.

Both are settled by passes over the run's first examples, whose gradient is dropped. So a resumed run settles alike.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from stillhouse import console
from stillhouse.corpus.sampler import Draw
from stillhouse.engine import determinism, generators
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError, first_line
from stillhouse.models.kernels import compiling
from stillhouse.tasks.base import Task


class Kernels:
    def __init__(self, task: Task, ranks: Ranks, run_and_drop: Callable[[list[Draw]], None]) -> None:
        self._task, self._ranks, self._run_and_drop = task, ranks, run_and_drop
        self._compiles = task.recipe.train.compile
        self._is_automatic = determinism.is_automatic(task.recipe.train.deterministic, ranks.device)
        self._lacking: set[str] = set()
        self._phase: int | None = None  # that they were settled for
        if self._compiles:
            compiling.prepare_layers(task.module)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Surrounds a step's passes."""
        if self._phase != self._task.phase:
            self._phase = self._task.phase
            self._settle()
        with self._chosen(may_compile=False):
            yield

    def _settle(self) -> None:
        if self._is_automatic:
            with determinism.noting_what_lacks_a_kernel() as lacking:
                self._trial()
            self._lacking = set().union(*self._ranks.gather(lacking))
        if self._lacking:
            console.warn(
                f"{', '.join(sorted(self._lacking))} has no deterministic kernel, so this run goes without them, "
                "and a resume will differ from an unbroken run by rounding"
            )
        if self._compiles:
            console.say("Compiling the layers and the loss")
            with self._chosen(may_compile=True):
                self._trial()

    @contextmanager
    def _chosen(self, may_compile: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if self._is_automatic:
                stack.enter_context(determinism.insisting(not self._lacking))
            if self._compiles:
                stack.enter_context(compiling.switched_on(may_compile))
            try:
                yield
            except RuntimeError as error:
                if name := determinism.lacking_in(str(error)):
                    raise UserError(f"{name} has no deterministic kernel; set train.deterministic=false") from None
                if isinstance(error, torch._dynamo.exc.TorchDynamoException):
                    raise UserError(
                        f"this model does not compile ({first_line(error)}); set train.compile=false"
                    ) from None
                raise

    def _trial(self) -> None:
        """It leaves the task as it was, although a forward pass may draw random numbers or update statistics."""
        task = self._task
        state, saved = copy.deepcopy(task.state_dict()), task.module.state_dict().keys()
        buffers = {name: buffer.to("cpu", copy=True) for name, buffer in task.module.named_buffers() if name in saved}
        with generators.untouched(self._ranks.device):
            self._run_and_drop(task.sampler().next_step())
        for name, buffer in buffers.items():
            task.module.get_buffer(name).copy_(buffer)
        task.load_state_dict(state)
