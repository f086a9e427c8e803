"""A teacher, and which of its outputs are wanted. A pipeline's encoder is described by asking the pipeline."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from stillhouse.models import loading, locate
from stillhouse.models.modeling_stillhouse import Layer
from stillhouse.recipe import schema
from stillhouse.targets.pipeline.observer import Findings, Observer
from stillhouse.targets.pipeline.teacher import PipelineTeacher
from stillhouse.targets.teacher import Teacher, wanted_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Description:
    spec: schema.Teacher  # as a plain model
    config: PreTrainedConfig
    layers: list[Layer]

    @staticmethod
    def of_model(recipe: schema.Recipe) -> Description:
        return Description(recipe.teacher, _config(recipe.teacher), recipe.teacher_layers)

    @staticmethod
    def of_pipeline(observer: Observer) -> Description:
        return _OfAPipeline(observer.model, _config(observer.model), observer.outputs.layers, observer)

    @property
    def vocabulary(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def width(self) -> int:
        return self.config.get_text_config().hidden_size * len(self.layers)

    @property
    def findings(self) -> Findings | None:
        return None

    def identity(self) -> dict[str, Any]:
        """What determines its targets, beside the recipe's keys."""
        return {}

    def header(self) -> dict[str, Any]:
        """For its cache's meta.json."""
        return {"vocabulary": self.vocabulary, "context": loading.context_length(self.config)}

    def load(self, folder: Path, precision: str, device: torch.device, weights: str) -> Teacher:
        return Teacher(folder, self.spec, precision, device, weights, self.layers)


@dataclass(frozen=True)
class _OfAPipeline(Description):
    observer: Observer

    @property
    def width(self) -> int:
        return self.findings.width

    @property
    def findings(self) -> Findings:
        return self.observer.findings

    def identity(self) -> dict[str, Any]:
        return {"outputs": [self.layers, self.observer.outputs.pooled]}

    def header(self) -> dict[str, Any]:
        return super().header() | {"pipeline": asdict(self.findings)}

    def load(self, folder: Path, precision: str, device: torch.device, weights: str) -> Teacher:
        return PipelineTeacher(folder, self.observer, precision, device, weights)


def require_its_file(spec: schema.Teacher, with_head: bool) -> None:
    """Refuses the wrong `teacher.weights` from its header alone, before anything long begins."""
    wanted = wanted_of(locate.fetch_model(spec), spec, "fp32", [schema.HEAD_INPUT if with_head else 0])
    wanted.stored(*wanted.skeleton())


def _config(spec: schema.Teacher) -> PreTrainedConfig:
    return loading.load_config(locate.fetch_model(spec, weights=False), spec)
