"""Finding the checkpoints that a run could go on from."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stillhouse.engine.checkpoints import Checkpoint, Checkpoints, open_checkpoint
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.recipe.schema import Recipe


@dataclass(frozen=True)
class Earlier:
    """Both are sound. A fresh run has neither."""

    own: Checkpoint | None = None  # the newest in the run's folder
    named: Checkpoint | None = None  # by `checkpoint.resume_from`

    @property
    def all(self) -> list[Checkpoint]:
        return [checkpoint for checkpoint in (self.own, self.named) if checkpoint]

    @property
    def first(self) -> Checkpoint | None:
        return self.own or self.named


def find_earlier(recipe: Recipe, ranks: Ranks) -> Earlier:
    with ranks.together("looking for checkpoints"):
        found = _search(recipe) if ranks.main else Earlier()
    return ranks.gather(found)[0]


def _search(recipe: Recipe) -> Earlier:
    checkpoints = Checkpoints(Path(recipe.out))
    checkpoints.clear_temporary()
    if not recipe.checkpoint.resume_from:
        newest = checkpoints.newest_sound(set_aside=True)
        return Earlier(newest if newest and newest.step else None)  # with only its start saved, it begins again
    named, own = Path(recipe.checkpoint.resume_from), None
    with suppress(UserError):  # the user may have named a checkpoint because none of the run's own is sound
        newest = checkpoints.newest_sound(set_aside=True)
        own = newest if newest and _began_from(newest, named) else None
    if own and not named.exists():  # a run that has saved can do without the checkpoint that it began from
        return Earlier(own)
    return Earlier(own, open_checkpoint(named))


def _began_from(checkpoint: Checkpoint, named: Path) -> bool:
    """Rerunning a command with `resume_from` continues the run that it began."""
    old = checkpoint.info["recipe"]["checkpoint"]["resume_from"]
    return bool(old) and named.resolve() in (Path(old).resolve(), Path(checkpoint.info["directory"], old).resolve())
