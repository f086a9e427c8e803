"""`eval`: validating a checkpoint, on its run's validation set or on the user's own."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from accelerate.utils import set_seed

from stillhouse import console
from stillhouse.corpus.examples import Examples, Picked, Sample, iterate
from stillhouse.corpus.held_out import held_out
from stillhouse.corpus.keys import text_key
from stillhouse.corpus.readers.files import is_available
from stillhouse.engine import process
from stillhouse.engine.checkpoints import Checkpoint
from stillhouse.engine.precision import DTYPES, autocast
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import NoAnswers, UserError
from stillhouse.files import ownership, storage
from stillhouse.migrations import first_runs
from stillhouse.recipe.roles import TEXT
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.answers import AnswerJob
from stillhouse.stages.begun import Begun
from stillhouse.stages.order import find_cached, pinned, prepare
from stillhouse.stages.prepared import Prepared
from stillhouse.stages.tokens import prepare_tokens
from stillhouse.tasks import lookup
from stillhouse.tasks.base import Metrics, Task, open_task
from stillhouse.tasks.inputs import Inputs
from stillhouse.training import results, saved_inputs, shrinking
from stillhouse.training.resolving import for_this_machine
from stillhouse.training.stored_recipe import recipe_of
from stillhouse.training.validation import validate, validation_fingerprint

NO_VALIDATION_SET = "this run has no validation set; name one with data.validation=FILE"


class Subject(NamedTuple):
    """A task with the examples that it is to be scored on."""

    task: Task
    start: Metrics  # how the run's first weights score on them, if that is known
    is_own_set: bool = False  # whether the run was validated on them


def evaluate(run: Path, name: str | None, overrides: Sequence[str], trusted: bool = False) -> None:
    ranks, checkpoint = Ranks(), results.named_checkpoint(run, name)
    recipe = pinned(recipe_of(checkpoint, ["train.precision=auto", "train.threads=auto", *overrides], trusted))
    recipe = for_this_machine(recipe, checkpoint, ranks)
    inputs = saved_inputs.read(checkpoint, recipe, overrides)
    names_a_file = any(override.removeprefix("--").startswith("data.validation") for override in overrides)
    with process.settings(recipe.train, ranks.device), shrinking.advice(recipe):
        is_the_users = names_a_file and bool(recipe.data.validation)
        task, start, is_own_set = _open(recipe, inputs, checkpoint, ranks, is_the_users, trusted)
        results.load_module(task, checkpoint)
        val = _score(task, checkpoint, ranks, thorough=True)
    path = checkpoint.home / f"eval-step-{checkpoint.step:08d}.json"
    result: Metrics = {"step": checkpoint.step, "val": val, "val_at_start": start}
    if not is_own_set:
        result["sources"] = [source.path for source in recipe.data.validation or recipe.data.sources]
        path = storage.unused(path.with_stem(f"{path.stem}-{validation_fingerprint(task)[:8]}"))
    if ranks.main:
        if task.exam:
            console.say(f"The {task.main_metric(val).change(start, val)}.\n", "bold")
        task.report(val, start)
        ownership.rewrite_json(path, result)  # first, as drawing may run out of memory
        if measured := _draw(task, path.with_suffix(".png")):
            ownership.rewrite_json(path, result | {"val": val | measured})
        console.say(str(path))


def _draw(task: Task, path: Path) -> Metrics:
    with tempfile.TemporaryDirectory() as folder:
        if measured := task.draw(picture := Path(folder, path.name)):
            with ownership.rewriting(path, if_theirs="move") as draft:
                shutil.copyfile(picture, draft)
            console.say(
                f"From left to right, the teacher's, the student's, and the teacher's with another seed: {path}"
            )
    return measured


def _open(
    recipe: Recipe, inputs: Inputs | None, checkpoint: Checkpoint, ranks: Ranks, is_the_users: bool, trusted: bool
) -> Subject:
    try:
        if is_the_users:
            return _on_the_users_set(recipe, inputs, checkpoint, ranks, _own_data(recipe, inputs, checkpoint, trusted))
        return _on_the_recipes_set(recipe, inputs, checkpoint, ranks)
    except NoAnswers as error:
        if not (inputs and recipe.answers and recipe.answers.check) or recipe.distils:
            raise
        console.warn(f"only the accuracy is scored, since {error}")
    asked = recipe.updated({"data": held_out(recipe.data)}) if is_the_users else recipe
    return _on_the_prompts_alone(asked, inputs, checkpoint, ranks)


def _on_the_recipes_set(recipe: Recipe, inputs: Inputs | None, checkpoint: Checkpoint, ranks: Ranks) -> Subject:
    prepared = prepare(recipe, ranks.device, _begun(recipe, inputs, checkpoint))
    first_runs.require_same_bpe(checkpoint, prepared)
    task = open_task(lookup.task_class(recipe.task), prepared, ranks.device, inputs)
    if not (any(task.scored()) or task.exam or recipe.data.probes):
        raise UserError(NO_VALIDATION_SET)
    same_data = task.corpus.fingerprint == checkpoint.info["fingerprints"]["data"]
    same_data &= not task.exam or task.exam.fingerprint == checkpoint.info["val_set"]
    if not same_data:
        task.trained_on = None
        console.warn(
            "the check, the data or the teacher is not what this run had, so these metrics do not compare with its "
            "own; data.validation=FILE scores a whole file"
        )
    elif windows := checkpoint.info["val_windows"]:
        task.validation_set = Sample(task.validation_set, windows)
    return Subject(task, results.validations_of(checkpoint).start if same_data else {}, same_data)


def _on_the_users_set(
    recipe: Recipe, inputs: Inputs | None, checkpoint: Checkpoint, ranks: Ranks, own: Prepared | None
) -> Subject:
    """The run's own sources need not be here."""
    kind = lookup.task_class(recipe.task)
    if not inputs and own:
        inputs = kind.gather_inputs(own)
    if not inputs and (kind.fits_its_start or recipe.model.bpe_size):
        raise UserError(f"{checkpoint.folder} kept no statistics or tokenizer, so it needs its run's cache and sources")
    if recipe.distils and not recipe.teacher.origin:
        key = "pipeline" if inputs and "pipeline" in inputs.targets else "name"
        raise UserError(f"scoring another file needs the teacher; add teacher.{key}=NAME")

    begun = replace(_begun(recipe, inputs, checkpoint), data=None)
    prepared = prepare(recipe.updated({"data": held_out(recipe.data)}), ranks.device, begun)
    if inputs and inputs.targets.get("weights") not in (None, prepared.known_of_targets().get("weights")):
        console.warn("the teacher's weights are not those that this run learned from")
    task = open_task(kind, prepared, ranks.device, inputs)
    task.validation_set = task.corpus.splits["train"]
    task.corpus = replace(task.corpus, splits=task.corpus.splits | {"val": task.validation_set})
    task.trained_on = own.without_targets().splits["train"] if own else None
    if task.trained_on and recipe.data_kind != TEXT:
        _warn_of_overlap(prepared.without_targets().splits["train"], task.trained_on)
    if kind.fits_its_start and not own:
        console.say("The run's own cache is not here, so its start is not scored")
        return Subject(task, {})
    return Subject(task, _score_the_start(task, checkpoint, ranks, own))


