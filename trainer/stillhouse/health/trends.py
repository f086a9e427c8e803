"""Running statistics of a run, in bounded memory: the smoothed loss, the metrics' spread, and stability verdicts."""

import copy
import math
from dataclasses import asdict, dataclass, field

import numpy as np

MOST_SAMPLES = 4096
# A coefficient of variation below the first limit is "stable", below the second "moderate", and otherwise "unstable".
GRAD_NORM_LIMITS, LOSS_LIMITS = (0.3, 0.6), (0.02, 0.05)


@dataclass
class RunningStatistics:
    """Running statistics of one metric.

    The mean, standard deviation and extremes are exact. Percentiles are exact up to MOST_SAMPLES values, and beyond
    that come from every `stride`-th value.
    """

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # the sum of squared deviations from the mean
    least: float = math.inf
    most: float = -math.inf
    stride: int = 1
    sample: list[float] = field(default_factory=list)

    def add(self, value: float) -> None:
        if not math.isfinite(value):
            return
        if self.count % self.stride == 0:
            self.sample.append(value)
            if len(self.sample) > MOST_SAMPLES:
                self.sample, self.stride = self.sample[::2], self.stride * 2
        self.count += 1
        offset = value - self.mean
        self.mean += offset / self.count
        self.squares += offset * (value - self.mean)
        self.least, self.most = min(self.least, value), max(self.most, value)

    @property
    def cv(self) -> float | None:
        return math.sqrt(self.squares / self.count) / (self.mean or 1) if self.count else None

    def describe(self, name: str, *wanted: str) -> dict[str, float | None]:
        if not self.count:
            return {f"{name}_{statistic}": None for statistic in wanted}
        median, p99 = np.percentile(self.sample, [50, 99]).tolist()
        found = {
            "mean": self.mean,
            "std": math.sqrt(self.squares / self.count),
            "min": self.least,
            "max": self.most,
            "median": median,
            "p99": p99,
        }
        return {f"{name}_{statistic}": found[statistic] for statistic in wanted}


