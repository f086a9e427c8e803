"""A small model with an adapter, which stands in for a large text encoder.

Stillhouse trains this code, and copies this file into each export. So it may import only torch and
transformers, with the tokenizers library that comes with it.
"""

from __future__ import annotations

import importlib
import math
import re
import shutil
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PretrainedConfig as PreTrainedConfig  # the spelling that transformers 4 has too
from transformers import PreTrainedModel
from transformers.utils import ModelOutput, cached_file

MODULE = "modeling_stillhouse"
HEAD_WIDTH = 64
BLOCK_WIDTH = 512
ENCODE_BATCH = 32
HUB_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only")
BRIDGE_FILES = ("bridge_teacher.json", "bridge_student.json")
# A layer is an index into `hidden_states`, or one of these.
LAST, BEFORE_NORM = -1, "before_norm"
Layer = int | str
# Given a list, it keeps only those hidden states. Some earlier versions take a list too, and number it otherwise.
KEEPS_CHOSEN_STATES = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)


@dataclass
class Outputs:
    """What is asked of the teacher, and so of its stand-in."""

    layers: list[Layer]
    depth: int
    padding: str  # "none": masked positions get no states; "masked" or "unmasked": padding gets states too
    max_len: int
    pooled: str | None = None  # the output that has one vector per text
    by_pipeline: bool = False  # whether a pipeline was asked, or the recipe said so
    pad_id: int | None = None  # for padding that comes without a mask
    pad_is_end: bool = False  # whether the first of those ids is the text's end token, as in CLIP
    discarded: Sequence[Layer] = ()  # outputs that the pipeline takes and then throws away, which get zeros

    @property
    def names(self) -> str:
        return ", ".join(map(output_name, [*self.layers, *filter(None, [self.pooled])]))

    def text_length(self, ids: Tensor, masked: int) -> int:
        """How many of the ids come before the padding. With neither a pipeline nor `pad_id`, it counts as text."""
        if not self.by_pipeline and self.pad_id is None:
            return len(ids)
        if masked or self.pad_id is None:
            return len(ids) - masked
        others = (ids != self.pad_id).nonzero()
        before_padding = int(others[-1]) + 1 if len(others) else 0
        return min(max(before_padding + self.pad_is_end, 1), len(ids))


@dataclass
class Rows:
    """The N tokens that an adapter maps, which may be only some of each of B texts' tokens."""

    counts: list[int]
    positions: Tensor  # [N], in their texts
    is_text: Tensor  # [N]; False for padding, which attends to the text and is not attended to
    ids: Tensor | None  # [N], the teacher's
    padding: Tensor  # [N]: how many positions of padding each row's text has
    firsts: Tensor  # the rows that are at position 0
    to_batch: Tensor  # [B, L]: the row at each place of a padded batch
    from_batch: Tensor  # [N]: each row's place in that batch, flattened
    visible: Tensor  # [B, L]: whether a place is attended to

    ON_THE_DEVICE = ("positions", "ids", "padding", "firsts", "to_batch", "from_batch", "visible")

    @classmethod
    def of(cls, ids: Sequence[Tensor], positions: Sequence[Tensor], text_lengths: Sequence[int]) -> Rows:
        counts, joined = [len(own) for own in positions], torch.cat(list(positions))
        lengths = torch.tensor([text_lengths, list(map(len, ids))]).repeat_interleave(torch.tensor(counts), 1)
        own_ids = torch.cat([x[own] for x, own in zip(ids, positions, strict=True)])
        return cls.laid_out(counts, joined, joined < lengths[0], own_ids, lengths[1] - lengths[0])

    @classmethod
    def one_each(cls, texts: int) -> Rows:
        """For pooled outputs. None of them is a first token."""
        ones = torch.ones(texts, dtype=torch.long)
        return cls.laid_out([1] * texts, ones, ones.bool(), None, 0 * ones)

    @classmethod
    def laid_out(
        cls, counts: list[int], positions: Tensor, is_text: Tensor, ids: Tensor | None, padding: Tensor
    ) -> Rows:
        lengths, steps = torch.tensor(counts)[:, None], torch.arange(max(counts))
        to_batch, is_real = lengths.cumsum(0) - lengths + steps.minimum(lengths - 1), steps < lengths
        firsts, from_batch = (positions == 0).nonzero()[:, 0], is_real.flatten().nonzero()[:, 0]
        return cls(counts, positions, is_text, ids, padding, firsts, to_batch, from_batch, is_text[to_batch] & is_real)

    def shown(self) -> Tensor:
        """`is_text`, on the device and for every row."""
        return self.visible.flatten().index_select(0, self.from_batch)

    def to(self, device: torch.device, non_blocking: bool = True) -> Rows:
        fields: dict[str, Any] = vars(self).copy()
        for name in self.ON_THE_DEVICE:
            fields[name] = None if fields[name] is None else fields[name].to(device, non_blocking=non_blocking)
        return Rows(**fields)


