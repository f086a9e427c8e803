"""What a cache's JSON files hold. Each is checked against its type here as it is read."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from stillhouse.files.stored_json import Fingerprint, Inside, Number, Size, Total
from stillhouse.node import families
from stillhouse.recipe.section import Precision

# A cache's kind is stored under the name of the built-in task that reads it.
HIDDEN_KIND, LOGITS_KIND, FEATURES_KIND = "distill_hidden", "distill_logits", "features"
MOST_LAYERS = 4096
Length = Annotated[Size, Field(gt=0)]
Depth = Annotated[int, Field(gt=0, le=MOST_LAYERS)]
Layer = Annotated[int, Field(ge=-MOST_LAYERS, le=MOST_LAYERS)] | Literal["before_norm"]
Padding = Literal["none", "masked", "unmasked"]
closed = with_config(ConfigDict(extra="forbid"))  # for what becomes a dataclass


def _require_a_family(title: str) -> str:
    if title not in families.BY_TITLE:
        raise ValueError("it is no family that we know")
    return title


class ShardRecord(TypedDict):
    name: Annotated[Inside, Field(pattern=r"^\w+\.safetensors$")]
    examples: Total
    sha256: str
    split: NotRequired[Literal["train", "val", "special", "probe"]]
    copied_from: NotRequired[str]  # the checksum of the shard whose rows it has some of
    events: NotRequired[dict[str, Total]]
    error: NotRequired[tuple[Number, Number]]  # the sum of its rows' storage errors, and their number


class TeacherFacts(TypedDict):
    config: dict[str, Any] | None
    layers: list[Layer]
    depth: Depth
    causal: bool


class MeasuredTeacher(TeacherFacts):
    width: Size


class ComfyuiCheck(TypedDict):
    text: str
    ids: Annotated[list[Size], Field(min_length=1)]
    first: Size


class ComfyuiFacts(TypedDict):
    family: Annotated[str, AfterValidator(_require_a_family)]
    check: ComfyuiCheck
    template: tuple[Size, Size]  # how many tokens stand before a prompt's own, and how many after


class PromptSettings(TypedDict):
    template: str | None
    max_len: Length
    padding: Padding
    pad_id: NotRequired[Size]  # without it, padding counts as text
    pad_is_end: NotRequired[bool]
    varied: NotRequired[bool]  # whether training examples have many padded lengths
    comfyui: NotRequired[ComfyuiFacts]


@closed
class OutputFields(TypedDict):
    layers: list[Layer]
    depth: Depth
    padding: Padding
    max_len: Length
    pooled: Literal["text_embeds", "pooler_output"] | None
    by_pipeline: bool
    pad_id: Size | None
    pad_is_end: bool
    discarded: NotRequired[list[Layer | Literal["text_embeds", "pooler_output"]]]


class PipelinePlace(TypedDict):
    name: Annotated[str, Field(pattern=r"^[^\x00]{1,1000}$")]
    revision: str | None
    arguments: dict[str, Any]
    component: str


class SampleCounts(TypedDict):
    given: Size
    text: Size
    padding: Size


@closed
class PipelineFindings(PipelinePlace):
    kind: str
    encoders: dict[str, Total]
    teacher: dict[str, bool | int | float | str | None]
    reading: OutputFields
    width: Size
    pooled_width: Size
    sample: SampleCounts


class Statistics(TypedDict):
    mean: list[Number]
    std: list[Number]
    norm_floor: Annotated[Number, Field(ge=0)]


@closed
class BatchSettings(TypedDict):
    tokens: Annotated[Total, Field(gt=0)]
    size: Annotated[Total, Field(gt=0)] | None
    tight: bool
    packed: bool
    boundary: NotRequired[Total | None]
    widened: NotRequired[bool]


@closed
class HeadSettings(TypedDict):
    scale: Number
    softcap: Number | None


class RecordedInput(TypedDict):
    content: str | None
    name: Any


# The recipe's keys among these are checked by the recipe's own schema, when they are used.
Settings = TypedDict(
    "Settings",
    {
        "task": Literal["distill_hidden", "distill_logits", "features"],
        "teacher.precision": Precision,
        "weights": Fingerprint,
        "distill.temperature": NotRequired[Annotated[Number, Field(gt=0)]],
        # Anything else would be taken for the name of a file.
        "data.chat_template": NotRequired[Annotated[str, Field(pattern=r"^chatml$|\{")] | None],
    },
)
Names = TypedDict("Names", {"data.sources": list[Any], "data.validation": list[Any]}, total=False)


class Plan(TypedDict):
    version: Literal[1, 2]
    fingerprint: Fingerprint
    identity: Settings
    teacher: MeasuredTeacher
    self_check: float | None
    batching: BatchSettings
    shard_size: Annotated[Total, Field(gt=0)]
    extras: dict[Inside, str]
    reused: NotRequired[list[ShardRecord]]
    head: NotRequired[HeadSettings]
    # A student's features have none of the rest.
    prompts: NotRequired[PromptSettings]
    inputs: NotRequired[dict[str, RecordedInput]]
    names: NotRequired[Names]
    reading: NotRequired[Total]
    corpus: NotRequired[Fingerprint]
    vocabulary: NotRequired[Length]
    context: NotRequired[Total | None]
    pipeline: NotRequired[PipelineFindings]


class Meta(Plan):
    teacher_mode: Precision
    n_train: Total
    n_val: Total
    n_special: Total
    n_probe: Total
    n_test: NotRequired[Total]
    n_comfyui: NotRequired[Total]
    tokens: Total
    width: Size
    events: dict[str, Total]
    sources: list[tuple[Total, Total]]  # each one's training examples and their tokens
    longest: Length
    largest_id: Size
    files: list[ShardRecord]
    groups: NotRequired[dict[str, Statistics]]


class EncoderTargets(Statistics):
    """What an encoder's run needs of meta.json, and so keeps."""

    width: Size
    teacher: TeacherFacts
    prompts: PromptSettings


class PipelineTargets(EncoderTargets):
    pipeline: PipelineFindings
    groups: dict[str, Statistics]
    teacher_mode: Precision
    events: dict[str, Total]
    empty_rows: NotRequired[dict[Literal["masked", "padding"], list[list[Number]]]]  # only a run has them


class PtMeta(TypedDict):
    shards: list[Inside]
    len: NotRequired[Size | None]
    prompts: NotRequired[PromptSettings]
    teacher_model: NotRequired[TeacherFacts]
