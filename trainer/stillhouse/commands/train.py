"""`train`, from top to bottom: tokens, targets, fitting to the device, the loop, the export."""

import json
import os
from contextlib import closing
from pathlib import Path

import torch
from accelerate.utils import set_seed

from stillhouse import console, ownership
from stillhouse.corpus.sampler import Sampler
from stillhouse.engine import generators, launch_config, process
from stillhouse.engine.backends.choice import make_backend
from stillhouse.engine.checkpoints import Checkpoint, Fingerprints, RunInfo
from stillhouse.engine.meters import release_memory
from stillhouse.engine.optimizers import make_optimizers, require_optimizer
from stillhouse.engine.precision import DTYPES
from stillhouse.engine.ranks import Ranks
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.answers import write_answers
from stillhouse.stages.prepared import Prepared
from stillhouse.stages.targets import find_targets, write_targets
from stillhouse.stages.tokens import prepare_tokens
from stillhouse.tasks import lookup, student
from stillhouse.tasks.base import Task, open_task
from stillhouse.training import changes, ending, fitting, kept, resume, run_folder, shrinking, validation
from stillhouse.training.loop import Loop
from stillhouse.training.shrinking import Shrinker
from stillhouse.training.summary import Summary


def train(recipe: Recipe) -> Summary:
    recipe = _for_this_launch(recipe)
    ranks = Ranks()
    with run_folder.holding(recipe, ranks), process.using_threads(recipe.train.threads), shrinking.advice(recipe):
        summary = ranks.gather(_train(recipe, ranks))[0]
    return json.loads(json.dumps(summary))  # with JSON's types, as the file has them


def _train(recipe: Recipe, ranks: Ranks) -> Summary:
    kind, export = lookup.task_class(recipe.task), ownership.Export(Path(recipe.out, "model"))
    candidates = resume.find_candidates(recipe, ranks)
    if not resume.has_new_defaults(candidates):
        recipe = recipe.with_released_defaults()
    recipe = resume.with_its_split(recipe, candidates)

    # Answers, tokens, and the teacher's targets.
    if recipe.answers and not (recipe.distils and find_targets(recipe)):
        resume.refuse_early(recipe, candidates)
        export.require_room(ending.WAY_OUT)
        write_answers(recipe, ranks.device)
    if not recipe.distils:
        prepared = _tokens(recipe, candidates)
    elif cache := find_targets(recipe):
        prepared = Prepared.from_cache(recipe, cache)
    else:
        resume.refuse_early(recipe, candidates)
        export.require_room(ending.WAY_OUT)
        tokens = prepare_tokens(recipe)
        fitting.rehearse(kind, tokens, ranks)
        with_its_date = tokens.recipe.updated({"data.date": recipe.data.date})  # the student may need it
        prepared = Prepared.from_cache(with_its_date, write_targets(tokens, ranks.device))
    task = open_task(kind, prepared, ranks.device)

    # The schedule, and the checkpoint to go on from.
    recipe = fitting.fit_batch(task.recipe)
    sampler = Sampler(task.mix(), recipe.train.batch_tokens, recipe.seed, recipe.train.epochs)
    fingerprints: Fingerprints = {"data": task.corpus.fingerprint, "model": student.weights_fingerprint(recipe.model)}
    start = resume.plan_start(recipe, sampler, fingerprints, candidates)
    recipe, schedule, checkpoint = start.recipe, start.schedule, start.checkpoint
    info: RunInfo = {
        "fingerprints": fingerprints,
        "hardware": changes.hardware(ranks),
        "shares": [share.tokens for share in sampler.mix],
        "directory": str(Path.cwd()),
        "fitted_warm_up": not recipe.given("optim.warmup_steps"),
        "new_defaults": resume.has_new_defaults(candidates),
        "higher_is_better": list(kind.higher_is_better),
    }
    if summary := ranks.gather(resume.finished_summary(recipe, schedule, checkpoint, info))[0]:
        console.say(f"{recipe.out} is finished, so there is nothing to train. To go further, raise its length")
        for path in export.in_the_way():
            console.warn(f"{path} has changed since it was exported; move it to have it exported again")
        if ranks.main:
            run_folder.catch_up_curves(Path(recipe.out))
        if checkpoint:  # it has what the run found out, which the closing lines depend on
            task.inputs = kept.kept_inputs(checkpoint, recipe) or task.inputs
        ending.conclude(task, summary)
        return summary
    export.require_room(ending.WAY_OUT)
    if checkpoint:
        resume.warn_of_changes(recipe, fingerprints, schedule, checkpoint)

    # Fitting to the run's length, and to the device.
    asked = recipe.train
    info["val_windows"] = fitting.validation_windows(recipe, task, schedule.steps, checkpoint)
    recipe = fitting.fit_validation(recipe, task, schedule.steps, info["val_windows"])
    info["val_set"] = validation.validation_fingerprint(task)
    if checkpoint:
        resume.require_same_split(recipe, info, checkpoint)
    recipe = fitting.fit_device(recipe, ranks, info["hardware"], checkpoint)
    task.recipe = fitting.fit_memory(recipe, task, ranks)
    with process.training_settings(recipe.train, ranks.device), shrinking.advice(task.recipe):
        recipe = _build(task, prepared, ranks, checkpoint, fingerprints["model"])
        trained = _run(task, Shrinker(task, recipe, asked, ranks, info["hardware"]), sampler, start, info)

    # The export, once nothing holds the trained module or its optimizer.
    del task, sampler  # its examples may be read through the task
    release_memory()
    summary = ending.write_results(kind, trained, ranks)
    ending.conclude(kind(trained.recipe, trained.inputs, ranks.device), summary, trained.health)
    return summary


