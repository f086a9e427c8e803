"""The recipe's `data` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from stillhouse.recipe.roles import ALL_KINDS, CHATS, PROMPTS, TEXT, TOKEN_FILES, Affects, key
from stillhouse.recipe.section import Amount, Auto, Count, Day, OneOrMany, Section, Share
from stillhouse.recipe.source import Source


class Data(Section):
    sources: Annotated[list[Source], OneOrMany] = key([], "Where the examples come from.")
    bundled_prompts: Auto | bool = key(
        "auto",
        "Also train and judge an encoder on [our image prompts](encoder.md#prompts). "
        "`auto`: with a pipeline, or with no sources.",
        Affects.INPUT,
        shapes=(PROMPTS,),
        unstated=False,
    )
    validation: Annotated[list[Source], OneOrMany] = key(
        [], "[Held-out sources](sources.md#validation), written like `data.sources`, instead of a split.", Affects.INPUT
    )
    max_len: Annotated[int, Field(ge=2)] = key(
        1024, "Most tokens in an example. The default shrinks to fit the model.", shapes=ALL_KINDS
    )
    val_size: Amount | None = key(
        None,
        "Prompts held out; 0 for none. Default: a tenth, up to 128; for text, [windows](pretraining.md#validation).",
        shapes=ALL_KINDS,
    )
    seed: Amount = key(0, "Seeds the split and the choice that `limit` makes.", shapes=(PROMPTS, CHATS))
    split_by: Literal["prompt", "tokens"] = key(
        "prompt",
        "What the [split](sources.md#without-it) knows an example by.",
        Affects.INPUT,
        shapes=(PROMPTS, CHATS),
        unstated="tokens",
    )
    date: Auto | Day | None = key(
        "auto",
        "The day that a [template prints](chats.md#dates) as today, such as 2026-01-31.",
        Affects.INPUT,
        shapes=(PROMPTS, CHATS),
        unstated=None,
    )
    limit: Count | None = key(None, "Keep this many training examples.", shapes=ALL_KINDS)
    bad_records: Literal["error", "skip"] = key(
        "error", "Stop at an unusable record, or skip and count it.", shapes=(*ALL_KINDS, TOKEN_FILES)
    )
    template: str | None = key(
        None, "Wraps prompts: a string with `{prompt}`, or `chat` for the chat template.", shapes=(PROMPTS,)
    )
    negatives: Annotated[list[str], OneOrMany] = key(
        [], "Negative prompts, trained beside the empty prompt.", shapes=(PROMPTS,)
    )
    vary_padding: Auto | bool = key(
        "auto",
        "Train at [many padded lengths](encoder.md#any-length). `auto`: where the teacher reads unmasked padding.",
        Affects.INPUT,
        shapes=(PROMPTS,),
        unstated=False,
    )
    comfyui: Auto | bool = key(
        "auto",
        "Also train and judge on prompts [as ComfyUI reads them](comfyui.md#how-comfyui-reads-a-prompt). "
        "`auto`: for the pipelines that the node serves.",
        Affects.INPUT,
        shapes=(PROMPTS,),
        unstated=False,
    )
    special_rate: Share = key(0.02, "Share of training examples that are the empty or a negative prompt.")
    probes: dict[str, str] = key({}, "Named prompts that each validation reports on.", Affects.INPUT, shapes=(PROMPTS,))
    chat_template: str | None = key(
        None,
        "`chatml`, a Jinja template or its file. Default: the tokenizer's, else ChatML.",
        Affects.INPUT,
        shapes=(CHATS,),
        is_path=True,
    )
    overlong: Literal["skip", "cut"] = key(
        "skip", "Skip chats over `max_len`, or cut them after a turn.", shapes=(CHATS,)
    )
    reasoning: Literal["template", "inline"] = key(
        "template",
        "Hand a turn's reasoning to the chat template, or write it into the answer between `<think>` tags.",
        shapes=(CHATS,),
        unstated="template",
    )
    ignore_keys: Annotated[list[str], OneOrMany] = key(
        [], "Keys of chats or their turns to pass over, such as `label` or `images`.", shapes=(CHATS,), unstated=[]
    )
    own_tokens: Annotated[list[str], OneOrMany] = key(
        [],
        "Added tokens that messages and texts may write. Other special tokens in a message are plain text.",
        shapes=(CHATS, TEXT, TOKEN_FILES),
        unstated=[],
    )
    formatted: Auto | bool = key(
        "auto",
        "Whether plain texts keep their special tokens. `auto`: those that start or end with one do.",
        shapes=(CHATS, TEXT, TOKEN_FILES),
        unstated="auto",
    )
    train_tokens: Count | None = key(
        None, "Tokens of text to train on. Default: all, or as much as keeps the weights.", shapes=(TEXT, TOKEN_FILES)
    )
    val_tokens: Amount | None = key(
        None, "Tokens of text to hold out. Default: 5%, up to a million.", shapes=(TEXT, TOKEN_FILES)
    )
    mix_by: Literal["tokens", "documents"] = key(
        "tokens", "What the weights of `pretrain` sources are shares of.", shapes=(TEXT, TOKEN_FILES)
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({source.weight is None for source in self.sources}) > 1:
            raise ValueError("give a weight to every source or to none")
        if self.template not in (None, "chat") and not any(slot in str(self.template) for slot in ("{prompt}", "{}")):
            raise ValueError("template must be `chat` or contain {prompt}")
        if any(source.weight for source in self.validation):
            raise ValueError("all of validation is scored, so its sources take no weight")
        return self