@dataclass
class AdapterShape:
    layers: list[int]
    student_width: int
    teacher_width: int
    width: int
    dropout: float
    attention_blocks: int
    causal: bool
    max_len: int
    token_width: int = 0  # of an embedding of the teacher's token, which is read beside the student's layers
    vocabulary: int = 0
    padding_width: int = 0  # how many features say how much padding the text has: one for each time that it doubles
    neighbours: int = 0  # on either side
    padding_map: bool = False

    @property
    def features(self) -> int:
        return len(self.layers) * self.student_width + self.token_width + self.padding_width


class Adapter(nn.Module):
    """A linear map plus a residual MLP, which starts at zero, between standardised features and targets.

    A text's first token is an attention sink, whose activations can be a hundred times larger and point elsewhere.
    So it has statistics of its own (row 1 of each buffer) and its own linear map.
    With `padding_map`, so has the padding (row 2), which would otherwise outweigh the text.
    """

    feature_mean: Tensor
    feature_std: Tensor
    target_mean: Tensor
    target_std: Tensor
    token_table: Tensor

    def __init__(self, shape: AdapterShape) -> None:
        super().__init__()
        self.shape, kinds = shape, 3 if shape.padding_map else 2
        self.register_buffer("feature_mean", torch.zeros(kinds, shape.features))
        self.register_buffer("feature_std", torch.ones(kinds, shape.features))
        self.register_buffer("target_mean", torch.zeros(kinds, shape.teacher_width))
        self.register_buffer("target_std", torch.ones(kinds, 1))
        if shape.token_width:
            self.register_buffer("token_table", torch.zeros(shape.vocabulary, shape.token_width))
        self.linear = LinearMaps(shape)
        self.up = nn.Linear(shape.features, shape.width)
        self.down = nn.Linear(shape.width, shape.teacher_width)
        nn.init.zeros_(self.down.weight)
        nn.init.zeros_(self.down.bias)
        self.context = Context(shape) if shape.attention_blocks else None
        self.neighbours = Neighbours(shape) if shape.neighbours else None

    def normalise(self, features: Tensor, ids: Tensor | None, padding: Tensor) -> Tensor:
        """RMS-normalises each layer of each token, which scales down attention sinks, and adds the rest: [N, F].

        It computes in fp32, because the squares overflow fp16.
        """
        shape, device = self.shape, features.device
        by_layer = features.float().unflatten(1, (len(shape.layers), -1))
        parts = [F.rms_norm(by_layer, [shape.student_width]).flatten(1)]
        if ids is not None and shape.token_width:
            parts.append(self.token_table.index_select(0, ids.to(device, non_blocking=True)))
        if shape.padding_width:
            doublings = (padding.to(device, non_blocking=True) + 1).log2()
            parts.append((doublings[:, None] - torch.arange(shape.padding_width, device=device)).clamp(0, 1))
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def forward(self, features: Tensor, rows: Rows) -> Tensor:
        """Maps features [N, F] to fp32 predictions [N, D]."""
        normal, firsts = self.normalise(features, rows.ids, rows.padding), rows.firsts
        is_text = rows.shown()[:, None]

        def own(statistic: Tensor) -> Tensor:
            return torch.where(is_text, statistic[0], statistic[2]) if self.shape.padding_map else statistic[0]

        x_first = (normal.index_select(0, firsts) - self.feature_mean[1]) / self.feature_std[1]
        x = ((normal - own(self.feature_mean)) / own(self.feature_std)).index_copy(0, firsts, x_first)
        x = x.to(self.up.weight.dtype)
        hidden = self.up(F.dropout(x, self.shape.dropout, self.training))
        hidden = F.gelu(self.neighbours(hidden, rows) if self.neighbours else hidden)
        if self.context:
            hidden = hidden + self.context(hidden, rows)
        residual = self.down(hidden).float()
        y, y_first = self.linear(x, x_first.to(x.dtype), is_text)
        y = (y + residual) * own(self.target_std) + own(self.target_mean)
        y_first = (y_first + residual.index_select(0, firsts)) * self.target_std[1] + self.target_mean[1]
        return y.index_copy(0, firsts, y_first)


