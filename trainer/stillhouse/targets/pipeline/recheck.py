"""Whether a pipeline still reads stored prompts as it did. Its code is in diffusers, and so in no fingerprint."""

from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

from stillhouse import console
from stillhouse.corpus.examples import Example, Examples, Sample, iterate
from stillhouse.corpus.keys import key_of
from stillhouse.errors import UserError
from stillhouse.models.tokenizer import enough_of
from stillhouse.recipe.teacher import Teacher
from stillhouse.targets.comfyui import COMFYUI
from stillhouse.targets.padding import shortened
from stillhouse.targets.pipeline import calling
from stillhouse.targets.pipeline.observer import Observer
from stillhouse.targets.pipeline.parts import local_parts
from stillhouse.targets.pipeline.prompts import sample_padding

PROMPTS = 8


def reads_alike(observer: Observer, stored: Examples) -> bool:
    """Whether it gives a few of the stored prompts the same ids, and reads the same positions of them."""

    def is_alike(example: Example) -> bool:
        now = observer.prompt(enough_of(example.text, observer.outputs.max_len))
        if observer.outputs.padding == "unmasked":  # its padding may have been varied
            now = shortened(now, max(len(example.ids), observer.outputs.text_length(now.ids, 0)))
        return key_of(example) in (key_of(now), key_of(sample_padding(now, observer.outputs)))

    with calling.following(observer.parts):
        return all(is_alike(example) for example in iterate(Sample(stored, PROMPTS)) if example.kind != COMFYUI)


class Recheck:
    """It needs the pipeline's small files and diffusers, and no weights. Without those, it finds no fault."""

    def __init__(self, teacher: Teacher) -> None:
        self.teacher = teacher
        self._observers: dict[str, Observer | None] = {}

    def agrees(self, findings: dict[str, Any], stored: Examples | None) -> bool:
        if not (observer := self._observer(findings)):
            return True
        same_outputs = asdict(observer.outputs) == {"discarded": []} | findings["reading"]
        return same_outputs and (not stored or reads_alike(observer, stored))

    def _observer(self, findings: dict[str, Any]) -> Observer | None:
        named = self.teacher if self.teacher.pipeline else None
        spec = Teacher(
            pipeline=named.pipeline if named else findings["name"],
            revision=named.revision if named else findings["revision"],
            component=findings["component"],
            pipeline_args=findings["arguments"],
            trust_remote_code=self.teacher.trust_remote_code,
        )
        if (key := spec.model_dump_json()) not in self._observers:
            self._observers[key] = _observe(spec)
        return self._observers[key]


def _observe(spec: Teacher) -> Observer | None:
    try:
        return Observer(spec) if find_spec("diffusers") and local_parts(spec) else None
    except UserError as error:
        console.warn(f"the cache could not be checked against its pipeline: {error}")
        return None
