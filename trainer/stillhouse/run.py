"""`train`: the missing stages, the loop, and the export."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from accelerate.utils import set_seed
from filelock import Timeout

from stillhouse import console, memory, resume, shrinking, storage
from stillhouse.corpus.sampler import Sampler
from stillhouse.engine import changes, generators, launch_config
from stillhouse.engine.checkpoints import Checkpoint
from stillhouse.engine.optimizers import make_optimizers
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.schedule import Schedule
from stillhouse.engine.settings import make_backend, settle_device, use_threads
from stillhouse.errors import UserError
from stillhouse.health.curves import plot, read_curves
from stillhouse.health.logbook import Logbook
from stillhouse.loop import Loop
from stillhouse.recipe import Recipe
from stillhouse.recipe_file import dump_recipe
from stillhouse.results import write_export
from stillhouse.shrinking import Shrinker
from stillhouse.tasks import make_task
from stillhouse.tasks.base import Task


def train(recipe: Recipe) -> None:
    if os.environ.get("WANDB_SWEEP_ID"):  # a sweep's trials all get the same recipe
        recipe.out = str(Path(recipe.out, os.environ.get("WANDB_RUN_ID", "")))
    if recipe.checkpoint.every is None:
        recipe.checkpoint.every = recipe.train.eval_every
    launch_config.check_deepspeed(recipe)
    recipe.set("train.precision", launch_config.launch_precision(recipe) or "auto")
    ranks = Ranks()
    task = make_task(recipe, ranks.device)
    use_threads(recipe.train.threads)
    with _holding(recipe, ranks), shrinking.advice(recipe):
        candidates = resume.find_candidates(recipe, ranks)
        resume.refuse_early(recipe, candidates)
        fingerprints = {"data": task.corpus.fingerprint, "model": task.model_fingerprint}
        _fit_batch(recipe)
        sampler = Sampler(task.mix(), recipe.train.batch_tokens, recipe.seed, recipe.train.epochs)
        schedule = Schedule.of(recipe.optim, resume.count_steps(recipe, sampler, fingerprints, candidates))
        checkpoint = resume.choose(recipe, fingerprints, schedule, candidates)
        if ranks.gather(resume.is_finished(recipe, schedule, checkpoint))[0]:
            console.say(f"{recipe.out} is finished, so there is nothing to train")
            _conclude(task, storage.read_json(Path(recipe.out, "summary.json")))
            return

        hardware = changes.hardware(ranks)
        shrinker = Shrinker(task, ranks, hardware)
        settle_device(recipe, ranks, hardware, checkpoint)
        memory.settle(task, ranks)
        shrinker.read_notes()
        info = {
            "fingerprints": fingerprints,
            "hardware": hardware,
            "shares": [share.tokens for share in sampler.mix],
            "directory": str(Path.cwd()),
        }
        loop = _assemble(task, ranks, sampler, schedule, shrinker, info, checkpoint)
        _open_record(loop, checkpoint)
        with shrinker.noting(), closing(loop.backend):
            _run(loop, checkpoint)


@contextmanager
def _holding(recipe: Recipe, ranks: Ranks) -> Iterator[None]:
    """Holds the run's folder against other jobs. The system lets go of it when this one dies."""
    out = Path(recipe.out)
    for folder in (out, Path(recipe.cache_dir)):
        ranks.check_shared(folder)
    with ExitStack() as held:
        with ranks.together(f"opening {out}"):
            try:
                if ranks.main:
                    held.enter_context(storage.lock(out / "run").acquire(timeout=0))
            except Timeout:
                raise UserError(
                    f"another job is running in {out}; wait for it, or set `out` to another folder"
                ) from None
            except (NotADirectoryError, FileExistsError, PermissionError) as error:
                raise UserError(f"out: cannot make the folder {out}: {error.strerror}") from None
        yield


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
            loop.info["wandb_id"] = _wandb_id(recipe, checkpoint)
            if checkpoint:
                resume.clear_the_way(recipe, checkpoint)
            storage.remove(out / "summary.json")
            _write_recipe(recipe)
            storage.write_json(out / "wandb" / "id.json", loop.info["wandb_id"])
            group = f"{recipe.task}-{loop.info['fingerprints']['data'][:8]}"
            loop.logbook = Logbook(
                recipe, loop.info["wandb_id"], group, loop.step, checkpoint.run if checkpoint else None
            )


def _write_recipe(recipe: Recipe) -> None:
    with storage.atomic(Path(recipe.out, "recipe.yaml")) as draft:
        draft.write_text(dump_recipe(recipe), "utf-8")


def _wandb_id(recipe: Recipe, checkpoint: Checkpoint | None) -> str:
    out = Path(recipe.out)
    if checkpoint and checkpoint.run == out.resolve():
        return checkpoint.info["wandb_id"]
    with suppress(OSError):  # the same run, killed before its first checkpoint
        if (out / "recipe.yaml").read_text("utf-8") == dump_recipe(recipe):
            return storage.read_json(out / "wandb" / "id.json")
    return os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:8]


def _run(loop: Loop, checkpoint: Checkpoint | None) -> None:
    task, out, first = loop.task, Path(loop.recipe.out), loop.step
    try:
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
                write_export(task, checkpoint if checkpoint and loop.step == first else saved_now, out / "model", val)
            storage.write_json(out / "summary.json", summary)
            _write_recipe(loop.recipe)  # the micro-batch may have shrunk
            if undisturbed:  # after a signal, the launcher allows only seconds
                plot({out.resolve().name: read_curves(out)}, out / "curves.png")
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
