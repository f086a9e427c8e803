"""The training loop. It knows no task and no back end."""

import math
import time
from dataclasses import asdict
from pathlib import Path

from stillhouse import console
from stillhouse.engine.backends.plain import Backend
from stillhouse.engine.checkpoints import Checkpoints, NamedStates, Stateful
from stillhouse.engine.meters import reset_peak_memory
from stillhouse.engine.run_info import RunInfo
from stillhouse.engine.signals import stop_requests
from stillhouse.errors import Failure
from stillhouse.health.guard import Guard
from stillhouse.health.logbook import Logbook
from stillhouse.health.trends import Trends
from stillhouse.recipe.schema import Recipe, flatten
from stillhouse.tasks.base import Metrics, Task
from stillhouse.training.fitting import Plan
from stillhouse.training.shrinking import Shrinker
from stillhouse.training.step import Stepper
from stillhouse.training.summary import Summary
from stillhouse.training.validation import Validations, validate

EPOCH_LINES = 3  # about how many epochs get a line


class Loop:
    def __init__(self, task: Task, backend: Backend, plan: Plan, shrinker: Shrinker) -> None:
        self.task, self.backend, self.plan, self.shrinker = task, backend, plan, shrinker
        self.recipe, self.schedule, self.info = task.recipe, plan.start.schedule, plan.info.copy()
        self.sampler = task.sampler()
        self._small_inputs = task.inputs.contents() if backend.ranks.main else {}
        self.ranks = backend.ranks
        self.step = 0
        self.trends, self.guard, self.validations = Trends(), Guard(self.recipe.guard), Validations()
        self.checkpoints = Checkpoints(Path(self.recipe.out))
        self.logbook: Logbook | None = None  # rank 0's
        self.parts: dict[str, Stateful] = {
            "sampler": self.sampler,
            "loss_scale": backend.loss_scale,
            "trends": self.trends,
            "guard": self.guard,
            "validations": self.validations,
            "task": task,
        }
        backend.accelerator.register_for_checkpointing(NamedStates(self.parts))
        self._saved_at = time.monotonic()
        self._non_finite_at_start = backend.count_non_finite()  # in unused rows of an embedding they do no harm

    def recorded_recipe(self) -> Recipe:
        """With all that has been found since it was resolved, and the micro-batch as it is now."""
        return self.recipe.updated(self.task.found | self.plan.found() | self.shrinker.micro_batch.as_keys())

    def run(self) -> bool:
        """Trains to the end or to `train.stop_at`, and saves there. Returns False if a signal cut that short."""
        train, stepper = self.recipe.train, Stepper(self.task, self.backend, self.guard, self.shrinker)
        last = min(self.schedule.steps, train.stop_at or self.schedule.steps)
        with stop_requests() as stop_requested, console.progress("training", last, self.step) as show:
            self._begin()
            reset_peak_memory(self.ranks.device)
            self.task.module.train()
            clock = time.perf_counter()
            while self.step < last:
                self.step += 1
                epoch = int(self.sampler.epoch)
                requests = {"stop": stop_requested, "save": self._time_to_save}
                self.task.before_step(self.step, self.schedule.steps)
                draws, upcoming = self.sampler.next_step(), self.sampler.upcoming() if self.step < last else []
                outcome = stepper.take(self.step, draws, self.schedule.lr(self.step), requests, upcoming)

                now = time.perf_counter()
                new_phase = self.task.phase != self.trends.phase
                row, clock = self._record(outcome.row, now - clock), now
                show(
                    self.step,
                    f"loss {row['loss_ema']:.4g}, gradient norm {row['grad_norm']:.3g}, "
                    f"{row['tokens_per_s']:,.0f} tokens/s",
                    new_pace=new_phase,
                )
                if int(self.sampler.epoch) > epoch:
                    self._end_epoch()

                self._require_an_update()

                paused = time.perf_counter()
                interrupted = outcome.stop and self.step < last
                if not interrupted and (self.step == self.schedule.steps or self._is_due(self.plan.eval_every)):
                    self._validate()
                if outcome.stop or self.step in (last, self.branch_step):
                    self._save(needed=True)
                elif outcome.save or self._is_due(self.recipe.checkpoint.every) or self._is_best():
                    self._save(needed=False)
                if interrupted:
                    return False
                clock += time.perf_counter() - paused
        self._require_an_update()  # a checkpoint may already be at the last step
        return True

    def _begin(self) -> None:
        # A signal leaves no time for its step's validation, so the resume makes up for it.
        is_due = self.step == 0 or self._is_due(self.plan.eval_every)
        is_missing = is_due and self.validations.last_step != self.step
        if is_missing:
            self._validate()
        # That step may turn out to be the best. So may a fitted start, or the step that a branch begins from.
        is_saved = self.ranks.gather(self.checkpoints.path(self.step).exists())[0]
        is_a_model = self.step > 0 or self.task.fits_its_start
        if is_a_model and (is_missing or not is_saved) and self._is_best():
            self._save(needed=True, again=is_saved)

    def summary(self, val: Metrics) -> Summary:
        return {
            "step": self.step,
            "steps": self.schedule.steps,
            "finished": self.step >= self.schedule.steps,
            "exported_step": None,
            "val": val,
            "val_at_start": self.validations.start,
            "val_at_end": val,
            "health": self.trends.summary(),
        }

    def _require_an_update(self) -> None:
        if self.step >= self.schedule.steps and self.trends.totals["skipped"] == self.trends.steps:
            raise Failure(
                f"all {self.step} steps were skipped, so the model is unchanged and was not exported; "
                "mend the examples that the warnings name, or set a wider train.precision"
            )

    def validate(self) -> Metrics:
        task, is_an_end = self.task, self.step in (0, self.schedule.steps)
        return self.shrinker.retrying(
            lambda: validate(task, self.ranks, self.backend.computing(), self.shrinker.micro_batch.tokens, is_an_end)
        )

    @property
    def branch_step(self) -> int | None:
        """Its checkpoint is kept, so that the finished run can be made longer."""
        return self.schedule.branch_step(bool(self.recipe.train.epochs))

    def _is_due(self, every: int | None) -> bool:
        return bool(every and self.step % every == 0)

    def _cost(self, val: Metrics) -> float:
        return self.task.main_metric(val).cost(val)

    def _best_saved(self) -> tuple[float, int]:
        """The cost and the step of the best checkpoint on this validation set. On every rank."""
        best = self.checkpoints.best() if self.ranks.main else None
        metric = self.task.main_metric(self.validations.last).key
        if best and best.info.get("val_set") == self.info["val_set"] and best.metric == metric:
            return self.ranks.gather((best.cost, best.step))[0]
        return self.ranks.gather((math.inf, self.step))[0]

    def _is_best(self) -> bool:
        """Whether this step was validated, and beats every checkpoint."""
        val = self.validations.at(self.step)
        return bool(val) and self._cost(val) < self._best_saved()[0]

    def _step_to_export(self) -> int:
        best, best_step = self._best_saved()
        start, last = self._cost(self.validations.start), self._cost(self.validations.at(self.step))
        # Without a start to measure from, as after a change of the validation set, any loss counts.
        is_worse = last > best and self.task.has_regressed(start if start < math.inf else best, best, last)
        return best_step if is_worse else self.step

    def _time_to_save(self) -> bool:
        minutes = self.recipe.checkpoint.minutes
        return bool(minutes and time.monotonic() - self._saved_at >= 60 * minutes)

    def _record(self, row: dict[str, float], seconds: float) -> dict[str, float]:
        row |= {"step_ms": 1000 * seconds, "tokens_per_s": row["tokens"] / seconds, "epoch": self.sampler.epoch}
        row |= {"phase": self.task.phase} if self.task.phase else {}
        row |= self.trends.add(row)
        if self.logbook:
            self.logbook.write(self.step, row)
        return row

    def _end_epoch(self) -> None:
        epoch = int(self.sampler.epoch)
        summary = self.trends.end_epoch(epoch, self.step)
        epochs = self.schedule.steps * epoch / self.step  # in the whole run; small data goes round hundreds of times
        if epoch % max(round(epochs / EPOCH_LINES), 1) == 0:
            console.say(summary)

    def _validate(self) -> None:
        val = self.validate()
        self.validations.add(self.step, val)
        if self.logbook and val:
            self.logbook.write(self.step, flatten(val, "val/", "/") | {"val_set": self.info["val_set"]})
        metric = self.task.main_metric(val)
        figures = {name: value for name, value in val.items() if isinstance(value, float) and name not in metric.beside}
        if (main := metric.value(val)) is not None:
            figures = {metric.key: main} | figures
        if shown := [f"{name} {value:.4g}" for name, value in figures.items()]:
            console.say(f"Validation at step {self.step}: {', '.join(shown[:4])}")

    def _save(self, needed: bool, again: bool = False) -> None:
        """Unless it is `needed`, nothing is saved during a run of skipped steps, which may be about to end the job."""
        if self.guard.memory.skips_in_a_row and not needed:
            return
        if self.backend.count_non_finite() > self._non_finite_at_start:
            raise Failure(f"step {self.step} left NaN or inf in the weights, so it was not saved; lower optim.lr")
        if self.logbook:
            self.logbook.sync()
        val = self.validations.at(self.step)
        facts: RunInfo = {
            "step": self.step,
            "schedule": asdict(self.schedule),
            "val_loss": val.get("loss"),
            "val_metric": self.task.main_metric(val).key,
            "val_cost": cost if (cost := self._cost(val)) < math.inf else None,
            "recipe": self.recorded_recipe().as_tree(),
        }
        if self.step == self.schedule.steps:
            facts["export_step"] = self._step_to_export()
        self.checkpoints.save(self.backend, facts | self.info, self._small_inputs, again)
        if self.ranks.main:
            self.checkpoints.prune(self.recipe.checkpoint, self.branch_step)
        self._saved_at = time.monotonic()