def _on_the_prompts_alone(recipe: Recipe, inputs: Inputs, checkpoint: Checkpoint, ranks: Ranks) -> Subject:
    """A loss needs the teacher's answers, but an accuracy does not."""
    job = AnswerJob(recipe, _begun(recipe, inputs, checkpoint))
    task = lookup.task_class(recipe.task)(job.recipe, inputs, ranks.device)
    task.validation_set, task.exam = Picked(job.prompts.store.corpus().splits["train"], []), job.exam()
    if not task.exam:
        raise UserError(NO_VALIDATION_SET)
    return Subject(task, _score_the_start(task, checkpoint, ranks))


def _score_the_start(task: Task, checkpoint: Checkpoint, ranks: Ranks, own: Prepared | None = None) -> Metrics:
    set_seed(task.recipe.seed)
    task.build()
    if task.fits_its_start:
        assert own
        task.module.load_state_dict(_fitted_start(type(task), own, task.inputs, ranks))
    start = _score(task, checkpoint, ranks, thorough=False)
    del task.module  # the trained one takes its place on the device
    return start


def _own_data(recipe: Recipe, inputs: Inputs | None, checkpoint: Checkpoint, trusted: bool) -> Prepared | None:
    """What the run was trained on, if that is at hand without running the teacher or tokenising a corpus."""
    as_stored = recipe_of(checkpoint, [f"task={recipe.task}"], trusted, loads=())
    recipe, begun = recipe.updated({"data.validation": as_stored.data.validation}), _begun(recipe, inputs, checkpoint)
    with console.silenced():
        found = find_cached(recipe, begun)
        has_sources = all(map(is_available, (*recipe.data.sources, *recipe.data.validation)))
        if not recipe.distils and recipe.data_kind != TEXT and has_sources:
            if recipe.answers and not AnswerJob(recipe, begun).is_finished():
                return None
            found = Prepared.from_tokens(prepare_tokens(recipe, begun))
    return found if found and found.corpus.fingerprint == checkpoint.info["fingerprints"]["data"] else None


def _fitted_start(kind: type[Task], own: Prepared, inputs: Inputs | None, ranks: Ranks) -> dict[str, torch.Tensor]:
    task = open_task(kind, own, ranks.device, inputs)
    set_seed(task.recipe.seed)
    task.build()
    task.set_up()
    task.run_stages(own, ranks)
    task.trained_on = None  # the run has had its advice
    task.initialise(ranks, torch.float32)
    return task.module.state_dict()


def _warn_of_overlap(scored: Examples, trained: Examples) -> None:
    theirs = {text_key(example.ids) for example in iterate(scored)}
    seen = theirs.intersection(text_key(example.ids) for example in iterate(trained))
    if seen:
        console.warn(f"the run was trained on {len(seen):,} of these {len(scored):,} examples, which flatters it")


def _begun(recipe: Recipe, inputs: Inputs | None, checkpoint: Checkpoint) -> Begun:
    tokenizer = inputs.known_tokenizer if inputs and not recipe.distils else None
    return Begun(checkpoint.info["fingerprints"]["data"], tokenizer, first_runs.is_from_before_additions(checkpoint))


def _score(task: Task, checkpoint: Checkpoint, ranks: Ranks, thorough: bool) -> Metrics:
    task.set_up()
    train = task.recipe.train
    budget = train.batch_tokens if train.micro_batch_tokens == "auto" else train.micro_batch_tokens
    return validate(task, ranks, _move_to_device(task, checkpoint), budget, examines=True, thorough=thorough)


def _move_to_device(task: Task, checkpoint: Checkpoint) -> AbstractContextManager[object]:
    """Puts the module there as training had it, which takes no more memory. Returns the context to compute in."""
    dtype = DTYPES[task.recipe.train.precision]
    under_zero = str(checkpoint.info["hardware"]["back end"]).startswith("ZeRO")
    task.module.requires_grad_(False)  # or autocast would keep a copy of each weight
    if under_zero:
        for parameter in task.module.parameters():
            parameter.data = parameter.data.to(dtype)
    task.module.to(task.device)
    return nullcontext() if under_zero else autocast(task.device, dtype)
