"""What happens when the memory estimate was too low: automatic settings shrink, and the run goes on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from typing_extensions import TypedDict

from stillhouse import console
from stillhouse.engine import launch_config
from stillhouse.engine.meters import is_out_of_memory, unless_out_of_memory
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.run_info import Hardware
from stillhouse.errors import Failure, UserError
from stillhouse.files import storage
from stillhouse.recipe.schema import Recipe, Train
from stillhouse.recipe.section import Count
from stillhouse.tasks.base import Task
from stillhouse.training.memory import MicroBatch

T = TypeVar("T")
Note = TypedDict(
    "Note", {"hardware": Hardware, "train.micro_batch_tokens": Count, "train.gradient_checkpointing": bool}
)


class Shrinker:
    """Holds the run's micro-batch as it is now."""

    def __init__(self, task: Task, first: MicroBatch, written: Train, ranks: Ranks, hardware: Hardware) -> None:
        """Only what is `auto` in `written` may shrink."""
        self.task, self.micro_batch, self.ranks, self.hardware = task, first, ranks, hardware
        self._notes = Path(task.recipe.out, storage.NOTES)
        self._may_cut = written.micro_batch_tokens == "auto"
        self._may_recompute = written.gradient_checkpointing == "auto" and task.recipe.trains_student

    def _leaner(self) -> MicroBatch | None:
        """The next settings to try, if any are left."""
        (tokens, checkpointing), longest = self.micro_batch, self.task.corpus.longest
        if self._may_cut and tokens > longest:
            return MicroBatch(max(tokens // 2, longest), checkpointing)
        return MicroBatch(tokens, True) if self._may_recompute and not checkpointing else None

    def _adopt(self, leaner: MicroBatch) -> None:
        tokens, checkpointing = self.micro_batch
        if self._may_recompute and leaner.checkpointing and not checkpointing:
            checkpointing = True
            self.task.recompute_activations()
        self.micro_batch = MicroBatch(min(tokens, leaner.tokens) if self._may_cut else tokens, checkpointing)

    def read_notes(self) -> None:
        """Shrinks the settings to those that an earlier start on this hardware left."""
        notes, before = [], self.micro_batch
        for file in self._notes.glob("out-of-memory-*.json"):
            with suppress(OSError, UserError):
                notes.append(storage.read_json(file, Note))
        for note in self.ranks.gather(notes)[0]:
            if note["hardware"] == self.hardware:
                self._adopt(MicroBatch(*(note[key] for key in before.as_keys())))
        if self.micro_batch != before:
            console.say(f"An earlier start ran out of memory, so this one is leaner. That is noted in {self._notes}")

    def retrying(self, work: Callable[[], T], clear_up: Callable[[], None] = lambda: None) -> T:
        """Runs `work` again with leaner settings for as long as it runs out of memory.

        One of several ranks cannot: the others are already waiting for it in a collective.
        """
        while self.ranks.size == 1 and (leaner := self._leaner()):
            if (result := unless_out_of_memory(work, clear_up)) is not None:
                return result
            self._adopt(leaner)
            console.warn(f"out of memory; going on with {leaner}, and the same examples in each step")
        return work()

    @contextmanager
    def noting(self) -> Iterator[None]:
        """If the block runs out of memory, leaves leaner settings for the next start."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if not (leaner := self._leaner()):
                raise _advise(self.task.recipe.updated(self.micro_batch.as_keys())) from None
            note = self._notes / f"out-of-memory-{self.ranks.rank}.json"
            storage.write_json(note, {"hardware": self.hardware} | leaner.as_keys())
            raise Failure(f"out of memory; run the same command again, and it will use {leaner}") from None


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
