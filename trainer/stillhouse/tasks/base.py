"""What the loop asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stillhouse.corpus.examples import Corpus, Examples
from stillhouse.corpus.sampler import Share, shares
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.models import locate
from stillhouse.recipe import Recipe
from stillhouse.tasks.kept import Kept
from stillhouse.tasks.tokens import Tokens, open_tokenizer

# Runs the module over a split, on all ranks together, and gives each example's summed figures: [examples, K].
Measure = Callable[[Examples], Tensor]


class Output(NamedTuple):
    """What `module(examples, grad_scale)` returns.

    The loss will be multiplied by `grad_scale` before its backward pass.
    """

    loss: Tensor  # the weighted sum, in fp32
    figures: Tensor  # [N, K], weighted, one row per trained token, with its loss first
    counts: list[int]  # how many of those rows each example has

    def per_example(self) -> Tensor:
        """[examples, K], in float64 on the CPU."""
        return torch.stack([rows.sum(0) for rows in self.figures.detach().cpu().double().split(self.counts)])


def require_model(recipe: Recipe) -> None:
    if not (recipe.model.name or recipe.model.config):
        raise UserError(
            "model is missing; set model.name to a hub id or a folder, or model.config to start from random weights"
        )


class Task(ABC):
    """Nothing is read until it is asked for, so an export runs no stage that it does not need."""

    module: nn.Module
    padded = False  # whether a micro-batch costs its longest example times their number

    def __init__(self, recipe: Recipe, device: torch.device, kept: Kept | None = None) -> None:
        """`kept` takes the place of the inputs that a checkpoint has kept."""
        require_model(recipe)
        self.recipe, self.device, self.kept = recipe, device, kept
        # Gets the tokens and the student's config, and may refuse them before the teacher spends hours on them.
        self.before_teacher: Callable[[Tokens, Any], None] = lambda tokens, config: None
        self.lr_scales: dict[str, float] = {}

    @cached_property
    @abstractmethod
    def corpus(self) -> Corpus:
        """Runs the stages that are missing, and settles the recipe's keys that depend on them."""

    @cached_property
    @abstractmethod
    def config(self) -> Any:
        """The transformers config of the model that is trained."""

    @property
    def teacher_width(self) -> int:
        return 0

    @cached_property
    def own_tokenizer(self) -> Any:
        """The student's, if it has one."""
        model = self.recipe.model
        if model.name:
            locate.fetch_model(model, weights=False)
        return open_tokenizer(self.recipe, model)[0] if model.tokenizer or locate.find_tokenizer(model) else None

    @cached_property
    def model_fingerprint(self) -> str | None:
        return locate.weights_fingerprint(locate.fetch_model(self.recipe.model)) if self.recipe.model.name else None

    def require_same_model(self) -> None:
        """Refuses weights that were replaced after `model_fingerprint` was taken."""
        if self.recipe.model.name:
            locate.require_weights(locate.fetch_model(self.recipe.model), self.model_fingerprint)

    @abstractmethod
    def keep(self) -> Kept:
        """All that `build` and `export` need, but for the pretrained weights."""

    @cached_property
    def validation_set(self) -> Examples:
        """A run may replace it with a part of itself."""
        return self.corpus.splits["val"]

    def loss_settings(self) -> list[Any]:
        """Whatever decides a validation's loss, beside the examples and the weights."""
        return [self.recipe.task]

    def mix(self) -> list[Share]:
        return shares(self.corpus, [source.weight for source in self.recipe.data.sources])

    @abstractmethod
    def build(self) -> None:
        """Makes `module`, on the CPU, with its first weights."""

    @abstractmethod
    def get_ready(self, ranks: Ranks) -> None:
        """Settles how batches run. It comes after `build` and before `mix` or `validate`."""

    @abstractmethod
    def recompute_activations(self) -> None:
        """Turns gradient checkpointing on, in a run that has begun without it."""

    def initialise(self, ranks: Ranks) -> None:  # noqa: B027 (most tasks have nothing to do)
        """Fits whatever a fresh run starts from. A resume skips it."""

    @abstractmethod
    def validate(self, measure: Measure, ranks: Ranks, thorough: bool = False) -> dict[str, Any]:
        """Figures by name, `loss` among them unless the validation set is empty."""

    @abstractmethod
    def report(self, val: dict[str, Any], start: dict[str, Any]) -> None:
        """Prints a validation beside the one before the first step."""

    @abstractmethod
    def export(self, folder: Path) -> None: ...

    @abstractmethod
    def usage(self, folder: Path) -> str:
        """Python that loads and uses the export."""

    def model_card(self, step: int, val: dict[str, Any]) -> str:
        recipe = self.recipe
        facts = {
            "Task": recipe.task,
            "Started from": recipe.model.name or "random weights",
            "Teacher": recipe.teacher.name,
        }
        facts |= {"Data": ", ".join(Path(source.path).name for source in recipe.data.sources), "Steps": f"{step:,}"}
        facts |= {f"Validation {name}": f"{value:.4g}" for name, value in val.items() if isinstance(value, float)}
        listing = "".join(f"- {name}: {value}\n" for name, value in facts.items() if value)
        return (
            f"# {Path(recipe.out).resolve().name}\n\nTrained with Stillhouse.\n\n"
            f"{listing}\n```python\n{self.usage(Path('.'))}\n```\n"
        )
