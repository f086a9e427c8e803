"""What a validation reports of the downstream model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from stillhouse import console
from stillhouse.corpus.examples import Example
from stillhouse.targets.shard import Targets
from stillhouse.tasks.distill_hidden.downstream.decoder import Decoder
from stillhouse.tasks.distill_hidden.downstream.model import teachers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

SHOWN = {"kl": "decoder's KL", "top1": "same top token", "error": "denoiser's relative squared error"}


def summarise(names: tuple[str, ...], rows: Tensor) -> dict[str, Any]:
    """Each example's row has its weight, and then the weighted metrics of the student and of the mean predictor."""
    totals = rows.sum(0)
    student, mean = (totals[1:] / totals[0]).view(2, -1).tolist()
    return dict(zip(names, student, strict=True)) | {"mean_predictor": dict(zip(names, mean, strict=True))}


def report(verdict: dict[str, Any]) -> None:
    names = [name for name in SHOWN if name in verdict]
    rows = {"mean predictor": verdict["mean_predictor"], "trained": verdict}
    console.table(
        ["downstream", *map(SHOWN.__getitem__, names)], [[k, *map(row.get, names)] for k, row in rows.items()]
    )


def decoded(
    decoder: Decoder, probes: list[Example], states: list[Targets], tokenizer: PreTrainedTokenizerFast, most: int
) -> dict[str, dict[str, str]]:
    """For each probe, what the decoder writes from the teacher's states and from the student's."""

    def text(probe: Example, targets: Targets) -> str:
        return tokenizer.decode(decoder.write(probe, targets["y"], most), skip_special_tokens=True)

    return {
        probe.kind: {"prompt": probe.text, "teacher": text(probe, teachers(probe)), "student": text(probe, own)}
        for probe, own in zip(probes, states, strict=True)
    }


def report_decoded(probes: dict[str, dict[str, str]]) -> None:
    if probes:
        console.say("\nWhat the teacher's decoder writes, from the teacher's states and from the stand-in's:", "bold")
    for texts in probes.values():
        console.say(f"{texts['prompt']}\n  teacher:  {texts['teacher']}\n  stand-in: {texts['student']}")


def report_pictures(pictures: dict[str, Any]) -> None:
    rows = [[f"{row['prompt'][:40]!r}", row["distance"]] for row in pictures["prompts"]]
    console.table(["pictures", "student's distance, over another seed's"], [["all", pictures["distance"]], *rows])
