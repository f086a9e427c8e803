"""`train`, from top to bottom."""

import json
import os
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from accelerate.utils import set_seed

from stillhouse import console
from stillhouse.engine import generators, launch_config, process
from stillhouse.engine.backends.choice import make_backend
from stillhouse.engine.checkpoints import Checkpoint
from stillhouse.engine.meters import release_memory
from stillhouse.engine.optimizers import make_optimizers
from stillhouse.engine.precision import DTYPES
from stillhouse.engine.ranks import Ranks
from stillhouse.migrations import first_runs
from stillhouse.models.kernels import compiling
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.order import prepare
from stillhouse.stages.prepared import Prepared
from stillhouse.tasks import lookup, student
from stillhouse.tasks.base import Task, open_task
from stillhouse.training import changes, ending, fitting, resume, run_folder, saved_inputs, shrinking
from stillhouse.training.earlier import Earlier, find_earlier
from stillhouse.training.fitting import Plan
from stillhouse.training.loop import Loop
from stillhouse.training.resolving import require_support, resolve
from stillhouse.training.shrinking import Shrinker
from stillhouse.training.start import find_start, finished_summary
from stillhouse.training.summary import Summary


def train(written: Recipe) -> Summary:
    require_support(written)
    if os.environ.get("WANDB_SWEEP_ID"):  # a sweep's trials all get the same recipe
        written = written.updated({"out": str(Path(written.out, os.environ.get("WANDB_RUN_ID", "")))})
    ranks = Ranks()
    with run_folder.holding(written, ranks), shrinking.advice(written):
        summary = ranks.gather(_train(written, ranks))[0]
    return json.loads(json.dumps(summary))  # with JSON's types, as the file has them


def _train(written: Recipe, ranks: Ranks) -> Summary:
    kind = lookup.task_class(written.task)
    earlier = find_earlier(written, ranks)
    recipe = resolve(written, earlier.first, ranks)
    with process.settings(recipe.train, ranks.device):
        return _train_as_resolved(kind, recipe, written, earlier, ranks)


def _train_as_resolved(kind: type[Task], recipe: Recipe, written: Recipe, earlier: Earlier, ranks: Ranks) -> Summary:
    data = _prepare(recipe, written, earlier, ranks)
    task = open_task(kind, data, ranks.device)
    start = find_start(task, written, earlier, ranks)
    if summary := ranks.gather(finished_summary(task.recipe, start))[0]:
        ending.conclude_again(task, summary, start, ranks)
        return summary

    ending.require_room(recipe)
    plan = fitting.fit(task, start, ranks)
    with shrinking.advice(recipe.updated(plan.found())):
        _build(task, data, plan, ranks)
        trained = _run(task, plan, written, ranks)

    del task  # so that nothing holds the trained module or its optimizer during the export
    release_memory()
    summary = ending.write_results(kind, trained, ranks)
    ending.conclude(kind(trained.recipe, trained.inputs, ranks.device), summary, trained.health)
    return summary


def _prepare(recipe: Recipe, written: Recipe, earlier: Earlier, ranks: Ranks) -> Prepared:
    """Whatever can be refused without the teacher is refused before it runs."""
    if recipe.train.compile:
        compiling.require_compiler(ranks.device)
    if recipe.distils or recipe.answers:
        changes.refuse_early(recipe, earlier.all)
    begun = saved_inputs.begun_with(recipe, earlier.first)
    data = prepare(recipe, ranks.device, begun, before_teacher=partial(_check, written, ranks))
    if earlier.first and recipe.checkpoint.allow_changes:
        first_runs.require_same_bpe(earlier.first, data)
    fitting.require_room_in_a_step(written)
    return data


def _check(written: Recipe, ranks: Ranks, tokenised: Prepared) -> None:
    ending.require_room(written)
    fitting.require_room_in_a_step(written)
    fitting.dry_run(lookup.task_class(written.task), tokenised, ranks)


def _build(task: Task, data: Prepared, plan: Plan, ranks: Ranks) -> None:
    """Gives the task its module, with the weights that training starts from."""
    recipe = task.recipe
    set_seed(recipe.seed)
    task.build()
    student.require_weights(recipe.model, plan.info["fingerprints"]["model"])
    task.set_up()
    if plan.micro_batch.checkpointing:
        task.recompute_activations()
    task.run_stages(data, ranks)
    if plan.start.checkpoint:
        plan.start.checkpoint.load_weights(task.module)
    else:
        autocasts = launch_config.Launch.of(ranks).autocasts
        task.initialise(ranks, torch.float32 if autocasts else DTYPES[recipe.train.precision])


def _run(task: Task, plan: Plan, written: Recipe, ranks: Ranks) -> ending.Trained:
    recipe, checkpoint = task.recipe, plan.start.checkpoint
    shrinker = Shrinker(task, plan.micro_batch, written.train, ranks, plan.info["hardware"])
    shrinker.read_notes()
    optimizers = make_optimizers(task.module, recipe.optim, task.lr_scales)
    with closing(make_backend(task.module, optimizers, recipe, ranks)) as backend:
        loop = Loop(task, backend, plan, shrinker)
        generators.seed_rank(recipe.seed, ranks.rank, 0)
        if checkpoint:
            resume.restore(loop, checkpoint)
        _announce(loop)
        run_folder.open_record(loop, checkpoint)
        with run_folder.noting_failure(loop.logbook), shrinker.noting():
            undisturbed = loop.run()
            val = loop.validations.at(loop.step)
            if undisturbed and not val:
                val = loop.validate()
    if ranks.main and shrinker.micro_batch != plan.micro_batch:
        run_folder.write_recipe(loop.recorded_recipe())
    # A run that took no step may have its checkpoint in another folder.
    last = checkpoint if checkpoint and checkpoint.step == loop.step else Checkpoint(loop.checkpoints.path(loop.step))
    summary, health = loop.summary(val), loop.trends.report()
    return ending.Trained(loop.recorded_recipe(), task.inputs, summary, last, loop.logbook, health, not undisturbed)


def _announce(loop: Loop) -> None:
    train, hardware = loop.recipe.train, loop.info["hardware"]
    parameters = sum(parameter.numel() for parameter in loop.backend.parameters)
    console.say(
        f"Training {parameters:,} parameters for {console.counted(loop.schedule.steps, 'step')} "
        f"of {train.batch_tokens:,} tokens, "
        f"in {train.precision} on {hardware['ranks']} x {hardware['device']} ({hardware['back end']}), "
        f"in {loop.shrinker.micro_batch}"
    )