class LinearMaps(nn.Module):
    """A module of its own, since CPU offload fetches a module's weights only when it is called."""

    def __init__(self, shape: AdapterShape) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.zeros(shape.teacher_width, shape.features))
        self.rest = nn.Parameter(torch.zeros(shape.teacher_width, shape.features))
        self.padding = nn.Parameter(torch.zeros(shape.teacher_width, shape.features)) if shape.padding_map else None

    def forward(self, x: Tensor, x_first: Tensor, is_text: Tensor) -> tuple[Tensor, Tensor]:
        y = F.linear(x, self.rest)
        if self.padding is not None:
            y = torch.where(is_text, y, F.linear(x, self.padding))
        return y, F.linear(x_first, self.first)


class Neighbours(nn.Module):
    """A convolution of each channel over a text's tokens. Much of what the student gets wrong lies in the next few."""

    def __init__(self, shape: AdapterShape) -> None:
        super().__init__()
        before = range(1, shape.neighbours + 1)
        self.offsets = [*before] if shape.causal else [*before, *(-offset for offset in before)]
        self.weight = nn.Parameter(0.15 * torch.randn(len(self.offsets) * shape.width))  # as a vector, not for Muon

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        """Transforms x [N, width]. Positions begin anew with each text, so they show which rows are neighbours."""
        is_text, mixed = rows.shown(), x
        for offset, weight in zip(self.offsets, self.weight.to(x.dtype).chunk(len(self.offsets)), strict=True):
            is_there = is_text & is_text.roll(offset) & (rows.positions.roll(offset) == rows.positions - offset)
            mixed = mixed + weight * x.roll(offset, 0).masked_fill(~is_there[:, None], 0)
        return mixed


class Context(nn.Module):
    """Attention blocks through which a token's prediction draws on the other tokens of its text."""

    def __init__(self, shape: AdapterShape) -> None:
        super().__init__()
        heads = math.ceil(shape.width / HEAD_WIDTH)
        width = min(BLOCK_WIDTH, heads * HEAD_WIDTH)
        self.causal, self.max_len = shape.causal, shape.max_len
        self.enter = nn.Linear(shape.width, width)
        self.position = nn.Embedding(shape.max_len, width)
        nn.init.normal_(self.position.weight, std=0.1)
        self.blocks = nn.ModuleList(Block(width) for _ in range(shape.attention_blocks))
        self.leave = nn.Linear(width, shape.width)

    def forward(self, hidden: Tensor, rows: Rows) -> Tensor:
        mask = rows.visible[:, None, None]
        if self.causal:
            steps = torch.arange(mask.shape[-1], device=mask.device)
            mask = mask & (steps[:, None] >= steps)
        x = self.enter(hidden) + self.position(rows.positions.clamp(max=self.max_len - 1))
        for block in self.blocks:
            x = block(x, rows.to_batch, rows.from_batch, mask)
        return self.leave(x)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, to_batch: Tensor, from_batch: Tensor, mask: Tensor) -> Tensor:
        """Transforms x [N, width]. The indices move its rows into a padded batch, and back."""
        qkv = self.qkv(self.norm(x)).index_select(0, to_batch.flatten()).unflatten(0, to_batch.shape)
        q, k, v = qkv.unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)  # each [B, H, L, HEAD_WIDTH]
        mixed = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
        x = x + self.out(mixed.flatten(0, 1).index_select(0, from_batch).flatten(1))
        return x + self.mlp(x)


