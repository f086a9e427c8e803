"""The recipe's `teacher` section."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    ByteSize,
    Field,
    field_validator,
    model_validator,
)

from stillhouse.recipe.model import Pretrained
from stillhouse.recipe.roles import ALL_KINDS, PROMPTS, Affects, key
from stillhouse.recipe.section import (
    Auto,
    Count,
    Location,
    OneOrMany,
    Precision,
)

WEIGHT_FILES = (".safetensors", ".sft", ".gguf")
NAME_ITS_MODEL = "say what they are for in teacher.pipeline or teacher.name"


class Teacher(Pretrained):
    pipeline: Location | None = key(
        None, "Hub id or folder of a [diffusers pipeline](pipelines.md), instead of `name`.", is_path=True
    )
    weights: Location | None = key(
        None,
        "[One `.safetensors` or `.gguf` file](comfyui.md#the-encoders-file) with the weights. "
        "`name` or `pipeline` then gives only the config and the tokenizer.",
        Affects.INPUT,
        is_path=True,
    )
    url: str | None = key(
        None,
        "An [OpenAI-style server](logits.md#a-teacher-behind-a-server) that writes the answers, such as "
        "`http://127.0.0.1:8080/v1`. `name` is its model's name there.",
        Affects.NOTHING,
    )
    key_env: str | None = key(None, "The environment variable that holds that server's key.", Affects.NOTHING)
    component: str | None = key(None, "Which of the pipeline's text encoders to replace. Default: the largest.")
    pipeline_args: dict[str, Any] = key(
        {}, "Arguments that you will call the pipeline with.", shapes=(PROMPTS,), unstated={}
    )
    layers: Annotated[list[int], OneOrMany, Field(min_length=1)] = key(
        [-1], "Indices into `hidden_states`, concatenated; -1 is `last_hidden_state`.", shapes=ALL_KINDS
    )
    precision: Auto | Precision = key(
        "auto", "What the teacher computes in. `auto` accepts an existing cache's.", shapes=ALL_KINDS
    )
    storage: Literal["bf16", "int8", "sampled"] = key(
        "bf16",
        "How targets are stored. [Samples](logits.md#a-smaller-cache) are for `distill_logits`.",
        shapes=ALL_KINDS,
    )
    padding: Literal["none", "masked", "unmasked"] = key(
        "none",
        "Pad prompts to `data.max_len` and learn those positions too, with or without an attention mask.",
        shapes=ALL_KINDS,
    )
    cache: Location | None = key(None, "The cache's folder, instead of one under `cache_dir`.", is_path=True)
    batch_size: Count | None = key(None, "Most examples per forward pass; 1 equals a plain forward bit for bit.")
    batch_tokens: Count | None = key(None, "Most tokens per forward pass. Default: 2,048, or 16,384 when streamed.")
    shard_size: Count | None = key(None, "Examples per shard. Default: up to 512, and about 32,768 tokens.")
    max_memory: ByteSize | None = key(
        None, "Most bytes of weights on the device, such as `4GiB`; the rest is streamed."
    )

    @property
    def origin(self) -> str | None:
        """The hub id or folder that it is loaded from, whether that holds a model or a pipeline."""
        return self.name or self.pipeline

    @property
    def weights_file(self) -> Path | None:
        return Path(self.weights) if self.weights else None

    @property
    def is_served(self) -> bool:
        """An empty `url` is a server that may not be asked, so only its stored answers are used."""
        return self.url is not None

    @field_validator("url")
    @classmethod
    def _is_an_address(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "")
        if url and not (parts.scheme in ("http", "https") and parts.hostname and parts.port != 0):
            raise ValueError("it should be like http://127.0.0.1:8080/v1")
        if "@" in parts.netloc or parts.query:
            raise ValueError("it is stored with the run, so it takes no password or query; use teacher.key_env")
        return url and url.strip().rstrip("/").removesuffix("/chat/completions")

    @field_validator("key_env")
    @classmethod
    def _is_a_variable(cls, name: str | None) -> str | None:
        if name is not None and not (name.isidentifier() and name.isascii() and name.isupper()):  # as keys seldom are
            raise ValueError(
                "it should name an environment variable in capitals, such as OPENAI_API_KEY, and not a key"
            )
        return name

    @model_validator(mode="after")
    def _one_server(self) -> Self:
        if self.key_env and not self.is_served:
            raise ValueError("key_env goes with teacher.url")
        if self.is_served and not self.name:
            raise ValueError("url needs teacher.name, which is the model's name on that server")
        if self.is_served and (self.weights or self.quantize or self.tokenizer):
            raise ValueError("the server loads its own model; remove teacher.weights, quantize and tokenizer")
        return self

    @model_validator(mode="after")
    def _one_file(self) -> Self:
        if not self.is_served and self.origin and self.origin.lower().endswith(WEIGHT_FILES):
            raise ValueError(f"{self.origin} has only weights; make it teacher.weights, and {NAME_ITS_MODEL}")
        if self.weights and not self.weights.lower().endswith(WEIGHT_FILES):
            raise ValueError("weights is one .safetensors or .gguf file; a model's folder goes into teacher.name")
        if self.weights and not (self.origin or self.cache):
            raise ValueError(f"weights has no config or tokenizer; {NAME_ITS_MODEL}")
        if self.weights and self.quantize:
            raise ValueError("weights are streamed from their file; remove teacher.quantize")
        return self

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if not self.pipeline and not self.cache and (self.component or self.pipeline_args):
            raise ValueError("component and pipeline_args go with teacher.pipeline")
        decided = ("name", "subfolder", "tokenizer", "layers", "padding")
        written = [name for name in decided if getattr(self, name) != Teacher.model_fields[name].default]
        if self.pipeline and written:
            raise ValueError(f"the pipeline decides {written[0]}; remove teacher.{written[0]}")
        return self
