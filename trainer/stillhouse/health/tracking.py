"""One wandb run per training run. Whatever goes wrong in wandb, training goes on."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from stillhouse import console
from stillhouse.errors import first_line
from stillhouse.recipe.schema import Recipe, flatten

if TYPE_CHECKING:
    from accelerate.tracking import WandBTracker
    from wandb import Run

INIT_SECONDS, FINISH_SECONDS = 30, 60


def choose_mode(wanted: str) -> str:
    """Resolves "auto". It is online only if the user is logged in, because wandb would otherwise prompt for a login."""
    if wanted != "auto":
        return wanted
    import wandb
    from wandb.sdk.lib.wbauth import read_netrc_auth

    stored = Path(os.environ.get("WANDB_CONFIG_DIR", "~/.config/wandb"), "settings").expanduser()
    settings = wandb.Settings(silent=True, settings_system=str(stored))
    settings.update_from_system_settings()  # what `wandb login --host` and `wandb offline` stored
    settings.update_from_env_vars(dict(os.environ))
    if settings.mode in ("offline", "dryrun", "disabled"):
        return "disabled" if settings.mode == "disabled" else "offline"
    logged_in = settings.api_key or settings.identity_token_file or read_netrc_auth(host=settings.base_url)
    return "online" if logged_in else "offline"


def callers_run_id() -> str | None:
    """Of the wandb run that the program around us has begun, if any."""
    run = getattr(sys.modules.get("wandb"), "run", None)
    return run.id if run else None


def _as_logged(value: object) -> object:
    """A list is a table, whose first row has the names of its columns."""
    import wandb

    return wandb.Table(columns=value[0], data=value[1:]) if isinstance(value, list) else value


class Tracking:
    def __init__(self, recipe: Recipe, run_id: str, group: str) -> None:
        self._tracker: WandBTracker | None = None
        mode, settings, folder = "disabled", recipe.log.wandb, Path(recipe.out).resolve()
        with self._harmless("reading its settings"):
            mode = choose_mode(settings.mode)
        options = {
            "id": run_id,
            "dir": str(folder),
            "name": settings.name or folder.name,
            "entity": settings.entity,
            "group": settings.group or group,
            "tags": [recipe.task, *settings.tags],
            "config": recipe.flat(),
            "allow_val_change": True,
        }
        modes_to_try = {"online": ("online", "offline"), "offline": ("offline",), "disabled": ()}
        for attempt in modes_to_try[mode]:
            with self._harmless(f"starting {attempt}"):
                run = self._start(settings.project, attempt, options)
                upload = f"offline; to upload, run `wandb login` and `wandb sync {recipe.out}/wandb/offline-run-*`"
                console.say(f"wandb: {run.url if attempt == 'online' else upload}")
                break

    def _start(self, project: str, mode: str, options: Mapping[str, object]) -> Run:
        if mode == "offline":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_DISABLE_WEAVE", "true")  # or it advertises that, once a server has been asked
        import wandb
        from accelerate.tracking import WandBTracker

        quiet = wandb.Settings(
            silent=True,
            console="off",
            init_timeout=INIT_SECONDS,
            finish_timeout=FINISH_SECONDS,
            finish_timeout_raises=True,
            reinit="create_new",  # or wandb would hand us the run of the program that calls `stillhouse.train`
        )
        self._tracker = WandBTracker(project, mode=mode, resume="allow", settings=quiet, **options)
        self._tracker.start()
        # Rows carry their own step, because with its built-in step wandb would drop the rows that a resume logs again.
        self._tracker.run.define_metric("*", step_metric="step")
        return self._tracker.run

    @contextmanager
    def _harmless(self, doing: str) -> Iterator[None]:
        """Turns any error into a warning, and stops using wandb."""
        try:
            yield
        except Exception as error:
            self._tracker = None
            console.warn(
                f"wandb failed while {doing}: {first_line(error)}. The run is not affected, and log.jsonl has every row"
            )

    def log(self, row: Mapping[str, object]) -> None:
        if self._tracker:
            with self._harmless("logging"):
                self._tracker.log({name: _as_logged(value) for name, value in row.items()})

    def finish(self, summary: dict[str, object], outcome: str, failed: bool) -> bool:
        """`outcome` becomes the run's notes, which head its page. Returns whether wandb has every row."""
        if self._tracker:
            with self._harmless("finishing"):
                self._tracker.run.notes = outcome
                flat = flatten(summary, separator="/")
                self._tracker.run.summary.update({name: x for name, x in flat.items() if not isinstance(x, list)})
                self._tracker.run.finish(exit_code=int(failed))
        return bool(self._tracker)
