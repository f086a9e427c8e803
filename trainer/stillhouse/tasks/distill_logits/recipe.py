"""The keys, defaults and needs of `distill_logits`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from stillhouse.corpus.held_out import HeldOut
from stillhouse.errors import UserError
from stillhouse.recipe.roles import CHATS, TEXT, key
from stillhouse.recipe.schema import HEAD_INPUT
from stillhouse.recipe.section import Positive, Section
from stillhouse.tasks.language_recipe import LanguageRecipe


class DistillOptions(Section):
    data: Literal["chats", "text"] = key(
        "chats", "Read the sources as `sft` does, or as `pretrain` does.", shapes=(CHATS, TEXT)
    )
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = key("forward_kl", "The loss against the teacher.")
    temperature: Positive = key(
        1.0, "Softens both distributions; the divergence is scaled by its square.", shapes=(CHATS, TEXT)
    )
    ce_weight: Annotated[float, Field(ge=0, le=1)] = key(0.0, "Loss = (1 - w) * divergence + w * cross-entropy.")


class DistillLogitsRecipe(LanguageRecipe):
    distill: DistillOptions = key({}, "")

    @property
    def teacher_layers(self) -> list[int | str]:
        return [HEAD_INPUT]

    @property
    def data_kind(self) -> str:
        return self.distill.data

    def own_cache_keys(self) -> dict[str, Any]:
        keys: dict[str, Any] = {"distill.data": self.distill.data}
        if self.teacher.storage == "sampled":
            keys["distill.temperature"] = self.distill.temperature
            keys["data.whole"] = isinstance(self.data, HeldOut)  # then all keep as many tokens as a validation set
        return keys

    def require_served(self) -> None:
        """Refuses a loss that the storage cannot serve."""
        if self.teacher.storage == "sampled" and self.distill.divergence != "forward_kl":
            raise UserError(
                f"distill.divergence: {self.distill.divergence} needs the teacher's probability of every token, and "
                "teacher.storage: sampled keeps a few; use forward_kl, or cache with teacher.storage=int8"
            )

    @model_validator(mode="after")
    def _reads_the_heads_input(self) -> Self:
        if self.teacher.layers != [-1] or self.teacher.padding != "none":
            raise ValueError(
                "distill_logits caches what the output head reads; remove teacher.layers and teacher.padding"
            )
        self.require_served()
        return self


RECIPE = DistillLogitsRecipe
