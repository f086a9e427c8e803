"""The keys, defaults and needs of `distill_hidden`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from stillhouse.recipe.roles import PROMPTS, Affects, key
from stillhouse.recipe.schema import LENGTHS, Recipe
from stillhouse.recipe.section import Amount, Auto, Count, OneOrMany, Positive, Section, Share, Weight

DECAY_SHARE = 3 / 5
MOST_NEIGHBOURS = 16
# Twice through the bundled prompts, six times or ten. A CPU with native bf16 is three times as fast as one without.
STEPS_ON_A_CPU, STEPS_IN_BF16_ON_A_CPU, STEPS_ON_A_GPU = 800, 2400, 4000
PROMPTS_A_STEP, FEWEST_STEPS = 5, 10  # under `data.limit`
BUNDLED_MAX_LEN = 512


class AdapterOptions(Section):
    layers: Annotated[list[int], OneOrMany] = key(
        [], "The student's `hidden_states` to read. Default: six, evenly spaced."
    )
    width: Count = key(2048, "Width of the residual MLP.")
    dropout: Share = key(0.1, "Dropout on the MLP's input.")
    attention_blocks: Amount = key(0, "Attention blocks, bidirectional if the teacher is.")
    neighbours: Annotated[Amount, Field(le=MOST_NEIGHBOURS)] = key(
        0, "How many tokens on either side the MLP also reads."
    )
    padding_map: bool = key(False, "Give the padding, where it is learned, a linear map of its own.")
    token_embeddings: Amount = key(
        0, "Width of the teacher's embedding of each token, as a feature. With another tokenizer, the default is 256."
    )
    mse_weight: Weight = key(1.0, "Weight of the squared error, in units of the targets' variance.")
    cosine_weight: Weight = key(0.1, "Weight of one minus the cosine.")
    ridge_tokens: Count = key(65536, "Most tokens that the [ridge start](encoder.md) is fitted on.")
    train_student: bool | Literal["layers"] = key(
        False,
        "Train the student's [`layers`](encoder.md#a-closer-fit), or all of it, as is the default with `model.config`.",
    )
    student_lr_scale: Positive = key(0.2, "The student's learning rate, as a share of `optim.lr`.")
    cache_features: Auto | bool = key(
        "auto", "Cache the frozen student's features. `auto`: when the disk has room.", Affects.ROUNDING
    )

    @property
    def reads_context(self) -> bool:
        return bool(self.attention_blocks or self.neighbours)


class DownstreamOptions(Section):
    steps: Amount | None = key(
        None,
        "How many of the last steps also train [through the downstream model](encoder.md#the-downstream-model). "
        "Default: a fifth.",
    )
    weight: Positive = key(1.0, "Weight of the downstream model's divergence in those steps' loss.")
    sampling: dict[str, Any] = key({}, "Arguments for a pipeline's call, such as `height` or `num_inference_steps`.")
    prompts: Count | None = key(
        None, "How many validation prompts `eval` judges by. Default: all, or 16 for a pipeline.", Affects.NOTHING
    )


class DistillHiddenRecipe(Recipe):
    adapter: AdapterOptions = key({}, "")
    downstream: DownstreamOptions | None = key(None, "")

    DEFAULTS = {
        "data.max_len": 256,
        "adapter.attention_blocks": 1,
        "adapter.neighbours": 3,
        "adapter.padding_map": True,
        "train.steps": 1200,
        "train.batch_tokens": 1024,
        "optim.lr": 1.5e-3,
        "optim.warmup_steps": 30,
    }

    def defaults(self) -> dict[str, Any]:
        defaults = super().defaults()
        if not self.train.epochs:
            defaults["optim.decay_steps"] = round(DECAY_SHARE * (self.train.steps or defaults["train.steps"]))
        if self.has_bundled_prompts:
            defaults["data.max_len"] = BUNDLED_MAX_LEN
        if self.model.config:  # random weights are of no use frozen
            defaults["adapter.train_student"] = True
        return defaults

    @property
    def data_kind(self) -> str:
        return PROMPTS

    @property
    def teacher_layers(self) -> list[int | str]:
        """A pipeline has the last word on them."""
        return [*self.teacher.layers]

    @property
    def trains_student(self) -> bool:
        return bool(self.adapter.train_student or self.model.lora)

    @property
    def trains_only_layers(self) -> bool:
        """Random embeddings are of no use frozen."""
        return self.adapter.train_student == "layers" and not (self.model.lora or self.model.config)

    @property
    def can_cache_features(self) -> bool:
        return bool(self.model.name) and not self.trains_student

    @model_validator(mode="after")
    def _suits_an_encoder(self) -> Self:
        if self.model.vocab_map or self.model.quantize:
            raise ValueError("distill_hidden takes a whole student; remove model.vocab_map and model.quantize")
        if not self.adapter.mse_weight and not self.adapter.cosine_weight:
            raise ValueError("adapter.mse_weight and adapter.cosine_weight are both 0, which leaves no loss")
        if self.adapter.cache_features is True and not self.can_cache_features:
            raise ValueError("adapter.cache_features needs a frozen, pretrained student; remove it")
        return self


def default_length(recipe: Recipe, on_a_gpu: bool) -> dict[str, object]:
    """Of a run that turns out to have the bundled prompts. A user's own few would be overfitted in a longer one."""
    if recipe.data.bundled_prompts is not True or any(map(recipe.given, LENGTHS)):
        return {}
    on_a_cpu = STEPS_IN_BF16_ON_A_CPU if recipe.train.precision == "bf16" else STEPS_ON_A_CPU
    steps = STEPS_ON_A_GPU if on_a_gpu else on_a_cpu
    if recipe.data.limit:
        steps = min(steps, max(recipe.data.limit // PROMPTS_A_STEP, FEWEST_STEPS))
    return {"train.steps": steps, "optim.decay_steps": round(DECAY_SHARE * steps)}


RECIPE = DistillHiddenRecipe
