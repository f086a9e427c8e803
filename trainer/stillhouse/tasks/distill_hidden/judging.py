"""An encoder's validation on each of its sets of prompts, and what the user is told of it."""

from typing import Any

from stillhouse.corpus.examples import Corpus, Examples
from stillhouse.targets.comfyui import COMFYUI
from stillhouse.targets.outputs import outputs_of
from stillhouse.tasks.base import Measure, Metrics
from stillhouse.tasks.distill_hidden import agreement, bundled_test, comfyui_test, coverage
from stillhouse.tasks.distill_hidden.agreement import TargetStatistics
from stillhouse.tasks.distill_hidden.downstream import verdict
from stillhouse.tasks.distill_hidden.positions import Template
from stillhouse.tasks.distill_hidden.recipe import DistillHiddenRecipe
from stillhouse.tasks.main_metric import BUNDLED, MainMetric

MAIN_METRICS = (
    MainMetric(f"{BUNDLED}/r2", "R² on the bundled test prompts", True),
    # Where most of what a pipeline reads is padding or a fixed instruction, `r2` says little of the prompt.
    MainMetric("prompt_r2", "R² of the prompts' tokens", True),
    MainMetric("r2", "R²", True),
)
HIGHER_IS_BETTER = (
    f"{BUNDLED}/r2",
    f"{COMFYUI}/r2",
    "r2",
    "cosine",
    "centred_cosine",
    "first_cosine",
    "prompt_r2",
    "padding_r2",
    "pooled_r2",
    "pooled_cosine",
)
LIKE_TRAINING = "prompts like the training ones"


class Tests:
    """The prompts that are scored beside the validation set: the bundled ones, and those that ComfyUI would give."""

    def __init__(self, corpus: Corpus, targets: dict[str, Any]) -> None:
        outputs, template = outputs_of(targets), Template(*targets["prompts"].get(COMFYUI, {}).get("template", ()))
        self._has_bundled = corpus.has_bundled_prompts
        self._bundled = bundled_test.BundledTest(corpus.splits["test"], outputs)
        self._in_comfyui = comfyui_test.ComfyuiTest(corpus.splits[COMFYUI], outputs, template)

    def around(self, validation_set: Examples) -> list[Examples]:
        """All that is scored. The main metric is of the first."""
        first = [self._bundled.prompts] if self._has_bundled else []
        return [*first, validation_set, self._in_comfyui.prompts]

    def validate(
        self, statistics: TargetStatistics, measure: Measure, thorough: bool, trained_on: Examples | None
    ) -> Metrics:
        """It leaves `statistics` as the validation set needs them."""
        statistics.template = self._in_comfyui.template
        in_comfyui = self._in_comfyui.validate(measure)
        statistics.template = self._bundled.template
        if thorough and trained_on:
            statistics.times_seen = coverage.times_seen(trained_on)
        return self._bundled.validate(measure, thorough) | in_comfyui


def report(recipe: DistillHiddenRecipe, val: Metrics, start: Metrics) -> None:
    bundled_test.report(val, start)
    agreement.report(val, start, LIKE_TRAINING if _flatters(recipe, val) else "validation")
    if "downstream" in val:
        verdict.report(val["downstream"])
    verdict.report_decoded(val.get("decoded", {}))
    comfyui_test.report(val, start)


def figures(recipe: DistillHiddenRecipe, val: Metrics, of_the_validation_set: dict[str, float]) -> dict[str, float]:
    """For the model card."""
    suffix = f", on {LIKE_TRAINING}" if _flatters(recipe, val) else ""
    others = {name + suffix: value for name, value in of_the_validation_set.items()}
    return bundled_test.figures(val) | comfyui_test.figures(val) | others


def _flatters(recipe: DistillHiddenRecipe, val: Metrics) -> bool:
    """Whether the validation set was split off the training prompts, and stands beside the test set."""
    return BUNDLED in val and not recipe.data.validation
