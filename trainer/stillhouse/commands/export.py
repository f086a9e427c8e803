"""`export`: a model from a checkpoint."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stillhouse import console, ownership, storage
from stillhouse.corpus.examples import Corpus
from stillhouse.engine.checkpoints import Checkpoint, Checkpoints
from stillhouse.engine.meters import is_out_of_memory
from stillhouse.engine.precision import DTYPES
from stillhouse.errors import Failure, UserError
from stillhouse.models import locate
from stillhouse.recipe.roles import TEXT
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.begun import Begun
from stillhouse.stages.order import find_cached
from stillhouse.stages.prepared import Prepared
from stillhouse.stages.reading_model import open_tokenizer
from stillhouse.stages.tokens import prepare_tokens
from stillhouse.tasks import lookup
from stillhouse.training import kept, results
from stillhouse.training.stored_recipe import recipe_of
from stillhouse.training.summary import read_summary

WAY_OUT = "move it, or name an empty folder with --to"


def export(
    run: Path,
    name: str | None,
    folder: Path | None,
    overrides: Sequence[str],
    dtype: str = "fp32",
    trusted: bool = False,
) -> None:
    checkpoint = results.named_checkpoint(run, name)
    if folder:
        storage.require_empty(folder, "--to")
    is_the_runs = not name and _is_the_runs_own(checkpoint, run)
    suffix = ("" if is_the_runs else f"-step-{checkpoint.step:08d}") + ("" if dtype == "fp32" else f"-{dtype}")
    folder = folder or checkpoint.home / f"model{suffix}"
    ownership.Export(folder).require_room(WAY_OUT)
    export_checkpoint(checkpoint, folder, trusted, overrides, dtype)
    if folder == run / "model" and (path := run / "summary.json").is_file() and not ownership.is_theirs(path):
        summary = read_summary(path)
        if summary["finished"] and summary["exported_step"] != checkpoint.step:
            ownership.rewrite_json(path, results.with_export(summary, checkpoint))
    console.say(str(folder))


def _is_the_runs_own(checkpoint: Checkpoint, run: Path) -> bool:
    """Whether model/ is the place for it. It is not if a damaged checkpoint was passed over."""
    newest = Checkpoints(run).all()[-1:]
    with suppress(OSError, UserError):
        return any(checkpoint.step == found.export_step for found in newest)
    return False


def export_checkpoint(
    checkpoint: Checkpoint, folder: Path, trusted: bool, overrides: Sequence[str] = (), dtype: str = "fp32"
) -> None:
    recipe = recipe_of(checkpoint, overrides, trusted, loads=["model"])
    kind = lookup.task_class(recipe.task)
    inputs = results.inputs_of(checkpoint, recipe, overrides) or kind.gather_inputs(_look_up_again(recipe, checkpoint))
    val = results.validations_of(checkpoint).at(checkpoint.step)
    try:
        results.write_export(kind, recipe, inputs, checkpoint, folder, val, WAY_OUT, DTYPES[dtype])
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise Failure("the export ran out of host memory; it takes 4 bytes a parameter") from None


def _look_up_again(recipe: Recipe, checkpoint: Checkpoint) -> Prepared:
    """For a checkpoint of release 0.1.0, which kept no inputs. It never runs the teacher."""
    begun = Begun(checkpoint.info["fingerprints"]["data"])
    if recipe.distils:
        if not (found := find_cached(recipe, begun)):
            raise UserError(
                "the export needs this run's teacher cache, which is not here; "
                "add teacher.cache=DIR, or run `cache` first"
            )
        return found
    if recipe.reading == TEXT and (recipe.model.bpe_size or not locate.find_tokenizer(recipe.model)):
        tokens = prepare_tokens(recipe, begun)
        if recipe.model.bpe_size:
            kept.require_same_bpe(checkpoint, tokens.corpus.fingerprint, recipe)
        return Prepared.from_tokens(tokens)
    tokenizer, mark = open_tokenizer(recipe, recipe.model)
    no_examples = Corpus({}, [], "", 0, 0)
    return Prepared(recipe, no_examples, tokenizer, len(tokenizer), mark)
