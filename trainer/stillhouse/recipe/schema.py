"""The typed recipe. docs/recipe.md is generated from the descriptions here."""

import copy
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    ByteSize,
    Field,
    PrivateAttr,
    model_validator,
)

from stillhouse.recipe.answers import Answers
from stillhouse.recipe.data import Data
from stillhouse.recipe.model import Model, Pretrained
from stillhouse.recipe.roles import CHATS, PROMPTS, REQUIRED, TEXT, Affects, key
from stillhouse.recipe.section import (
    Amount,
    Auto,
    Count,
    Location,
    OneOrMany,
    Positive,
    Precision,
    Section,
    Share,
    Weight,
)
from stillhouse.recipe.teacher import Teacher

HEAD_INPUT = "head_input"  # what the output head reads to predict each trained token; the head is stored with it
LENGTHS = ("train.steps", "train.epochs")


class Train(Section):
    steps: Count | None = key(None, "Optimizer steps.", Affects.LENGTH)
    epochs: Positive | None = key(None, "Passes over the data, instead of `steps`.", Affects.LENGTH)
    batch_tokens: Count = key(4096, "Most tokens per step, over all ranks; at least `data.max_len`.")
    micro_batch_tokens: Auto | Count = key("auto", "Most tokens per forward pass on one rank.", Affects.ROUNDING)
    precision: Auto | Precision = key(
        "auto", "`auto`: bf16 where it is native, else fp16 on a GPU and fp32 on a CPU.", Affects.ROUNDING
    )
    loss_scale: Positive = key(65536.0, "fp16's first loss scale.")
    gradient_checkpointing: Auto | bool = key(
        "auto", "Recompute activations. `auto`: when they would not fit.", Affects.ROUNDING
    )
    max_memory: ByteSize | None = key(
        None, "Most memory to use on each device, such as `6GiB`. Default: what is free.", Affects.NOTHING
    )
    packing: bool = key(
        True, "Pack examples without padding, if the model passes the isolation check.", Affects.ROUNDING
    )
    threads: Auto | Annotated[Count, Field(le=4096)] = key("auto", "CPU threads per rank.", Affects.ROUNDING)
    deterministic: Auto | bool = key(
        "auto",
        "Use deterministic CUDA kernels. `auto`: unless the model has an operation without one.",
        Affects.ROUNDING,
    )
    compile: bool = key(False, "[Compile](hardware.md#speed) the layers and the loss.", Affects.ROUNDING)
    eval_every: Amount = key(
        100,
        "Steps between validations; 0 for only at the end. The default grows to keep them under 5% of the run.",
        Affects.NOTHING,
    )
    stop_at: Count | None = key(None, "Checkpoint and leave at this step. The schedule is unchanged.", Affects.NOTHING)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("set steps or epochs, not both")
        return self


class Optim(Section):
    name: Literal["adamw", "adamw_8bit", "muon"] = key("adamw", "Muon leaves embeddings, head and vectors to AdamW.")
    lr: Weight = key(1e-3, "Peak learning rate.")
    betas: tuple[Share, Share] = key((0.9, 0.95), "AdamW's decay rates.")
    eps: Positive = key(1e-8, "AdamW's epsilon.")
    weight_decay: Weight = key(0.01, "Applied to matrices, not to biases and norms.")
    clip: Weight | None = key(1.0, "Largest gradient norm; 0 for no clipping.")
    schedule: Literal["wsd", "cosine", "constant"] = key("wsd", "`wsd` is warm-up, stable, linear decay.")
    warmup_steps: Amount = key(10, "Steps of linear warm-up. The default shrinks to half of a short run.")
    decay_steps: Amount | None = key(None, "Steps of WSD's decay. Default: a fifth of the run.", Affects.LENGTH)


class Guard(Section):
    spike_factor: Annotated[float, Field(gt=1)] | None = key(
        None, "Skip a step whose gradient norm is this many times the recent median."
    )
    max_skips: Count = key(10, "Stop after this many skipped steps in a row.", Affects.NOTHING)


class Checkpointing(Section):
    every: Amount | None = key(
        None,
        "Steps between checkpoints; 0 for only each new best. Default: `train.eval_every`, as given or 100.",
    )
    minutes: Positive | None = key(30.0, "Also save when this long has passed since the last checkpoint.")
    keep: Count = key(2, "How many of the newest to keep, beside the best and those that a longer run needs.")
    resume_from: Location | None = key(None, "A checkpoint folder to start from, instead of the run's newest.")
    allow_changes: bool = key(False, "Resume although the recipe or the data changed.")