def pad(ids: Sequence[Tensor], masked: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Ids padded on the right, and their attention mask, which also hides each text's last `masked` positions."""
    padded = pad_sequence(list(ids), batch_first=True)
    visible = torch.tensor([len(row) - hidden for row, hidden in zip(ids, masked, strict=True)])
    return padded, (torch.arange(padded.shape[1]) < visible[:, None]).long()


def side_by_side(model: PreTrainedModel, layers: Sequence[Layer], **inputs: Any) -> tuple[Tensor, ModelOutput]:
    """Runs the model. Returns the layers concatenated, [B, L, len(layers) * D], and its whole output."""
    options = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
    found: dict[Layer, Tensor] = {}
    hook = None
    if BEFORE_NORM in layers:
        hook = model.norm.register_forward_pre_hook(lambda _, args: found.update({BEFORE_NORM: args[0]}))
    inner = [layer for layer in layers if layer not in (LAST, BEFORE_NORM)]
    kept = inner if inner and KEEPS_CHOSEN_STATES else bool(inner)
    try:
        output = model(**inputs, output_hidden_states=kept, **options)
    finally:
        if hook:
            hook.remove()
    found[LAST] = output.last_hidden_state
    states = [found[layer] if layer in found else output.hidden_states[layer] for layer in layers]
    return torch.cat(states or [found[LAST][..., :0]], -1), output


class Bridge:
    """Lets a student with another tokenizer read the teacher's ids, through the text that they spell."""

    def __init__(self, teacher: str, student: str, context: int | None) -> None:
        """The tokenizers are given as JSON. `context` is the most tokens that the student reads at once."""
        self.texts, self.context = (teacher, student), context
        self._teacher, self._student = map(Tokenizer.from_str, self.texts)
        self._student.no_padding()
        self._student.no_truncation()
        self._student.encode_special_tokens = True  # one that is typed in a prompt is plain text

    def __call__(self, ids: Tensor, length: int) -> tuple[list[Tensor], Tensor]:
        """The student's inputs for the first `length` ids, and which of their tokens each of the ids reads: [L].

        That is the last student token that begins within or before the teacher's token. A teacher token that spells
        nothing, such as an unknown one, reads the one before it; at either end of the text, the student's outermost.
        """
        listed = ids[:length].tolist()
        beginnings = self._teacher.decode_batch([listed[:count] for count in range(1, length + 1)])
        text = beginnings[-1]
        windows, starts = self._windows(text)
        is_text = torch.tensor([not special for window in windows for special in window.special_tokens_mask])
        inputs = [torch.tensor(window.ids or [0]) for window in windows]  # an empty text may have no token at all
        if not is_text.any():
            return inputs, torch.zeros(len(ids), dtype=torch.long)

        # Part of a character can decode to more than the whole of it does.
        ends = torch.tensor([len(beginning) for beginning in beginnings]).flip(0).cummin(0).values.flip(0)
        begun = torch.searchsorted(starts.cummax(0).values, ends)
        index = torch.cat([torch.zeros(1, dtype=torch.long), is_text.nonzero()[:, 0]])[begun]
        spelled = beginnings.index(text) + 1
        return inputs, torch.cat([index[:spelled], torch.full([len(ids) - spelled], len(is_text) - 1)])

    def _windows(self, text: str) -> tuple[list[Any], Tensor]:
        """The text in parts that fit the student, each with its special tokens; and where the other tokens begin."""
        encoding = self._student.encode(text, add_special_tokens=False)
        starts = torch.tensor([start for start, _ in encoding.offsets])  # `post_process` would trim them a second time
        if self.context:
            encoding.truncate(self.context - self._student.num_special_tokens_to_add(False))
        whole = self._student.post_process(encoding)
        return [whole, *whole.overflowing], starts


def student_inputs(
    ids: Sequence[Tensor], masked: Sequence[int], bridge: Bridge | None, outputs: Outputs
) -> tuple[Tensor, Tensor, Tensor]:
    """The student's ids and mask, [B, L]; and for each of the teacher's tokens, the row and column to read: [N, 2]."""
    inputs, hidden = list(ids), list(masked)
    picks: list[Tensor] = []
    if bridge:
        inputs = []
        for row, count in zip(ids, masked, strict=True):
            windows, index = bridge(row, min(outputs.text_length(row, count), len(row) - count))
            picks.append(index + sum(map(len, inputs)))
            inputs += windows
        hidden = [0] * len(inputs)
    padded, mask = pad(inputs, hidden)
    cells = (torch.arange(padded.shape[1]) < torch.tensor([len(row) for row in inputs])[:, None]).nonzero()
    return padded, mask, cells[torch.cat(picks)] if bridge else cells


def student_features(
    student: PreTrainedModel,
    layers: Sequence[Layer],
    ids: Sequence[Tensor],
    masked: Sequence[int],
    bridge: Bridge | None,
    outputs: Outputs,
    device: torch.device,
) -> list[Tensor]:
    """For each text, the student's layers at each of the teacher's tokens: [L, F]."""
    padded, mask, cells = student_inputs(ids, masked, bridge, outputs)
    states, _ = side_by_side(student, layers, input_ids=padded.to(device), attention_mask=mask.to(device))
    places = cells[:, 0] * padded.shape[1] + cells[:, 1]
    return list(states.flatten(0, 1).index_select(0, places.to(states.device)).split([len(row) for row in ids]))


class StillhouseConfig(PreTrainedConfig):
    """Pipelines read sizes and switches from their encoder's config, so this one answers for the teacher's too."""

    model_type = "stillhouse_encoder"

    def __init__(self, **settings: Any) -> None:
        self.teacher = settings.pop("teacher", {})  # the numbers and switches of the teacher's config
        self.reading = settings.pop("reading", {})  # the fields of `Outputs`
        self.adapters = settings.pop("adapters", {})  # the fields of `AdapterShape`, for `adapter` and `pooler`
        self.student = settings.pop("student", {})  # its module and class in transformers, and its config
        self.pipeline = settings.pop("pipeline", None)  # the pipeline that it was trained for
        self.bridge = settings.pop("bridge", None)  # for a student with another tokenizer: its `context`
        self.strict = settings.pop("strict", True)  # whether to refuse what it did not learn
        super().__init__(**settings)

    def __getattr__(self, name: str) -> Any:
        teacher = self.__dict__.get("teacher", {})
        if name == "text_config" and teacher:
            return self
        if name not in teacher:
            raise AttributeError(f"neither this encoder's config nor its teacher's has {name!r}")
        return teacher[name]


class NotLearned(LookupError, ValueError):
    output: Layer | None = None


class Unlearned:
    """Stands for an output that was not learned. Pipelines may look at its shape, and any other use raises."""

    def __init__(self, output: Layer, outputs: Outputs, shape: tuple[int, ...]) -> None:
        self.output, self.outputs, self.shape, self.ndim = output, outputs, torch.Size(shape), len(shape)

    def refuse(self, *_: object) -> NoReturn:
        error = NotLearned(f"this encoder did not learn {output_name(self.output)}; it learned {self.outputs.names}")
        error.output = self.output
        raise error

    __getitem__ = __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = refuse

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(Tensor, name) and not name.startswith("_"):
            self.refuse()
        raise AttributeError(name)

    def to(self, *_: object, **__: object) -> Unlearned:
        return self

    @classmethod
    def __torch_function__(cls, _: object, __: object, args: Sequence[Any] = (), kwargs: object = None) -> NoReturn:
        flat = (item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg]))
        for item in flat:
            if isinstance(item, cls):
                item.refuse()
        raise NotLearned("an output that this encoder did not learn was used")