def _for_this_launch(recipe: Recipe) -> Recipe:
    """Refuses what this installation and launch cannot do, and takes over what they decide."""
    student.require_model(recipe)
    require_optimizer(recipe.optim)
    launch_config.check_deepspeed(recipe)
    values: dict[str, object] = {"train.precision": launch_config.launch_precision(recipe) or "auto"}
    if os.environ.get("WANDB_SWEEP_ID"):  # a sweep's trials all get the same recipe
        values["out"] = str(Path(recipe.out, os.environ.get("WANDB_RUN_ID", "")))
    if recipe.checkpoint.every is None:
        values["checkpoint.every"] = recipe.train.eval_every
    return recipe.updated(values)


def _tokens(recipe: Recipe, candidates: list[Checkpoint]) -> Prepared:
    """A run that trained its own tokenizer goes on with that one, whatever has become of the text."""
    begun = resume.with_own_bpe(recipe, candidates)
    inputs = kept.kept_inputs(begun, recipe) if begun else None
    tokens = prepare_tokens(recipe, inputs.marked_tokenizer if inputs else None)
    if begun and not inputs and recipe.checkpoint.allow_changes:
        kept.require_same_bpe(begun, tokens.corpus.fingerprint)
    return Prepared.from_tokens(tokens)


def _build(task: Task, prepared: Prepared, ranks: Ranks, checkpoint: Checkpoint | None, weights: str | None) -> Recipe:
    """Gives the task its module, with the weights that training starts from. Returns the recipe with nothing open."""
    recipe = task.recipe
    set_seed(recipe.seed)
    task.build()
    student.require_weights(recipe.model, weights)
    task.set_up()
    if recipe.train.gradient_checkpointing:
        task.recompute_activations()
    choices = task.run_stages(prepared, ranks)
    if checkpoint:
        checkpoint.load_weights(task.module)
    else:
        autocasts = launch_config.Launch.of(ranks).autocasts
        task.initialise(ranks, torch.float32 if autocasts else DTYPES[recipe.train.precision])
    return recipe.updated(choices)


def _announce(loop: Loop) -> None:
    train, hardware = loop.recipe.train, loop.info["hardware"]
    parameters = sum(parameter.numel() for parameter in loop.backend.parameters)
    checkpointing = " with gradient checkpointing" if train.gradient_checkpointing else ""
    console.say(
        f"Training {parameters:,} parameters for {console.counted(loop.schedule.steps, 'step')} "
        f"of {train.batch_tokens:,} tokens, "
        f"in {train.precision} on {hardware['ranks']} x {hardware['device']} ({hardware['back end']}), "
        f"in micro-batches of {train.micro_batch_tokens:,}{checkpointing}"
    )


def _run(task: Task, shrinker: Shrinker, sampler: Sampler, start: resume.Start, info: RunInfo) -> ending.Trained:
    shrinker.read_notes()
    recipe, ranks, checkpoint = shrinker.recipe, shrinker.ranks, start.checkpoint
    optimizers = make_optimizers(task.module, recipe.optim, task.lr_scales)
    with closing(make_backend(task.module, optimizers, recipe, ranks)) as backend:
        loop = Loop(task, backend, sampler, start.schedule, shrinker, info)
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
    if ranks.main and shrinker.has_shrunk:
        run_folder.write_recipe(loop.recipe)
    # A run that took no step may have its checkpoint in another folder.
    last = checkpoint if checkpoint and checkpoint.step == loop.step else Checkpoint(loop.checkpoints.path(loop.step))
    summary, health = loop.summary(val), loop.trends.report()
    return ending.Trained(loop.recipe, task.inputs, summary, last, loop.logbook, health, not undisturbed)
