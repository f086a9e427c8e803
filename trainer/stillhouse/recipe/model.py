"""The recipe's `model` section, and what it shares with `teacher`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from stillhouse.files.stored_json import Inside
from stillhouse.recipe.roles import ALL_KINDS, Affects, key
from stillhouse.recipe.section import (
    Count,
    Location,
    OneOrMany,
    Positive,
    Quantize,
    Section,
    Share,
)


class Pretrained(Section):
    name: Location | None = key(
        None, "Hub id or folder. A pipeline folder with `text_encoder/` works too.", Affects.INPUT, is_path=True
    )
    subfolder: Inside | None = key(None, "Subfolder that holds the model.", Affects.INPUT)
    revision: str | None = key(None, "Hub branch, tag or commit.", Affects.INPUT)
    tokenizer: Location | None = key(
        None, "Hub id, folder or `tokenizer.json`. Default: the model's own.", Affects.INPUT, is_path=True
    )
    quantize: Quantize | None = key(None, "Load the frozen weights through bitsandbytes.", shapes=ALL_KINDS)
    trust_remote_code: bool = key(False, "Allow Python code that ships with the model to run.", Affects.NOTHING)

    @property
    def weights_file(self) -> Path | None:
        """One file that has the weights, in place of those in the model's folder."""
        return None


class Lora(Section):
    rank: Count = key(16, "Rank of the update.")
    alpha: Positive | None = key(None, "The update is scaled by alpha / rank. Default: twice the rank.")
    dropout: Share = key(0.0, "Dropout on the update's input.")
    targets: Annotated[list[str], OneOrMany] = key([], "Module names. Default: every linear layer but the head.")


class Model(Pretrained):
    config: dict[str, Any] | None = key(None, "A transformers config with `model_type`, to start from random weights.")
    special_tokens: dict[Literal["bos", "eos", "pad"], str] = key({}, "Names the tokenizer's special tokens.")
    bpe_size: Annotated[int, Field(ge=258)] | None = key(None, "Train a byte-level BPE of this size on the sources.")
    lora: Lora | None = key(None, "Train a LoRA instead of all weights.")
    vocab_map: Location | None = key(
        None, "JSON map of old to new ids, for a model that was trimmed elsewhere.", Affects.INPUT, is_path=True
    )

    @field_validator("lora", mode="before")
    @classmethod
    def _on_or_off(cls, value: Any) -> Any:
        return {} if value is True else None if value is False else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.name and self.config:
            raise ValueError("set name (pretrained weights) or config (random weights), not both")
        if self.config is not None and "model_type" not in self.config:
            raise ValueError("config needs a model_type, such as llama")
        if self.bpe_size and (self.name or self.tokenizer):
            raise ValueError("bpe_size trains a new tokenizer, so it goes with config and without name or tokenizer")
        if self.lora and self.config:
            raise ValueError("lora adapts pretrained weights; set name instead of config")
        return self
