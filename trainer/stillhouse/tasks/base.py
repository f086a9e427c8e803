"""The contract between a task and the rest: the stages, the memory estimate, the loop and the export."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from stillhouse import console
from stillhouse.corpus.examples import Corpus, Example, Examples
from stillhouse.corpus.sampler import Sampler, Share, shares
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.models import footprint, loading
from stillhouse.models.footprint import Footprint
from stillhouse.models.kernels.collated import Sizes
from stillhouse.models.public_names import public_name, with_public_names
from stillhouse.node.student_file import StudentFile
from stillhouse.recipe import schema
from stillhouse.stages.answers import Exam
from stillhouse.stages.first_model import check_ids
from stillhouse.stages.prepared import Prepared
from stillhouse.tasks import student
from stillhouse.tasks.inputs import Inputs
from stillhouse.tasks.main_metric import MainMetric

# Runs the module over some examples, on all ranks together, and gives each one's summed metrics: [examples, K].
Measure = Callable[[Examples], Tensor]
Metrics = dict[str, Any]  # numbers by name, and groups of them such as `probes`


class Output(NamedTuple):
    """What `module(batch, grad_scale)` returns, for a batch from `Task.collate`.

    The loss will be multiplied by `grad_scale` before its backward pass.
    """

    loss: Tensor  # the weighted sum, in fp32
    metrics: Tensor  # [N, K], weighted, one row per trained token, with its loss first; padding may follow
    counts: list[int]  # how many of those rows each example has

    def per_example(self) -> Tensor:
        """[examples, K], in float64 on the CPU."""
        metrics = self.metrics.detach().cpu().double()[: sum(self.counts)]
        return torch.stack([rows.sum(0) for rows in metrics.split(self.counts)])


@dataclass(frozen=True)
class StageCost:
    """Bytes, for `plan`."""

    name: str
    device: float
    host: float
    disk: float


class Task(ABC):
    """A subclass must define `build` and `export`. The other defaults suit a language model with one loss.

    Training calls the methods in the order in which they stand here. An export calls only `build`, `export` and
    `model_card`, on a task that is made from the inputs that a checkpoint has kept.
    """

    Recipe: ClassVar[type[schema.Recipe]] = schema.Recipe  # the task's keys, defaults and kind of data
    metric_names: tuple[str, ...] = ("loss",)  # of the columns of `Output.metrics` in a validation
    higher_is_better: ClassVar[tuple[str, ...]] = ()  # of the validation's metrics
    main_metrics: ClassVar[tuple[MainMetric, ...]] = ()  # the first that a validation has takes the place of its loss
    fits_its_start: ClassVar[bool] = False  # whether `initialise` reads the training examples, and so makes a model

    corpus: Corpus
    validation_set: Examples  # a run may replace it with a sample of itself
    trained_on: Examples | None = None  # the training examples without their targets, if they are at hand
    exam: Exam | None = None
    module: nn.Module
    phase = 0  # `before_step` raises it when the loss gains a term; stability and time left are then judged afresh
    padded = False  # whether a micro-batch costs its longest example times their number

    @classmethod
    def gather_inputs(cls, prepared: Prepared) -> Inputs:
        """All that `build` and `export` need, but for the pretrained weights."""
        return Inputs(prepared.tokenizer, prepared.tokenizer_fingerprint, prepared.vocabulary)

    @classmethod  # noqa: B027 (optional)
    def check_saved(cls, inputs: Inputs, path: Path) -> None:
        """Refuses inputs from a checkpoint's file that `gather_inputs` cannot have made."""

    def __init__(self, recipe: schema.Recipe, inputs: Inputs, device: torch.device) -> None:
        self.inputs, self.device, self.tokenizer = inputs, device, inputs.tokenizer
        self.config = student.student_config(recipe, inputs.tokenizer, inputs.vocabulary)
        defaults = self.fitted_defaults(recipe)
        self.recipe = recipe.updated({key: value for key, value in defaults.items() if not recipe.given(key)})
        longest = min(self.recipe.data.max_len, loading.context_length(self.config) or math.inf)
        self.sizes = Sizes(device.type != "cpu", longest, self.recipe.train.batch_tokens)
        self.found: dict[str, object] = {}  # what `run_stages` chose for keys that are `auto`, for the run's record
        self.lr_scales: dict[str, float] = {}  # multiply the learning rate, by the beginning of a parameter's name

    def fitted_defaults(self, recipe: schema.Recipe) -> dict[str, object]:
        """The defaults that depend on `config` or `inputs`. A step holds the longest example."""
        return {"train.batch_tokens": max(recipe.train.batch_tokens, recipe.data.max_len)}

    def read(self, prepared: Prepared) -> Corpus:
        """The examples as `module` takes them. Refuses those that the model cannot read."""
        check_ids(prepared.corpus, self.config, "the model")
        return prepared.corpus

    def mix(self) -> list[Share]:
        """The parts of `corpus` that are trained on, and how much of each."""
        return shares(self.corpus, [source.weight for source in self.recipe.data.sources])

    def sampler(self) -> Sampler:
        """At the run's first step."""
        return Sampler(self.mix(), self.recipe.train.batch_tokens, self.recipe.seed, self.recipe.train.epochs)

    def loss_settings(self) -> list[object]:
        """Whatever decides a validation's loss, beside the examples and the weights."""
        others = {*schema.Recipe.model_fields, *self.recipe.foreign_sections}
        return [self.recipe.task, self.recipe.model_dump(mode="json", exclude=others)]

    def footprint(self, dtype: torch.dtype, autocast: bool) -> Footprint:
        """What the module will take in memory. Without `autocast`, the back end casts all of it to `dtype`."""
        return footprint.measure(self.config, self.recipe.model, dtype, True, self.recipe.trains_student, autocast)

    def stage_costs(self, tokens: int, model: Footprint) -> list[StageCost]:
        """What the stages in `run_stages` will take, for a corpus of so many tokens."""
        return []

    @abstractmethod
    def build(self) -> None:
        """Makes `module`, on the CPU, with its first weights. `Output` says what it must return."""

    def set_up(self) -> None:  # noqa: B027 (optional)
        """Proves that the module can be trained, and chooses how it runs. An export skips it."""

    def recompute_activations(self) -> None:
        """Turns gradient checkpointing on. This may also come in the middle of a run."""
        raise UserError(f"{self.recipe.task} has no gradient checkpointing; set train.gradient_checkpointing=false")

    def run_stages(self, prepared: Prepared, ranks: Ranks) -> None:  # noqa: B027 (optional)
        """Runs the task's own stages, on all ranks."""

    def initialise(self, ranks: Ranks, dtype: torch.dtype) -> None:  # noqa: B027 (optional)
        """Fits whatever a fresh run starts from. The back end will hold the trained weights in `dtype`."""

    def collate(self, examples: list[Example]) -> Any:
        """A micro-batch as `module` takes it, made on the host. Its tensors are then moved to the device.

        It may be called a step early, so it depends on the examples alone.
        By default it is the list of examples, which stays on the host.
        """
        return examples

    def before_step(self, step: int, steps: int) -> None:  # noqa: B027 (optional)
        """`step` counts from 1 to `steps`."""

    def state_dict(self) -> dict[str, Any]:
        """Whatever else a resume must restore, as tensors and plain values. Rank 0's is saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027 (optional)
        pass

    def validate(self, measure: Measure, ranks: Ranks, thorough: bool = False) -> Metrics:
        """`loss` is among the metrics, unless the validation set is empty."""
        if not self.validation_set:
            return {}
        means = measure(self.validation_set).sum(0) / self.validation_weight()
        return dict(zip(self.metric_names, means.tolist(), strict=True))

    def examine(self, ranks: Ranks) -> Metrics:
        """Metrics that take too long for every validation. They join those of the start, the end and `eval`."""
        return {}

    def scored(self) -> list[Examples]:
        """What each validation reads, beside any probes. The main metric is of the first."""
        return [self.validation_set]

    def validation_weight(self) -> float:
        return math.fsum(map(self.validation_set.weight, range(len(self.validation_set))))

    @classmethod
    def main_metric(cls, val: Metrics) -> MainMetric:
        return next((metric for metric in cls.main_metrics if metric.value(val) is not None), MainMetric())

    def has_regressed(self, start: float, best: float, last: float) -> bool:
        """Whether to export the best step in place of the last. These are the main metric's costs."""
        return last - best > (start - best) / 2

    def draw(self, path: Path) -> Metrics:
        """After `eval`, writes a PNG of the model at work, if the task has one. Returns what it measured on that."""
        return {}

    def report(self, val: Metrics, start: Metrics) -> None:
        """Prints a validation beside the one before the first step."""
        beside = self.main_metric(val).beside
        names = [name for name, value in val.items() if not isinstance(value, dict | list) and name not in beside]
        rows = [[label, *map(found.get, names)] for label, found in (("start", start), ("trained", val)) if found]
        if names:
            console.table(["validation", *names], rows)

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Writes `module`, which has the trained fp32 weights, into an empty folder."""

    def for_comfyui(self, dtype: torch.dtype) -> StudentFile:
        """The same as the one file that the node loads."""
        raise UserError(f"--comfyui is for a text encoder, and this run's task is {self.recipe.task}")

    def other_uses(self, run: Path) -> str:
        """The last of a finished run's lines."""
        return ""

    def usage(self, folder: Path) -> str:
        """Python that loads and uses the export."""
        return f"# The files are in {folder}"

    def figures(self, val: Metrics) -> dict[str, float]:
        """For the model card."""
        return {f"Validation {name}": value for name, value in val.items() if isinstance(value, float)}

    def model_card(self, step: int, val: Metrics) -> str:
        recipe = self.recipe
        sources = [Path(source.path).name for source in recipe.data.sources]
        if recipe.teacher.cache and not sources:
            sources = ["that of the teacher's cache"]
        elif recipe.has_bundled_prompts:
            sources.append("Stillhouse's model-written image prompts")
        facts = {
            "Task": recipe.task,
            "Started from": public_name(recipe.model.name or "random weights"),
            "Teacher": public_name(recipe.teacher.origin or ""),
            "Data": ", ".join(sources),
            "Steps": f"{step:,}",
        }
        facts |= {name: f"{value:.4g}" for name, value in self.figures(val).items()}
        listing = "".join(f"- {name}: {value}\n" for name, value in facts.items() if value)
        return (
            f"# {Path(recipe.out).resolve().name}\n\nTrained with Stillhouse.\n\n"
            f"{listing}\n```python\n{with_public_names(self.usage(Path('.')))}\n```\n"
        )


def open_task(kind: type[Task], prepared: Prepared, device: torch.device, inputs: Inputs | None = None) -> Task:
    """A task with its examples. `inputs` are those that a checkpoint has kept, if they are to be used."""
    task = kind(prepared.recipe, inputs or kind.gather_inputs(prepared), device)
    task.corpus = task.read(prepared)
    task.validation_set, task.exam = task.corpus.splits["val"], prepared.exam
    task.trained_on = prepared.without_targets().splits.get("train")
    return task
