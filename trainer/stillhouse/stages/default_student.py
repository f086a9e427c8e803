"""The student for a pipeline's encoder, where the recipe names none. One of the encoder's own family does best."""

from stillhouse import console
from stillhouse.recipe.model import Lora
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.first_model import config_of
from stillhouse.targets.pipeline.parts import teacher_model

SMALL_T5, BASE_T5, QWEN = "google/flan-t5-small", "google/flan-t5-base", "Qwen/Qwen3-0.6B"
LARGE_T5_WIDTH = 2048
# Qwen reads the languages that UMT5 and Gemma do. Its layers are too many to train whole on a 6 GB card.
FOR_QWEN = {"model.name": QWEN, "model.lora": Lora(rank=64), "adapter.student_lr_scale": 0.4}


def with_a_student(recipe: Recipe) -> Recipe:
    if recipe.model.name or recipe.model.config or not recipe.teacher.pipeline:
        return recipe
    config = config_of(teacher_model(recipe.teacher)).get_text_config()
    values: dict[str, object] = FOR_QWEN
    if config.model_type == "t5":
        values = {"model.name": BASE_T5 if config.hidden_size >= LARGE_T5_WIDTH else SMALL_T5}
    console.say(f"The student is {values['model.name']}; model.name chooses another")
    return recipe.updated({key: value for key, value in values.items() if key == "model.name" or not recipe.given(key)})
