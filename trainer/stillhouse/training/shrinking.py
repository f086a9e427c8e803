"""What happens when the memory estimate was too low: automatic settings shrink, and the run goes on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from typing_extensions import TypedDict

from stillhouse import console, storage
from stillhouse.engine import launch_config
from stillhouse.engine.meters import is_out_of_memory, release_memory
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.run_info import Hardware
from stillhouse.errors import Failure, UserError
from stillhouse.recipe.schema import Recipe, Train
from stillhouse.recipe.section import Count
from stillhouse.tasks.base import Task

T = TypeVar("T")
TOKENS, CHECKPOINTING = "train.micro_batch_tokens", "train.gradient_checkpointing"
Note = TypedDict(
    "Note", {"hardware": Hardware, "train.micro_batch_tokens": Count, "train.gradient_checkpointing": bool}
)


class Shrinker:
    """Holds the run's recipe as it is now. Neither of the two settings that it changes affects a step's examples."""

    def __init__(self, task: Task, recipe: Recipe, asked: Train, ranks: Ranks, hardware: Hardware) -> None:
        """`asked` is the section as the user wrote it, which says what is `auto`."""
        self.task, self.recipe, self.ranks, self.hardware = task, recipe, ranks, hardware
        self.has_shrunk = False
        self._notes = Path(recipe.out, storage.NOTES)
        self._may_cut = asked.micro_batch_tokens == "auto"
        self._may_recompute = asked.gradient_checkpointing == "auto" and recipe.trains_student

    @property
    def tokens(self) -> int:
        return int(self.recipe.train.micro_batch_tokens)

    @property
    def _recomputes(self) -> bool:
        return self.recipe.train.gradient_checkpointing is True

    def _leaner(self) -> dict[str, Any]:
        """The next settings to try, if any are left."""
        longest = self.task.corpus.longest
        if self._may_cut and self.tokens > longest:
            return {TOKENS: max(self.tokens // 2, longest), CHECKPOINTING: self._recomputes}
        if self._may_recompute and not self._recomputes:
            return {TOKENS: self.tokens, CHECKPOINTING: True}
        return {}

    def _adopt(self, settings: dict[str, Any]) -> None:
        if self._may_cut and settings[TOKENS] < self.tokens:
            self.recipe = self.recipe.updated({TOKENS: settings[TOKENS]})
        if self._may_recompute and settings[CHECKPOINTING] and not self._recomputes:
            self.recipe = self.recipe.updated({CHECKPOINTING: True})
            self.task.recompute_activations()

    def read_notes(self) -> None:
        """Shrinks the settings to those that an earlier start on this hardware left."""
        notes, before = [], self.recipe
        for file in self._notes.glob("out-of-memory-*.json"):
            with suppress(OSError, UserError):
                notes.append(storage.read_json(file, Note))
        for note in self.ranks.gather(notes)[0]:
            if note["hardware"] == self.hardware:
                self._adopt(note)
        if self.recipe is not before:
            console.say(f"An earlier start ran out of memory, so this one is leaner. That is noted in {self._notes}")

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
            settings = self._leaner()
            self._adopt(settings)
            self.has_shrunk = True
            console.warn(f"out of memory; going on with {_spell(settings)}, and the same examples in each step")

    @contextmanager
    def noting(self) -> Iterator[None]:
        """If the block runs out of memory, leaves leaner settings for the next start."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if not (settings := self._leaner()):
                raise _advise(self.recipe) from None
            note = self._notes / f"out-of-memory-{self.ranks.rank}.json"
            storage.write_json(note, {"hardware": self.hardware} | settings)
            raise Failure(f"out of memory; run the same command again, and it will use {_spell(settings)}") from None


def _spell(settings: dict[str, Any]) -> str:
    recomputing = " with gradient checkpointing" if settings[CHECKPOINTING] else ""
    return f"micro-batches of {settings[TOKENS]:,}{recomputing}"


@contextmanager
def advice(recipe: Recipe) -> Iterator[None]:
    """Turns running out of memory into a message that says what the user can change."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise _advise(recipe) from None


def _advise(recipe: Recipe) -> Failure:
    ways = [f"lower data.max_len and train.micro_batch_tokens (now {recipe.train.micro_batch_tokens})"]
    if recipe.trains_student and recipe.train.gradient_checkpointing is not True:
        ways.append("set train.gradient_checkpointing=true")
    if recipe.optim.name == "adamw" and not recipe.model.lora and not launch_config.offloads_optimizer():
        ways.append("launch with accelerate_configs/zero2_offload.yaml")
    return Failure(f"out of memory; {', or '.join(ways)}. `stillhouse plan RECIPE` shows what fits")
