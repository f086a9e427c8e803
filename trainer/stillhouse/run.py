"""`train`: the missing stages, the loop, and the export."""

import os
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import set_seed

from stillhouse import console, memory, ownership, resume, run_folder, shrinking, validation
from stillhouse.corpus.examples import Sample
from stillhouse.corpus.sampler import Sampler
from stillhouse.engine import changes, generators, launch_config
from stillhouse.engine.checkpoints import Checkpoint
from stillhouse.engine.optimizers import make_optimizers, require_optimizer
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.schedule import Schedule
from stillhouse.engine.settings import make_backend, settle_device, use_threads
from stillhouse.errors import UserError
from stillhouse.health.logbook import Logbook
from stillhouse.loop import Loop
from stillhouse.models import loading
from stillhouse.recipe import Recipe
from stillhouse.results import write_export
from stillhouse.shrinking import Shrinker
from stillhouse.targets.identity import reading
from stillhouse.tasks import make_task
from stillhouse.tasks.base import Task, require_model
from stillhouse.tasks.kept import read_kept, require_same_bpe
from stillhouse.tasks.teaching import teacher_must_run, teacher_width
from stillhouse.tasks.tokens import Tokens, config_of

WAY_OUT = "move it, and run the same command again"


def train(recipe: Recipe) -> None:
    if os.environ.get("WANDB_SWEEP_ID"):  # a sweep's trials all get the same recipe
        recipe.out = str(Path(recipe.out, os.environ.get("WANDB_RUN_ID", "")))
    if recipe.checkpoint.every is None:
        recipe.checkpoint.every = recipe.train.eval_every
    require_model(recipe)
    require_optimizer(recipe.optim)
    launch_config.check_deepspeed(recipe)
    recipe.set("train.precision", launch_config.launch_precision(recipe) or "auto")
    ranks, export = Ranks(), ownership.Export(Path(recipe.out, "model"))
    use_threads(recipe.train.threads)
    with run_folder.holding(recipe, ranks), shrinking.advice(recipe):
        candidates = resume.find_candidates(recipe, ranks)
        resume.refuse_early(recipe, candidates)
        if teacher_must_run(recipe):
            export.require_room(WAY_OUT)
        task = _open_task(recipe, ranks, candidates)
        fingerprints = {"data": task.corpus.fingerprint, "model": task.model_fingerprint}
        _fit_batch(recipe)
        sampler = Sampler(task.mix(), recipe.train.batch_tokens, recipe.seed, recipe.train.epochs)
        schedule, checkpoint = resume.plan_schedule(recipe, sampler, fingerprints, candidates)
        hardware = changes.hardware(ranks)
        info = {
            "fingerprints": fingerprints,
            "hardware": hardware,
            "shares": [share.tokens for share in sampler.mix],
            "directory": str(Path.cwd()),
            "fitted_warm_up": not recipe.given("optim.warmup_steps"),
        }
        if summary := ranks.gather(resume.finished_summary(recipe, schedule, checkpoint, info))[0]:
            console.say(f"{recipe.out} is finished, so there is nothing to train. To go further, raise its length")
            for path in export.in_the_way():
                console.warn(f"{path} has changed since it was exported; move it to have it exported again")
            _conclude(task, summary)
            return
        export.require_room(WAY_OUT)
        if checkpoint:
            resume.warn_of_changes(recipe, fingerprints, schedule, checkpoint)

        info |= _fit_validation(task, schedule, checkpoint)
        shrinker = Shrinker(task, ranks, hardware)
        settle_device(recipe, ranks, hardware, checkpoint)
        _require_whole_weights(task.config, ranks)
        memory.settle(task, ranks)
        shrinker.read_notes()
        loop = _assemble(task, ranks, sampler, schedule, shrinker, info, checkpoint)
        _open_record(loop, checkpoint)
        with closing(loop.backend):
            _run(loop, checkpoint)


def _open_task(recipe: Recipe, ranks: Ranks, candidates: list[Checkpoint]) -> Task:
    """A run that trained its own tokenizer goes on with that one, whatever has become of the text."""
    size = recipe.model.bpe_size
    trained = [found for found in candidates if size and found.info["recipe"]["model"]["bpe_size"] == size]
    task = make_task(recipe, ranks.device, read_kept(trained[0], recipe) if trained else None)
    task.before_teacher = partial(_check_before_teacher, recipe, ranks)
    if trained and not task.kept and recipe.checkpoint.allow_changes:
        require_same_bpe(trained[0], task.corpus.fingerprint)
    return task


def _check_before_teacher(recipe: Recipe, ranks: Ranks, tokens: Tokens, config: Any) -> None:
    """Makes the later refusals now. Not every rank need come here, so none may wait for another."""
    trial = recipe.model_copy(deep=True)
    _fit_batch(trial)
    _require_whole_weights(config, ranks)
    width = teacher_width(recipe, config_of(recipe.teacher))
    memory.require_room(trial, config, width, tokens.corpus, ranks)


def _require_whole_weights(config: Any, ranks: Ranks) -> None:
    if ranks.deepspeed and loading.is_quantized(config):
        raise UserError("DeepSpeed recasts every weight, and these are quantized; launch with single_gpu or multi_gpu")


