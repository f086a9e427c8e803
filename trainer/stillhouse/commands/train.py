"""`train`, from top to bottom: tokens, targets, fitting to the device, the loop, the export."""

import json
import os
from contextlib import closing
from pathlib import Path
from typing import cast

import torch
from accelerate.utils import set_seed

from stillhouse import console, ownership
from stillhouse.corpus.sampler import Sampler
from stillhouse.engine import generators, launch_config, process
from stillhouse.engine.backends.choice import make_backend
from stillhouse.engine.checkpoints import Checkpoint
from stillhouse.engine.meters import release_memory
from stillhouse.engine.optimizers import make_optimizers, require_optimizer
from stillhouse.engine.precision import DTYPES
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.run_info import Fingerprints, RunInfo
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.order import pinned, prepare
from stillhouse.stages.prepared import Prepared
from stillhouse.tasks import lookup, student
from stillhouse.tasks.base import Task, open_task
from stillhouse.training import changes, ending, fitting, kept, resume, run_folder, shrinking, validation
from stillhouse.training.loop import Loop
from stillhouse.training.shrinking import Shrinker
from stillhouse.training.summary import Summary


def train(written: Recipe) -> Summary:
    _require_support(written)
    if os.environ.get("WANDB_SWEEP_ID"):  # a sweep's trials all get the same recipe
        written = written.updated({"out": str(Path(written.out, os.environ.get("WANDB_RUN_ID", "")))})
    ranks = Ranks()
    with run_folder.holding(written, ranks), process.using_threads(written.train.threads), shrinking.advice(written):
        summary = ranks.gather(_train(written, ranks))[0]
    return json.loads(json.dumps(summary))  # with JSON's types, as the file has them


def _train(written: Recipe, ranks: Ranks) -> Summary:
    kind, export = lookup.task_class(written.task), ownership.Export(Path(written.out, "model"))
    candidates = resume.find_candidates(written, ranks)
    recipe = _resolve(written, candidates)
    begun = resume.begun_with(recipe, candidates)
    if recipe.distils or recipe.answers:
        resume.refuse_early(recipe, candidates)

    def before_teacher(tokenised: Prepared) -> None:
        export.require_room(ending.WAY_OUT)
        fitting.require_room_in_a_step(written)
        fitting.rehearse(kind, tokenised, ranks)

    prepared = prepare(recipe, ranks.device, begun, before_teacher)
    if candidates and recipe.model.bpe_size and recipe.checkpoint.allow_changes and not begun.tokenizer:
        kept.require_same_bpe(candidates[0], prepared.corpus.fingerprint, recipe)
    task = open_task(kind, prepared, ranks.device)

    # The schedule, and the checkpoint to go on from.
    fitting.require_room_in_a_step(written)
    recipe = fitting.fit_batch(task.recipe)
    sampler = Sampler(task.mix(), recipe.train.batch_tokens, recipe.seed, recipe.train.epochs)
    fingerprints = cast(Fingerprints, {"data": task.corpus.fingerprint} | student.fingerprints(recipe.model))
    inputs = changes.RunInputs(fingerprints, task.inputs, recipe.trusts_code)
    written_keys = resume.written_keys(written, candidates)
    usual_warm_up = None if "optim.warmup_steps" in written_keys else written.optim.warmup_steps
    start = resume.plan_start(recipe, usual_warm_up, sampler, inputs, candidates)
    recipe, schedule, checkpoint = start.recipe, start.schedule, start.checkpoint
    info: RunInfo = {
        "fingerprints": fingerprints,
        "hardware": changes.hardware(ranks),
        "shares": [share.tokens for share in sampler.mix],
        "directory": str(Path.cwd()),
        "written": written_keys,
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
        resume.warn_of_changes(recipe, inputs, schedule, checkpoint)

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


def _require_support(recipe: Recipe) -> None:
    """Refuses what this installation and launch cannot do."""
    student.require_model(recipe)
    require_optimizer(recipe.optim)
    launch_config.check_deepspeed(recipe)
    launch_config.launch_precision(recipe)


def _resolve(written: Recipe, candidates: list[Checkpoint]) -> Recipe:
    """Each key has its written value, else the one that the run began with, else today's default."""
    recipe = resume.as_begun(written, candidates[0]) if candidates else written
    with console.silenced():
        _require_support(recipe)
    values: dict[str, object] = {"train.precision": launch_config.launch_precision(recipe) or "auto"}
    if recipe.checkpoint.every is None:
        values["checkpoint.every"] = recipe.train.eval_every
    return pinned(recipe.updated(values))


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