class Wandb(Section):
    mode: Auto | Literal["offline", "disabled"] = key("auto", "`auto`: online if logged in, else offline.")
    project: str = key("stillhouse", "The wandb project.")
    entity: str | None = key(None, "The wandb team.")
    name: str | None = key(None, "The run's name. Default: its folder's.")
    group: str | None = key(
        None, "Default: the task and the data's fingerprint, so that comparable runs share a group."
    )
    tags: Annotated[list[str], OneOrMany] = key([], "Tags, beside the task.")


class Log(Section):
    every: Count = key(10, "Steps between the metrics per rank and per layer.")
    probe_tokens: Count = key(128, "Most tokens generated per probe.")
    decode_probes: bool = key(
        False, "If an encoder's teacher has a decoder, show [what that writes](encoder.md#judging) for each probe."
    )
    wandb: Wandb = key({}, "")


class Recipe(Section):
    """The keys that all tasks have. A task's subclass adds its own, and says what it needs of the stages."""

    task: str = key(REQUIRED, "`distill_hidden`, `distill_logits`, `sft`, `pretrain`, or your own `module:Class`.")
    out: Location = key(
        "runs/default", "The run's folder. Default: `runs/` and the recipe's file name.", Affects.NOTHING
    )
    cache_dir: Location = key(
        "cache", "Token stores and teacher caches, shared between runs.", Affects.NOTHING, is_path=True
    )
    seed: Annotated[int, Field(ge=0, lt=2**31)] = key(0, "Seeds initialisation, order and dropout.")
    model: Model = key({}, "")
    teacher: Teacher = key({}, "", Affects.INPUT)
    data: Data = key({}, "")
    answers: Answers | None = key(None, "Read the sources as prompts, and have a model answer them.", Affects.INPUT)
    train: Train = key({}, "")
    optim: Optim = key({}, "")
    guard: Guard = key({}, "")
    checkpoint: Checkpointing = key({}, "", Affects.NOTHING)
    log: Log = key({}, "", Affects.NOTHING)

    DEFAULTS: ClassVar[dict[str, Any]] = {"train.epochs": 1.0}  # in place of the fields' own
    foreign_sections: ClassVar[tuple[str, ...]] = ()  # other tasks' sections, which it accepts and does not read

    _written: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def data_kind(self) -> str:
        """How the sources are read: as PROMPTS, CHATS or TEXT."""
        return CHATS

    @property
    def has_bundled_prompts(self) -> bool:
        if self.data.bundled_prompts == "auto":
            return self.data_kind == PROMPTS and bool(self.teacher.pipeline or not self.data.sources)
        return self.data.bundled_prompts

    @property
    def teacher_layers(self) -> list[int | str]:
        """The teacher's outputs that the task trains on: indices into `hidden_states`, or HEAD_INPUT."""
        return []

    @property
    def distils(self) -> bool:
        return bool(self.teacher_layers)

    @property
    def needs_teachers_head(self) -> bool:
        return HEAD_INPUT in self.teacher_layers

    @property
    def trains_student(self) -> bool:
        """Whether the model's own weights, or a LoRA on them, are trained."""
        return True

    @property
    def trusts_code(self) -> bool:
        """Whether a tokenizer's own code may run. A run keeps one, which may be the student's or the teacher's."""
        return self.model.trust_remote_code or self.teacher.trust_remote_code

    def own_cache_keys(self) -> dict[str, Any]:
        """The task's own keys that shape a teacher's cache, by their dotted names."""
        return {}

    def defaults(self) -> dict[str, Any]:
        return self.DEFAULTS | ({"answers.batch_size": 8} if self.teacher.is_served else {})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._written = self.model_dump(mode="json", exclude_unset=True)
        has_teacher = bool(self.teacher.origin or self.teacher.cache)
        makes_token_files = self.data_kind == TEXT and not self.distils
        if self.distils and not has_teacher:
            raise ValueError(f"{self.task} needs teacher.name, or teacher.cache for a finished cache")
        if self.teacher.is_served and self.distils:
            raise ValueError(
                f"{self.task} needs the teacher's hidden states, and a server gives only text. "
                "Use task: sft, or remove teacher.url and name the model's own files"
            )
        if self.teacher.is_served and not (self.answers and self.answers.by == "teacher"):
            raise ValueError("teacher.url is a server that answers the prompts; add answers.by=teacher")
        if has_teacher and not self.distils and not self.answers:
            raise ValueError(f"{self.task} has no teacher; remove `teacher`, or use task: distill_logits")
        if self.teacher.storage == "sampled" and "distill.temperature" not in self.own_cache_keys():
            raise ValueError("teacher.storage: sampled is for task: distill_logits; the smallest here is int8")
        if self.teacher.pipeline and self.data_kind != PROMPTS:
            raise ValueError("teacher.pipeline is for task: distill_hidden")
        if self.teacher.pipeline and self.data.template:
            raise ValueError("the pipeline applies its own template; remove data.template")
        if self.data.comfyui is True and self.teacher.name:
            raise ValueError("data.comfyui needs teacher.pipeline in place of teacher.name, to know the model's family")
        if self.has_bundled_prompts and self.data_kind != PROMPTS:
            raise ValueError("data.bundled_prompts is for task: distill_hidden")
        if not (self.data.sources or self.has_bundled_prompts or self.teacher.cache):
            raise ValueError("data.sources is missing; add, say, `data: {sources: [{path: my.jsonl}]}`")
        if self.model.quantize and not self.model.lora:
            raise ValueError("quantized weights cannot be trained; add model.lora, or remove model.quantize")
        if self.model.vocab_map and makes_token_files:
            raise ValueError(
                "token files keep the tokenizer's ids; for model.vocab_map use task: sft, which reads plain text too"
            )
        if self.model.bpe_size and not makes_token_files:
            raise ValueError("model.bpe_size is for task: pretrain")
        return self

    @model_validator(mode="after")
    def _can_answer(self) -> Self:
        if not self.answers:
            return self
        if self.data_kind != CHATS:
            raise ValueError("answers makes chats, which are for task: sft, or distill_logits with distill.data: chats")
        if self.answers.by == "teacher" and self.data.sources and not self.teacher.name:
            raise ValueError("answers.by: teacher needs teacher.name")
        if self.answers.by == "student" and (not self.model.name or self.model.vocab_map):
            raise ValueError("answers.by: student needs a trained model in model.name, and no model.vocab_map")
        return self

    @property
    def answerer(self) -> Pretrained:
        """The model that `answers.by` names."""
        return self.model if self.answers and self.answers.by == "student" else self.teacher

    def with_defaults(self) -> Self:
        """With the task's defaults for the keys that the user left out."""
        has_length = bool(self.train.steps or self.train.epochs)
        defaults = self.defaults()
        missing = [name for name in defaults if not (has_length if name in LENGTHS else self.given(name))]
        return self.updated({name: defaults[name] for name in missing})

    def written(self) -> dict[str, Any]:
        """What it was made from, without any default."""
        return copy.deepcopy(self._written)

    def given(self, name: str) -> bool:
        """Whether that has this dotted key, or one below it."""
        return any(f"{written}.".startswith(f"{name}.") for written in flatten(self._written))

    def updated(self, values: Mapping[str, object]) -> Self:
        """A copy with other values for some dotted keys. They do not count as given."""
        recipe = self
        for name, value in values.items():
            section, _, member = name.partition(".")
            replacement = getattr(recipe, section).model_copy(update={member: value}) if member else value
            recipe = recipe.model_copy(update={section: replacement})
        return recipe

    def as_tree(self) -> dict[str, Any]:
        """Plain data, with the tasks' own keys after `data` and `answers`."""
        tree, common = self.model_dump(mode="json"), list(Recipe.model_fields)
        split = common.index("answers") + 1
        own = sorted(tree.keys() - set(common))
        return {name: tree[name] for name in (*common[:split], *own, *common[split:])}

    def flat(self) -> dict[str, Any]:
        return flatten(self.as_tree())


def flatten(tree: dict[str, Any], prefix: str = "", separator: str = ".") -> dict[str, Any]:
    """Nested mappings as one mapping with dotted keys. Lists of mappings are numbered."""
    flat = {}
    for name, value in tree.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{name}{separator}", separator))
        else:
            flat[f"{prefix}{name}"] = value
    return flat