class HiddenStates(tuple):
    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return found.refuse() if isinstance(found, Unlearned) else found


class FinalNorm(nn.Module):
    """Returns nothing, so that we can tell when a pipeline's hook has put the norm's input in place of its output."""

    def forward(self, _: object) -> None:
        return None


@dataclass
class EncoderOutput(ModelOutput):
    """The order is that of the teachers' outputs, since some pipelines take them by number."""

    text_embeds: Any = None
    last_hidden_state: Any = None
    pooler_output: Any = None
    hidden_states: Any = None
    attentions: None = None


def output_name(output: Layer) -> str:
    if isinstance(output, str):
        return "the last layer before its norm" if output == BEFORE_NORM else output
    return "last_hidden_state" if output == LAST else f"hidden_states[{output}]"


class TextEncoder(nn.Module):
    """What a pipeline sees of its text encoder. A subclass supplies `states`."""

    config: StillhouseConfig
    dtype: torch.dtype
    device: torch.device

    def add_hook_points(self) -> None:
        """Some pipelines hook `model.language_model.norm` or `.layers[-1]`, to get the last layer before its norm."""
        self.layers, self.norm = nn.ModuleList([nn.Identity()]), FinalNorm()

    @property
    def model(self) -> TextEncoder:
        return self

    language_model = model

    @property
    def outputs(self) -> Outputs:
        return Outputs(**self.config.reading)

    def states(self, ids: Tensor, mask: Tensor | None) -> dict[Layer, Tensor]:
        """For ids [B, L]: each layer [B, L, D] that there is, and any pooled output [B, P] under its name."""
        raise NotImplementedError

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **_: object,
    ) -> ModelOutput | tuple[Any, ...]:
        outputs, states = self.outputs, self.states(input_ids, attention_mask)

        def layer(key: Layer, *aliases: Layer, shape: Sequence[int] = input_ids.shape) -> Any:
            found = next((states[name] for name in (key, *aliases) if name in states), None)
            if found is not None or not self.config.strict:
                return found
            shape = (*shape, self.config.projection_dim if key == "text_embeds" else self.config.hidden_size)
            if key in outputs.discarded:
                return next(iter(states.values())).new_zeros(shape)
            return Unlearned(key, outputs, shape)

        count = outputs.depth + 1
        hidden_states = [layer(i, i - count) for i in range(count - 1)]
        if outputs.by_pipeline:
            hidden_states.append(layer(count - 1))
            last = layer(LAST)
        else:  # the learned layers side by side, whichever they are
            hidden_states.append(layer(count - 1, LAST))
            last = torch.cat([states[key] for key in outputs.layers], -1)
        if (unnormalised := self.norm(self.layers[-1](layer(BEFORE_NORM)))) is not None:
            last = hidden_states[-1] = unnormalised

        returned = {"last_hidden_state": last}
        if outputs.by_pipeline:
            pooled = "text_embeds" if self.config.is_projected else "pooler_output"
            returned[pooled] = layer(pooled, shape=input_ids.shape[:1])
        if output_hidden_states:
            returned["hidden_states"] = HiddenStates(hidden_states)
        output = EncoderOutput(**returned)
        return output.to_tuple() if return_dict is False else output


