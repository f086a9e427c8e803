"""The monitor for anyone's own PyTorch loop. It needs only torch and numpy."""

import time
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from stillhouse.health import gradients, step_files
from stillhouse.health.trends import Trends

COLUMNS = (*step_files.FIRST_COLUMNS, "loss_window_pct")
REPORTED = ("step", "loss_ema", *gradients.METRICS)


class TrainMonitor:
    """Call `step` between `backward()` and `zero_grad()`; with a GradScaler, after `unscale_()`."""

    def __init__(
        self,
        log_every: int = 50,
        ema_alpha: float = 0.05,
        window: int = 100,
        warmup_steps: int = 5,
        csv_path: str | Path | None = "monitor_log.csv",
    ) -> None:
        if log_every < 1 or window < 1 or not 0 < ema_alpha <= 1:
            raise ValueError("log_every and window must be at least 1, and ema_alpha above 0 and at most 1")
        self.log_every = log_every
        self.csv_path = None if csv_path is None else Path(csv_path).expanduser()
        self._trends = Trends(ema_alpha, window, warmup_steps)
        self._row: dict[str, float] = {}
        self._warned = self._file_is_ready = False
        self._clock = time.perf_counter()

    def step(self, loss: Tensor | float, model: nn.Module, step: int) -> None:
        row = {
            "step": int(step),
            "loss": float(loss.detach() if isinstance(loss, Tensor) else loss),
            **self._gradient_metrics(model),
        }
        row["step_ms"] = 1000 * (time.perf_counter() - self._clock)
        self._clock = time.perf_counter()
        row |= self._trends.add(row)
        if self.csv_path:
            if not self._file_is_ready:  # not in __init__: `load_state_dict` decides how much of the file stays
                self.csv_path.parent.mkdir(parents=True, exist_ok=True)
                last_step = self._row.get("step", -1)
                step_files.cut_after(self.csv_path, last_step, step_files.csv_parser(COLUMNS))
                self._file_is_ready = True
            step_files.append_csv(self.csv_path, COLUMNS, [row])
        self._row = row
        if step % self.log_every == 0:
            shown = "  ".join(f"{name} {row[name]:.4g}" for name in COLUMNS[1:] if name in row)
            print(f"step {step}  {shown}")

    def _gradient_metrics(self, model: nn.Module) -> dict[str, float]:
        found = [parameter.grad for parameter in model.parameters() if parameter.grad is not None and parameter.numel()]
        if found:
            sums = gradients.GradientSums(layers=1)
            for gradient in found:
                sums.add(0, gradient)
            return gradients.metrics(sums.table().cpu())
        if not self._warned:
            self._warned = True
            warnings.warn(
                "the model has no gradients; call TrainMonitor.step between backward() and zero_grad()", stacklevel=3
            )
        return {}

    def end_epoch(self, epoch: int, step: int) -> None:
        print(self._trends.end_epoch(epoch, step))

    def summary(self) -> dict[str, float | str | None]:
        """Prints the final report, and returns its metrics."""
        print(self._trends.report())
        return self._trends.summary()

    def get_metrics(self) -> dict[str, float | None]:
        """The last step's metrics, with None for any that it did not have."""
        return {name: self._row.get(name) for name in REPORTED}

    def state_dict(self) -> dict[str, Any]:
        return {"trends": self._trends.state_dict(), "row": dict(self._row), "warned": self._warned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trends.load_state_dict(state["trends"])
        self._row, self._warned = dict(state["row"]), state["warned"]
        self._file_is_ready = False
        self._clock = time.perf_counter()