def _fit_validation(task: Task, schedule: Schedule, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Keeps default validation to a small share of the run. Returns what a checkpoint must remember of it."""
    recipe, windows = task.recipe, None
    data, train = recipe.data, recipe.train
    if not recipe.given("train.eval_every") and reading(recipe) == "text" and data.val_size is data.val_tokens is None:
        windows = validation.default_windows(schedule.steps * train.batch_tokens, data.max_len)
    if checkpoint and checkpoint.info["fingerprints"]["data"] == task.corpus.fingerprint:
        windows = checkpoint.info.get("val_windows")  # a run keeps its validation set
    if windows:
        task.validation_set = Sample(task.validation_set, windows)
    if not recipe.given("train.eval_every"):
        train.eval_every = validation.default_interval(
            train.eval_every, schedule.steps, train.batch_tokens, task.validation_set
        )
    return {"val_windows": windows, "val_set": validation.validation_fingerprint(task)}


def _fit_batch(recipe: Recipe) -> None:
    train, max_len = recipe.train, recipe.data.max_len
    if train.batch_tokens >= max_len:
        return
    if not recipe.given("train.batch_tokens"):
        train.batch_tokens = max_len
    elif recipe.given("data.max_len"):
        raise UserError(
            f"train.batch_tokens is {train.batch_tokens}, less than data.max_len ({max_len}); "
            "a step must hold the longest example"
        )


def _assemble(
    task: Task,
    ranks: Ranks,
    sampler: Sampler,
    schedule: Schedule,
    shrinker: Shrinker,
    info: dict[str, Any],
    checkpoint: Checkpoint | None,
) -> Loop:
    recipe = task.recipe
    set_seed(recipe.seed)
    task.build()
    task.require_same_model()
    task.get_ready(ranks)
    if checkpoint:
        checkpoint.load_weights(task.module)
    else:
        task.initialise(ranks)
    backend = make_backend(task.module, make_optimizers(task.module, recipe.optim, task.lr_scales), recipe, ranks)
    loop = Loop(task, backend, sampler, schedule, shrinker, info)
    generators.seed_rank(recipe.seed, ranks.rank, 0)
    if checkpoint:
        resume.restore(loop, checkpoint)
    _announce(loop)
    return loop


def _announce(loop: Loop) -> None:
    train, hardware = loop.recipe.train, loop.info["hardware"]
    parameters = sum(parameter.numel() for parameter in loop.backend.parameters)
    checkpointing = " with gradient checkpointing" if train.gradient_checkpointing else ""
    console.say(
        f"Training {parameters:,} parameters for {loop.schedule.steps:,} steps of {train.batch_tokens:,} tokens, "
        f"in {train.precision} on {hardware['ranks']} x {hardware['device']} ({hardware['back end']}), "
        f"in micro-batches of {train.micro_batch_tokens:,}{checkpointing}"
    )


def _open_record(loop: Loop, checkpoint: Checkpoint | None) -> None:
    """The first changes to what the run's folder holds, made only now that nothing has been refused."""
    recipe, out = loop.recipe, Path(loop.recipe.out)
    with loop.ranks.together(f"writing to {out}"):
        if loop.ranks.main:
            loop.info["wandb_id"] = run_folder.wandb_id(recipe, checkpoint)
            ownership.Export(out / "model").adopt()
            resume.clear_the_way(recipe, checkpoint)
            loop.checkpoints.prune(recipe.checkpoint, loop.branch_step)  # a kill may have come just after a save
            ownership.remove(out / "summary.json")
            run_folder.write_recipe(recipe)
            group = f"{recipe.task}-{loop.info['fingerprints']['data'][:8]}"
            origin = checkpoint.run if checkpoint else None
            loop.logbook = Logbook(recipe, loop.info["wandb_id"], group, loop.step, origin)


def _run(loop: Loop, checkpoint: Checkpoint | None) -> None:
    task, out, first = loop.task, Path(loop.recipe.out), loop.step
    try:
        with loop.shrinker.noting():
            undisturbed = loop.run()
        val = loop.validations.at(loop.step)
        if undisturbed and not val:
            val = loop.validate()
    except Exception:
        if loop.logbook:
            loop.logbook.close({}, failed=True)
        raise
    finished = loop.step >= loop.schedule.steps
    summary = {
        "step": loop.step,
        "steps": loop.schedule.steps,
        "finished": finished,
        "val": val,
        "val_at_start": loop.validations.start,
        "health": loop.trends.summary(),
    }
    with loop.ranks.together(f"writing the results to {out}"):
        if loop.logbook:
            if finished:
                saved_now = Checkpoint(loop.checkpoints.path(loop.step))
                last = checkpoint if checkpoint and loop.step == first else saved_now
                write_export(task, last, out / "model", val, WAY_OUT)
            ownership.rewrite_json(out / "summary.json", summary)
            if loop.shrinker.has_shrunk:
                run_folder.write_recipe(loop.recipe)
            if undisturbed:  # after a signal, the launcher allows only seconds
                run_folder.draw_curves(out)
            loop.logbook.close(summary)  # last, so that an outage of wandb holds nothing up
    console.say(f"\n{loop.trends.report()}\n")
    _conclude(task, summary)


def _conclude(task: Task, summary: dict[str, Any]) -> None:
    out = Path(task.recipe.out)
    task.report(summary["val"], summary["val_at_start"] if summary["val"] else {})
    if summary["finished"]:
        console.say(f"\nThe model is in {out / 'model'}, and the curves are in {out / 'curves.png'}. To use it:\n")
        console.say(task.usage(out / "model"))
    else:
        as_asked = summary["step"] >= (task.recipe.train.stop_at or summary["steps"])
        again = "without train.stop_at" if as_asked else "again"
        console.say(f"Saved at step {summary['step']} of {summary['steps']}. To go on, run the same command {again}")
