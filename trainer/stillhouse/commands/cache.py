"""`cache`: only the teacher's targets."""

from pathlib import Path

from stillhouse import console
from stillhouse.engine import process
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.order import pinned, prepare


def cache(recipe: Recipe, pt_folder: Path | None) -> None:
    if not recipe.distils:
        raise UserError(f"task: {recipe.task} has no teacher to cache; `prepare` tokenises its data")
    if pt_folder:
        storage.require_empty(pt_folder, "--to-pt")
    ranks = Ranks()
    ranks.check_shared(Path(recipe.teacher.cache or recipe.cache_dir))
    with process.settings(recipe.train, ranks.device):
        targets = prepare(pinned(recipe, ranks), ranks.device).cache
    assert targets
    if pt_folder and ranks.main:
        targets.to_pt(pt_folder)
    console.say(str(pt_folder or targets.folder))
