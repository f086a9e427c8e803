"""A checkpoint of format 1 has no copy of its small inputs. All but a trained tokenizer can be looked up again."""

from pathlib import Path

from stillhouse.corpus.text import windows
from stillhouse.corpus.text.token_files import read_meta
from stillhouse.engine.checkpoints import Checkpoint
from stillhouse.engine.run_info import Fingerprints
from stillhouse.errors import UserError
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.prepared import Prepared
from stillhouse.tasks.inputs import Inputs


def recover_bpe(checkpoint: Checkpoint, recipe: Recipe) -> Inputs | None:
    """The tokenizer that a run trained is still beside its token files, if those are in the cache."""
    for folder in sorted(Path(recipe.cache_dir).glob("text-*")) if recipe.model.bpe_size else ():
        try:
            corpus = windows.open_token_files(folder, recipe.data, None)
        except (UserError, OSError):
            continue
        if corpus.fingerprint == checkpoint.info["fingerprints"]["data"]:
            tokenizer = load_tokenizer(folder / "tokenizer")
            return Inputs(tokenizer, read_meta(folder)["tokenizer"], len(tokenizer))
    return None


def require_same_bpe(checkpoint: Checkpoint, prepared: Prepared) -> None:
    """Where that tokenizer had to be trained again, only the same text gives the same one."""
    size = prepared.recipe.model.bpe_size
    was_trained_again = size and size == checkpoint.info["recipe"]["model"]["bpe_size"] and not prepared.begun.tokenizer
    if was_trained_again and prepared.corpus.fingerprint != checkpoint.info["fingerprints"]["data"]:
        raise UserError(
            f"{checkpoint.folder} did not keep its tokenizer, and the text that it was trained on has changed; "
            "put that text back, or the run's text-… folder into cache_dir"
        )


def is_from_before_additions(checkpoint: Checkpoint) -> bool:
    """Such a run has its tokens and answers under fingerprints that lack a model's own code and its stop tokens."""
    return "code" not in checkpoint.info["fingerprints"]


def as_it_began(fingerprints: Fingerprints, earlier: Checkpoint | None) -> Fingerprints:
    """Each checkpoint of such a run must show that it is one."""
    if not (earlier and is_from_before_additions(earlier)):
        return fingerprints
    return {"data": fingerprints["data"], "model": fingerprints["model"]}
