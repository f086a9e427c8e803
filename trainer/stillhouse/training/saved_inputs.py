"""Getting a task's small inputs back from a checkpoint."""

from collections.abc import Sequence
from dataclasses import replace

from stillhouse.corpus.examples import Corpus
from stillhouse.engine.checkpoints import SMALL_INPUTS, Checkpoint
from stillhouse.errors import UserError
from stillhouse.migrations import first_runs
from stillhouse.models import locate
from stillhouse.recipe.roles import TEXT
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.begun import AFRESH, Begun
from stillhouse.stages.first_model import open_tokenizer
from stillhouse.stages.order import find_cached
from stillhouse.stages.prepared import Prepared
from stillhouse.stages.tokens import prepare_tokens
from stillhouse.tasks.inputs import FACTS, Inputs
from stillhouse.tasks.lookup import task_class

TOKENIZER_KEYS = ("model.tokenizer", "model.special_tokens", "model.vocab_map", "data.chat_template")


def read(checkpoint: Checkpoint, recipe: Recipe, overrides: Sequence[str] = ()) -> Inputs | None:
    """None if the overrides name another tokenizer, or if the checkpoint has no copy."""
    if any(override.removeprefix("--").startswith(TOKENIZER_KEYS) for override in overrides):
        return None
    if not (checkpoint.folder / SMALL_INPUTS).is_dir():
        return first_runs.recover_bpe(checkpoint, recipe)
    inputs = Inputs.read(checkpoint.folder / SMALL_INPUTS, recipe.trusts_code)
    task_class(recipe.task).check_saved(inputs, checkpoint.folder / SMALL_INPUTS / FACTS)
    return inputs


def gather_again(checkpoint: Checkpoint, recipe: Recipe) -> Inputs:
    """From what the recipe names, where `read` gives none. It never runs the teacher."""
    begun = Begun(checkpoint.info["fingerprints"]["data"])
    if recipe.distils:
        if not (prepared := find_cached(recipe, begun)):
            raise UserError(
                "the export needs this run's teacher cache, which is not here; "
                "add teacher.cache=DIR, or run `cache` first"
            )
    elif recipe.data_kind == TEXT and (recipe.model.bpe_size or not locate.find_tokenizer(recipe.model)):
        prepared = Prepared.from_tokens(prepare_tokens(recipe, begun))
        first_runs.require_same_bpe(checkpoint, prepared)
    else:
        tokenizer, fingerprint = open_tokenizer(recipe, recipe.model)
        prepared = Prepared(recipe, Corpus({}, [], "", 0, 0), tokenizer, len(tokenizer), fingerprint)
    return task_class(recipe.task).gather_inputs(prepared)


def begun_with(recipe: Recipe, earlier: Checkpoint | None) -> Begun:
    """A run that trained its own tokenizer goes on with that one, whatever has become of the text."""
    if not earlier:
        return AFRESH
    has_own_bpe = recipe.model.bpe_size and earlier.info["recipe"]["model"]["bpe_size"] == recipe.model.bpe_size
    is_older = first_runs.is_from_before_additions(earlier)
    inputs = read(earlier, recipe) if has_own_bpe or (is_older and recipe.model.trust_remote_code) else None
    return Begun(earlier.info["fingerprints"]["data"], inputs.known_tokenizer if inputs else None, is_older)


def with_its_files(inputs: Inputs, checkpoint: Checkpoint) -> Inputs:
    """The checkpoint's copies take the place of the user's own files, which may have changed during the run."""
    copies = {name: checkpoint.folder / SMALL_INPUTS / name for name in inputs.files}
    return replace(inputs, files=inputs.files | {name: file for name, file in copies.items() if file.exists()})