class StillhouseEncoder(PreTrainedModel, TextEncoder):
    config: StillhouseConfig
    student: Any
    config_class = StillhouseConfig
    base_model_prefix = "stand_in"
    # 16 bits are too few for the adapters' statistics. These are patterns, and BERT has a `pooler` of its own.
    _keep_in_fp32_modules_strict = ("^adapter", "^pooler")
    bridge: Bridge | None = None
    # `stillhouse.load_encoder` sets these. `prompts` gives each text's ids, masked count, and the positions to return.
    tokenizer: Any = None
    prompts: Callable[[list[str]], list[tuple[Tensor, int, Tensor | slice]]] | None = None

    def __init__(
        self, config: StillhouseConfig, student: PreTrainedModel | None = None, **adapters: Adapter | None
    ) -> None:
        """Parts that are not given are built from the config, for `from_pretrained` to fill."""
        super().__init__(config)
        self.student = student or _new_student(config.student)
        adapters = adapters or {name: Adapter(AdapterShape(**shape)) for name, shape in config.adapters.items()}
        self.adapter, self.pooler = adapters.get("adapter"), adapters.get("pooler")
        self.add_hook_points()
        if "projection_dim" in config.teacher:  # as CLIP's has
            self.encoder = _clip_layer_names(self.outputs.depth)
        for module in self.modules() if student else ():
            module._is_hf_initialized = True  # type: ignore[assignment]  # or `post_init` would draw new weights
        self.post_init()  # type: ignore[operator]

    def get_input_embeddings(self) -> nn.Module:
        return self.student.get_input_embeddings()

    def load_adapter(self, *arguments: Any, **options: Any) -> Any:
        """A pipeline hands over the part of a LoRA that is for the teacher's layers. The student has others."""
        names = list(options.get("adapter_state_dict") or ())
        if not names or not all(name.startswith("encoder.") for name in names):
            return super().load_adapter(*arguments, **options)
        part = (self.config.pipeline or {}).get("component", "text encoder")
        unused = f"{len(names)} weights of this LoRA are unused, such as {names[0]}"
        warnings.warn(f"{unused}: they are for the {part} that was replaced. Its other parts apply", stacklevel=2)
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> StillhouseEncoder:
        """`.half()` and `.to(dtype)` leave the adapters in fp32."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        for child in self.children():
            child._apply(fn if child is self.student else keeping_dtype)
        return self

    def predict(self, ids: list[Tensor], masked: list[int], device: torch.device) -> tuple[Tensor, Tensor | None]:
        """The states of all texts' tokens in one row, [N, D], and any pooled outputs, [B, P]."""
        outputs, lengths = self.outputs, [len(row) for row in ids]
        context = None if self.bridge else getattr(self.student.config, "max_position_embeddings", None)
        if self.config.strict and max(lengths) > max(context or math.inf, outputs.max_len):
            raise NotLearned(
                f"this encoder's student reads at most {context} tokens, and got {max(lengths)}; "
                "shorten the prompt, or lower the pipeline's max_sequence_length"
            )
        layers = (self.adapter or self.pooler).shape.layers  # type: ignore[union-attr]
        features = student_features(self.student, layers, ids, masked, self.bridge, outputs, device)
        ends = [outputs.text_length(*text) for text in zip(ids, masked, strict=True)]
        states, pooled = features[0].new_zeros(sum(lengths), 0), None
        if self.adapter:
            rows = Rows.of(ids, [torch.arange(length) for length in lengths], ends)
            states = self.adapter(torch.cat(features), rows.to(features[0].device))
        if self.pooler:
            last_tokens = torch.stack([row[end - 1] for row, end in zip(features, ends, strict=True)])
            pooled = self.pooler(last_tokens, Rows.one_each(len(ids)).to(last_tokens.device)).to(self.dtype)
        states = states.to(self.dtype)
        if self.dtype == torch.float16 and not all(x.isfinite().all() for x in (states, pooled) if x is not None):
            raise OverflowError("this encoder overflows float16; load it, and any pipeline, with dtype=torch.bfloat16")
        return states, pooled

    def states(self, ids: Tensor, mask: Tensor | None) -> dict[Layer, Tensor]:
        """Masked positions are moved to the end, as in training. They get zeros unless they were learned."""
        outputs = self.outputs
        device = ids.device if self.device.type == "meta" else self.device  # offloaded weights are on no device
        ids = ids.cpu()
        visible = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool().cpu()
        order = (~visible).byte().argsort(dim=1, stable=True)
        counts = visible.sum(1).clamp(min=1).tolist()
        kept = [row[:count] if outputs.padding == "none" else row for row, count in zip(order, counts, strict=True)]
        masked = [ids.shape[1] - count if outputs.padding == "masked" else 0 for count in counts]
        rows, pooled = self.predict([own[columns] for own, columns in zip(ids, kept, strict=True)], masked, device)

        places = torch.cat([number * ids.shape[1] + columns for number, columns in enumerate(kept)])
        states = rows.new_zeros(ids.numel(), rows.shape[1]).index_copy(0, places.to(rows.device), rows)
        states = states.unflatten(0, ids.shape)
        if outputs.padding == "none":
            states = states * visible.to(states.device)[..., None]
        found = dict(zip(outputs.layers, states.chunk(len(outputs.layers) or 1, -1), strict=False))
        return found | ({outputs.pooled: pooled} if outputs.pooled and pooled is not None else {})

    @torch.no_grad()
    def encode(self, texts: list[str] | str) -> list[Tensor]:
        """One [L, D] tensor per text, formatted as in training. If only a pooled output was learned, L is 1."""
        if self.prompts is None:
            raise NotImplementedError("`encode` needs stillhouse.load_encoder, on a folder that has the tokenizer")
        texts = [texts] if isinstance(texts, str) else list(texts)
        encoded: list[Tensor] = []
        for start in range(0, len(texts), ENCODE_BATCH):
            ids, masked, positions = zip(*self.prompts(texts[start : start + ENCODE_BATCH]), strict=True)
            states, pooled = self.predict(list(ids), list(masked), self.device)
            if pooled is not None and not self.adapter:
                encoded += pooled.split(1)
            else:
                encoded += [own[some] for own, some in zip(states.split(list(map(len, ids))), positions, strict=True)]
        return encoded

    @classmethod
    def from_pretrained(cls, name: str | Path, *arguments: Any, **options: Any) -> Any:
        loaded = super().from_pretrained(name, *arguments, **options)
        encoder = loaded[0] if options.get("output_loading_info") else loaded
        encoder.load_bridge(name, **{key: options[key] for key in HUB_OPTIONS if key in options})
        return loaded

    def load_bridge(self, name: str | Path, **hub_options: Any) -> None:
        if self.config.bridge:
            teacher, student = (
                Path(cached_file(name, file, **hub_options)).read_text("utf-8") for file in BRIDGE_FILES
            )
            self.bridge = Bridge(teacher, student, self.config.bridge["context"])

    def save_bridge(self, folder: str | Path) -> None:
        for file, text in zip(BRIDGE_FILES, self.bridge.texts, strict=True) if self.bridge else ():
            Path(folder, file).write_text(text, "utf-8")

    def save(self, folder: Path) -> None:
        self.save_pretrained(folder)

    def save_pretrained(self, save_directory: str | Path, **options: Any) -> None:
        """Also saves this file, and the tokenizer if there is one."""
        names = {"AutoConfig": StillhouseConfig.__name__, "AutoModel": StillhouseEncoder.__name__}
        self.config.auto_map = {auto: f"{MODULE}.{name}" for auto, name in names.items()}
        super().save_pretrained(save_directory, **options | {"save_original_format": False})
        if Path(save_directory).resolve() != Path(__file__).parent.resolve():
            shutil.copyfile(__file__, Path(save_directory, f"{MODULE}.py"))
        self.save_bridge(save_directory)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(save_directory)