@dataclass
class Trends:
    ema_alpha: float = 0.05
    window: int = 100
    warmup_steps: int = 5
    steps: int = 0
    first_loss: float | None = None
    last_loss: float | None = None
    baseline: float | None = None  # the smoothed loss at the end of the warm-up
    recent: list[float] = field(default_factory=list)  # the smoothed loss over the window
    totals: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("tokens", "clipped", "skipped"), 0))
    epoch: list[float] = field(default_factory=lambda: [0, 0.0, 0.0])  # finite steps, sum of losses, sum of norms
    spreads: dict[str, RunningStatistics] = field(
        default_factory=lambda: {name: RunningStatistics() for name in ("grad_norm", "grad_dead_pct", "step_ms")}
    )

    # In a new phase the loss has other terms, so it and the gradient norm jump. Each phase is judged by itself.
    phase: float = 0
    steps_before_phase: int = 0
    earlier_cvs: list[float | None] = field(default_factory=lambda: [None, None])

    def add(self, row: dict[str, float]) -> dict[str, float]:
        """Takes a step's metrics and returns those that follow from them. NaN and inf leave the trends as they are."""
        if row.get("phase", 0) != self.phase:
            self._begin_phase(row.get("phase", 0))
        self.steps += 1
        loss, norm = row["loss"], row.get("grad_norm", math.nan)
        if math.isfinite(loss):
            ema = self._smooth(loss)
            if self.first_loss is None:
                self.first_loss = loss
            self.last_loss = loss
            if self.baseline is None and self.steps >= self.warmup_steps:
                self.baseline = ema
            count, loss_sum, norm_sum = self.epoch
            finite_norm = norm if math.isfinite(norm) else 0
            self.epoch = [count + 1, loss_sum + loss, norm_sum + finite_norm]
        for name, spread in self.spreads.items():
            if name == "step_ms" or math.isfinite(norm):
                spread.add(row[name.removeprefix("phase_")])
        for name in self.totals:
            self.totals[name] += row.get(name, 0)
        first, last = (self.recent[0], self.recent[-1]) if self.recent else (math.nan, math.nan)
        return {"loss_ema": last, "loss_delta_pct": _fall(self.baseline, last), "loss_window_pct": _fall(first, last)}

    def _begin_phase(self, phase: float) -> None:
        self.earlier_cvs = self._trend_cvs()
        self.phase, self.recent = phase, []
        self.steps_before_phase, self.spreads["phase_grad_norm"] = self.steps, RunningStatistics()

    def _smooth(self, loss: float) -> float:
        """A new phase begins with the plain mean, and its window opens once that has settled."""
        share = max(self.ema_alpha, 1 / (self.steps - self.steps_before_phase)) if self.phase else self.ema_alpha
        ema = self.recent[-1] + share * (loss - self.recent[-1]) if self.recent else loss
        self.recent = [ema] if share > self.ema_alpha else [*self.recent, ema][-self.window :]
        return ema

    def _trend_cvs(self) -> list[float | None]:
        """Of the loss and of the gradient norm, each in its worst phase."""
        norm = self.spreads.get("phase_grad_norm", self.spreads["grad_norm"])
        series = (_cv(self.recent), self.recent), (norm.cv, norm.sample)
        return [
            earlier if cv is None else max(cv * _spread_about_a_fall(values), earlier or 0)
            for (cv, values), earlier in zip(series, self.earlier_cvs, strict=True)
        ]

    def end_epoch(self, epoch: int, step: int) -> str:
        count, loss, norm = self.epoch
        self.epoch = [0, 0.0, 0.0]
        means = f": mean loss {loss / count:.4g}, mean gradient norm {norm / count:.3g}" if count else ""
        return f"Epoch {epoch} ended at step {step}{means}"

    def summary(self) -> dict[str, float | str | None]:
        norm, time = self.spreads["grad_norm"], self.spreads["step_ms"]
        loss_trend_cv, norm_trend_cv = self._trend_cvs()
        return {
            "steps": self.steps,
            "start_loss": self.first_loss,
            "final_loss": self.last_loss,
            "loss_ema": self.recent[-1] if self.recent else None,
            "loss_cv": _cv(self.recent),
            "loss_trend_cv": loss_trend_cv,
            "loss_verdict": _verdict(loss_trend_cv, LOSS_LIMITS),
            **norm.describe("grad_norm", "mean", "std", "median", "min", "max"),
            "grad_norm_cv": norm.cv,
            "grad_norm_trend_cv": norm_trend_cv,
            "grad_norm_verdict": _verdict(norm_trend_cv, GRAD_NORM_LIMITS),
            **self.spreads["grad_dead_pct"].describe("grad_dead_pct", "mean", "max"),
            **time.describe("step_ms", "mean", "p99"),
            "tokens_per_s": 1000 * self.totals["tokens"] / (time.mean * time.count) if time.mean else None,
            **self.totals,
        }

    def report(self) -> str:
        shown = {name: _shown(value) for name, value in self.summary().items()}
        return (
            "training loss  {start_loss} at the start, {final_loss} at the end (smoothed {loss_ema}): "
            "{loss_verdict} (CV {loss_trend_cv} about its trend)\n"
            "gradient norm  mean {grad_norm_mean}, deviation {grad_norm_std}, median {grad_norm_median}, "
            "from {grad_norm_min} to {grad_norm_max}: {grad_norm_verdict} (CV {grad_norm_trend_cv} about its trend)\n"
            "dead share     mean {grad_dead_pct_mean}%, maximum {grad_dead_pct_max}%\n"
            "step time      mean {step_ms_mean} ms, p99 {step_ms_p99} ms"
        ).format(**shown)

    def state_dict(self) -> dict[str, object]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, object]) -> None:
        vars(self).update(copy.deepcopy(state))
        self.spreads = {name: RunningStatistics(**spread) for name, spread in vars(self)["spreads"].items()}


def _shown(value: float | str | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _fall(before: float | None, now: float) -> float:
    """The decrease from `before` to `now`, in percent."""
    return 100 * (before - now) / abs(before) if before else 0.0


def _cv(values: list[float]) -> float | None:
    return float(np.std(values) / (abs(np.mean(values)) or 1)) if values else None


def _spread_about_a_fall(values: list[float]) -> float:
    """The share of the standard deviation that is left about the closest curve that never rises (isotonic regression).

    So a steady fall leaves none, and a rise leaves all of it.
    """
    levels: list[tuple[float, int]] = []  # the curve's flat stretches, by their mean and length
    for value in values:
        mean, length = value, 1
        while levels and levels[-1][0] < mean:
            earlier, count = levels.pop()
            mean, length = (earlier * count + mean * length) / (count + length), count + length
        levels.append((mean, length))
    trend = np.repeat([mean for mean, _ in levels], [length for _, length in levels])
    return float(np.std(values - trend) / np.std(values)) if np.ptp(values) else 1.0


def _verdict(variation: float | None, limits: tuple[float, float]) -> str | None:
    if variation is None:
        return None
    stable_below, moderate_below = limits
    if variation < stable_below:
        return "stable"
    return "moderate" if variation < moderate_below else "unstable"
