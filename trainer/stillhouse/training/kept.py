"""Getting a task's inputs back from a checkpoint."""

from pathlib import Path

from stillhouse.corpus.text import windows
from stillhouse.corpus.text.token_files import read_meta
from stillhouse.engine.checkpoints import KEPT, Checkpoint
from stillhouse.errors import UserError
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.recipe.data import Data
from stillhouse.recipe.schema import Recipe
from stillhouse.tasks.inputs import FACTS, Inputs
from stillhouse.tasks.lookup import task_class


def kept_inputs(checkpoint: Checkpoint, recipe: Recipe) -> Inputs | None:
    """None for a checkpoint of release 0.1.0, whose inputs are looked up again."""
    if (checkpoint.folder / KEPT).is_dir():
        inputs = Inputs.read(checkpoint.folder / KEPT, recipe.trusts_code)
        task_class(recipe.task).check_kept(inputs, checkpoint.folder / KEPT / FACTS)
        return inputs
    return _recover_bpe(checkpoint, recipe) if recipe.model.bpe_size else None


def _recover_bpe(checkpoint: Checkpoint, recipe: Recipe) -> Inputs | None:
    """The tokenizer that a run trained is still beside its token files, if those are in the cache."""
    data = Data.model_validate(checkpoint.info["recipe"]["data"])
    for folder in sorted(Path(recipe.cache_dir).glob("text-*")):
        try:
            corpus = windows.open_token_files(folder, data, None)
        except (UserError, OSError):
            continue
        if corpus.fingerprint == checkpoint.info["fingerprints"]["data"]:
            tokenizer = load_tokenizer(folder / "tokenizer")
            return Inputs(tokenizer, read_meta(folder)["tokenizer"], len(tokenizer))
    return None


def require_same_bpe(checkpoint: Checkpoint, data_fingerprint: str, recipe: Recipe) -> None:
    """For a run whose tokenizer had to be trained again. Only the same text gives the same one."""
    has_same_size = checkpoint.info["recipe"]["model"]["bpe_size"] == recipe.model.bpe_size
    if has_same_size and data_fingerprint != checkpoint.info["fingerprints"]["data"]:
        raise UserError(
            f"{checkpoint.folder} did not keep its tokenizer, and the text that it was trained on has changed; "
            "put that text back, or the run's text-… folder into cache_dir"
        )