def _clip_layer_names(depth: int) -> nn.Module:
    """Empty modules, named as CLIP's layers are. diffusers raises on a LoRA for CLIP unless it finds those names."""
    parts = {"self_attn": ("q_proj", "k_proj", "v_proj", "out_proj"), "mlp": ("fc1", "fc2")}

    def layer() -> nn.Module:
        return nn.ModuleDict({part: nn.ModuleDict({name: nn.Identity() for name in parts[part]}) for part in parts})

    return nn.ModuleDict({"layers": nn.ModuleList(layer() for _ in range(depth))})


def _new_student(student: dict[str, Any]) -> PreTrainedModel:
    if not student["module"].startswith("transformers."):
        raise ValueError("this encoder's student has code of its own; load it with stillhouse.load_encoder")
    if student["attention"] not in (None, "eager"):  # any other may name a kernel to download
        raise ValueError(f"this encoder's student cannot have {student['attention']!r} as its attention")
    kind = _class_in_transformers(student["module"], student["class"], PreTrainedModel)
    config_module = f"transformers.{student['config_module']}"
    config_kind = _class_in_transformers(config_module, student["config_class"], PreTrainedConfig)
    return kind(config_kind(**student["config"], attn_implementation=student["attention"]))


def _class_in_transformers(module: str, name: str, base: type) -> Any:
    """The names are from a config, which may be anyone's. So they can stand only for a model's or a config's class."""
    is_a_models = re.fullmatch(r"transformers\.models\.\w+\.(modeling|configuration)_\w+", module)
    found = getattr(importlib.import_module(module), name, None) if is_a_models else None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"this encoder's config names {module}.{name}, which is no {base.__name__} of transformers")
    return found


# A saved pipeline names each part's module, and loads it from a file of that name in the part's folder.
StillhouseEncoder.__module__ = MODULE
sys.modules.setdefault(MODULE, sys.modules[__name__])
