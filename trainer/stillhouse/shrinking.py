"""What happens when the memory estimate was too low: automatic settings shrink, and the run goes on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from stillhouse import console, storage
from stillhouse.engine import launch_config
from stillhouse.engine.meters import is_out_of_memory, release_memory
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import Failure, UserError
from stillhouse.recipe import Recipe
from stillhouse.tasks.base import Task

T = TypeVar("T")


class Shrinker:
    """Make it while the recipe still says which settings are `auto`."""

    def __init__(self, task: Task, ranks: Ranks, hardware: dict[str, Any]) -> None:
        self.task, self.ranks, self.hardware = task, ranks, hardware
        self._train, self._notes = task.recipe.train, Path(task.recipe.out, storage.NOTES)
        self.has_shrunk = False
        self._may_cut = self._train.micro_batch_tokens == "auto"
        self._may_recompute = self._train.gradient_checkpointing == "auto" and task.recipe.trains_student

    def _leaner(self) -> dict[str, Any]:
        """The next settings of `train` to try, if any are left. Neither changes a step's examples."""
        tokens, longest = int(self._train.micro_batch_tokens), self.task.corpus.longest
        recomputes = self._train.gradient_checkpointing
        if self._may_cut and tokens > longest:
            return {"micro_batch_tokens": max(tokens // 2, longest), "gradient_checkpointing": recomputes}
        if self._may_recompute and not recomputes:
            return {"micro_batch_tokens": tokens, "gradient_checkpointing": True}
        return {}

    def _adopt(self, settings: dict[str, Any]) -> None:
        if self._may_cut:
            self._train.micro_batch_tokens = min(self._train.micro_batch_tokens, settings["micro_batch_tokens"])
        if self._may_recompute and settings["gradient_checkpointing"]:
            self._train.gradient_checkpointing = True

    def retrying(self, work: Callable[[], T], clear_up: Callable[[], None] = lambda: None) -> T:
        """Runs `work` again with leaner settings for as long as it runs out of memory.

        One of several ranks cannot: the others are already waiting for it in a collective.
        """
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and self.ranks.size == 1 and self._leaner()):
                    raise
            # Out here, the exception has let go of the failed pass's tensors.
            clear_up()
            release_memory()
            settings, recomputed = self._leaner(), self._train.gradient_checkpointing
            self._adopt(settings)
            self.has_shrunk = True
            if self._train.gradient_checkpointing != recomputed:
                self.task.recompute_activations()
            console.warn(f"out of memory; going on with {_spell(settings)}, and the same examples in each step")

    @contextmanager
    def noting(self) -> Iterator[None]:
        """If the block runs out of memory, leaves leaner settings for the next start."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not (is_out_of_memory(error) and (settings := self._leaner())):
                raise
            storage.write_json(
                self._notes / f"out-of-memory-{self.ranks.rank}.json", {"hardware": self.hardware} | settings
            )
            raise Failure(f"out of memory; run the same command again, and it will use {_spell(settings)}") from None

    def read_notes(self) -> None:
        """Shrinks the chosen settings to those that an earlier start on this hardware left."""
        notes, before = [], (self._train.micro_batch_tokens, self._train.gradient_checkpointing)
        for file in self._notes.glob("out-of-memory-*.json"):
            with suppress(OSError, UserError):
                notes.append(storage.read_json(file))
        for note in self.ranks.gather(notes)[0]:
            if note["hardware"] == self.hardware:
                self._adopt(note)
        if before != (self._train.micro_batch_tokens, self._train.gradient_checkpointing):
            console.say(f"An earlier start ran out of memory, so this one is leaner. That is noted in {self._notes}")


def _spell(settings: dict[str, Any]) -> str:
    recomputing = " with gradient checkpointing" if settings["gradient_checkpointing"] else ""
    return f"micro-batches of {settings['micro_batch_tokens']:,}{recomputing}"


@contextmanager
def advice(recipe: Recipe) -> Iterator[None]:
    """Turns running out of memory into a message that says what the user can change."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        ways = [f"lower data.max_len and train.micro_batch_tokens (now {recipe.train.micro_batch_tokens})"]
        if recipe.trains_student and recipe.train.gradient_checkpointing is not True:
            ways.append("set train.gradient_checkpointing=true")
        if recipe.optim.name == "adamw" and not recipe.model.lora and not launch_config.offloads_optimizer():
            ways.append("launch with accelerate_configs/zero2_offload.yaml")
        raise Failure(f"out of memory; {', or '.join(ways)}. `stillhouse plan RECIPE` shows what fits") from None
