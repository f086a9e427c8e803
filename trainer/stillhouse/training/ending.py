"""What follows the last step: the export, the summary and the closing lines."""

from dataclasses import dataclass
from pathlib import Path

from stillhouse import console
from stillhouse.engine.checkpoints import Checkpoint
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import Failure, first_line, is_write_error
from stillhouse.files import ownership
from stillhouse.health.logbook import Logbook
from stillhouse.recipe.schema import Recipe
from stillhouse.tasks.base import Task
from stillhouse.tasks.inputs import Inputs
from stillhouse.training import results, run_folder, saved_inputs
from stillhouse.training.start import Start
from stillhouse.training.summary import Summary, tell_outcome

WAY_OUT = "move it, and run the same command again"


@dataclass(frozen=True)
class Trained:
    """What is left of a loop. It holds no weights, so the export has the memory to itself."""

    recipe: Recipe
    inputs: Inputs
    summary: Summary
    last: Checkpoint
    logbook: Logbook | None  # rank 0's
    health: str
    was_signalled: bool


def require_room(recipe: Recipe) -> None:
    ownership.Export(Path(recipe.out, "model")).require_room(WAY_OUT)


def write_results(kind: type[Task], trained: Trained, ranks: Ranks) -> Summary:
    out, summary = Path(trained.recipe.out), trained.summary
    with run_folder.noting_failure(trained.logbook), ranks.together(f"writing the results to {out}"):
        if ranks.main:
            ownership.rewrite_json(out / "summary.json", summary)  # first, as the system may kill a large export
        if ranks.main and summary["finished"]:
            summary = _export(kind, trained)
            ownership.rewrite_json(out / "summary.json", summary)
    if trained.logbook:  # the model is out, so nothing from here on can hold it up
        if not trained.was_signalled:  # after a signal, the launcher allows only seconds
            run_folder.draw_curves(out)
        metric, val = kind.main_metric(summary["val"]), summary["val"]
        outcome = f"The {metric.change(summary['val_at_start'], val)}." if val else ""
        trained.logbook.close(dict(summary), outcome)
    return summary


def _export(kind: type[Task], trained: Trained) -> Summary:
    out, checkpoint = Path(trained.recipe.out), trained.last.to_export()
    summary = results.with_export(trained.summary, checkpoint)
    inputs = saved_inputs.with_its_files(trained.inputs, checkpoint)
    try:
        results.write_export(kind, trained.recipe, inputs, checkpoint, out / "model", summary["val"], WAY_OUT)
    except Exception as error:
        way_on = f"The training is finished and saved. To export it, run `stillhouse export {out}`"
        if isinstance(error, Failure):
            raise type(error)(f"{error}\n{way_on}") from error
        if isinstance(error, RuntimeError) or is_write_error(error):
            raise Failure(f"the export failed: {first_line(error)}\n{way_on}") from error
        error.add_note(way_on)  # a bug keeps its traceback
        raise
    return summary


def conclude_again(task: Task, summary: Summary, start: Start, ranks: Ranks) -> None:
    """For a run that was finished already."""
    out = Path(task.recipe.out)
    console.say(f"{out} is finished, so there is nothing to train. To go further, raise its length")
    for path in ownership.Export(out / "model").in_the_way():
        console.warn(f"{path} has changed since it was exported; move it to have it exported again")
    if ranks.main:
        run_folder.catch_up_curves(out)
    if start.checkpoint:  # it has what the run found out, which the closing lines depend on
        task.inputs = saved_inputs.read(start.checkpoint, task.recipe) or task.inputs
    conclude(task, summary)


def conclude(task: Task, summary: Summary, health: str = "") -> None:
    """Tells the user where the run stands."""
    out = Path(task.recipe.out)
    console.say()
    tell_outcome(summary, task.main_metric(summary["val"]))
    console.say()
    task.report(summary["val"], summary["val_at_start"] if summary["val"] else {})
    if health:
        console.say(f"\n{health}")
    if summary["finished"]:
        console.say(f"\nThe model is in {out / 'model'}, and the curves are in {out / 'curves.png'}. To use it:\n")
        console.say(task.usage(out / "model"))
        if others := task.other_uses(out):
            console.say(f"\n{others}")
    else:
        as_asked = summary["step"] >= (task.recipe.train.stop_at or summary["steps"])
        again = "without train.stop_at" if as_asked else "again"
        console.say(f"\nSaved at step {summary['step']} of {summary['steps']}. To go on, run the same command {again}")
