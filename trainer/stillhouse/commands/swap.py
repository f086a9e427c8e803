"""What `inspect` and `plan` say of replacing a pipeline's text encoder."""

import torch

from stillhouse import console
from stillhouse.stages.prepared import Prepared
from stillhouse.targets.pipeline import report
from stillhouse.tasks import lookup
from stillhouse.tasks.inputs import Inputs


def describe_swap(prepared: Prepared) -> None:
    found, recipe = prepared.pipeline, prepared.recipe
    if not found:
        return
    if prepared.cache:  # otherwise the tokens stage has just said it
        report.describe(found)
    if not (recipe.model.name or recipe.model.config):
        return
    frozen = recipe.updated({"model.lora": None, "adapter.train_student": False, "downstream": None})
    inputs = Inputs(prepared.tokenizer, None, prepared.vocabulary, prepared.known_of_targets())
    model = lookup.task_class(recipe.task)(frozen, inputs, torch.device("cpu")).footprint(torch.bfloat16, False)
    before, after = 2 * found.encoders[found.component], 2 * model.frozen + 4 * model.trained  # adapters stay in fp32
    verdict = f"saves {console.size(before - after)}" if after < before else "saves nothing"
    console.say(
        f"The swap {verdict}: in 16 bits {found.component} takes {console.size(before)}, "
        f"and the student with its adapter {console.size(after)}"
    )
