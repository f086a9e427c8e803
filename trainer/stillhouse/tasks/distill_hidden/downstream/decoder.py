"""A sequence-to-sequence teacher's own decoder as the downstream model. It is fed the prompt, to read it back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stillhouse.corpus.batching import group_by_length
from stillhouse.corpus.examples import Example
from stillhouse.errors import UserError
from stillhouse.models import fingerprints, loading, locate
from stillhouse.models.footprint import USUAL_ACTIVATIONS
from stillhouse.models.modeling_stillhouse import pad
from stillhouse.recipe.teacher import Teacher
from stillhouse.stages.first_model import config_of
from stillhouse.targets.shard import Targets

if TYPE_CHECKING:
    from transformers import PreTrainedModel

BATCH_TOKENS = 512
LOGIT_BUFFERS = 5


def has_decoder(spec: Teacher) -> bool:
    """Whether the teacher is a sequence-to-sequence model, and the targets are the states that its decoder reads."""
    from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING as SEQUENCE_TO_SEQUENCE

    is_whole = bool(spec.name) and not spec.weights
    return is_whole and spec.layers == [-1] and type(config_of(spec)) in SEQUENCE_TO_SEQUENCE


def decoder_bytes(spec: Teacher, dtype: torch.dtype) -> float:
    """Its weights, and one batch's activations."""
    from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING as SEQUENCE_TO_SEQUENCE

    if spec.weights:
        raise UserError("downstream needs the teacher's decoder, and teacher.weights gives none; set downstream=null")
    if not has_decoder(spec):
        raise UserError(
            "downstream needs a model that reads what is learned: teacher.pipeline, "
            "or a sequence-to-sequence teacher such as T5 with teacher.layers=[-1]"
        )
    config = config_of(spec)
    with torch.device("meta"):
        model = _without_encoder(SEQUENCE_TO_SEQUENCE[type(config)](config))
    sizes = getattr(config, "decoder", config)
    activations = USUAL_ACTIVATIONS * sizes.hidden_size * sizes.num_hidden_layers * dtype.itemsize
    return model.num_parameters() * dtype.itemsize + BATCH_TOKENS * (activations + 4 * LOGIT_BUFFERS * sizes.vocab_size)


def _without_encoder(model: PreTrainedModel) -> PreTrainedModel:
    encoder = model.get_encoder()
    for name, _ in list(encoder.named_children()):
        delattr(encoder, name)
    return model


class Decoder:
    metric_names: tuple[str, ...] = ("kl", "top1")

    def __init__(self, spec: Teacher, weights: str | None, dtype: torch.dtype, device: torch.device) -> None:
        from transformers import AutoModelForSeq2SeqLM

        folder = locate.fetch_model(spec)
        model = loading.load_as(AutoModelForSeq2SeqLM, folder, spec.model_copy(update={"quantize": None}), dtype)
        if weights:
            fingerprints.require_weights(folder, weights)
        if device.type == "cpu":  # on short prompts in bf16, SDPA's backward pass takes ten times as long
            model.set_attn_implementation("eager")
        self.model = _without_encoder(model).to(device).eval().requires_grad_(False)
        self.dtype, self.device = dtype, device
        self.start = getattr(model.config, "decoder_start_token_id", None) or model.config.pad_token_id or 0

    def batches(self, examples: list[Example]) -> Iterator[list[int]]:
        return iter(group_by_length([len(example.ids) for example in examples], BATCH_TOKENS))

    def compare(self, examples: list[Example], states: list[Targets], step: int | None) -> Tensor:
        ids, mask = (x.to(self.device) for x in pad([e.ids for e in examples], [e.masked for e in examples]))
        with torch.no_grad():
            wanted = self._log_probabilities(ids, mask, [e.y for e in examples if e.y is not None])
        found = self._log_probabilities(ids, mask, [own["y"] for own in states])
        kl = (wanted.exp() * (wanted - found)).sum(-1)
        metrics = torch.stack([kl, wanted.argmax(-1) == found.argmax(-1)], -1)
        return (metrics * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def write(self, example: Example, states: Tensor, most: int) -> list[int]:
        """What the decoder writes by itself from these states, taking the likeliest token each time."""
        from transformers.modeling_outputs import BaseModelOutput

        mask = pad([example.ids], [example.masked])[1].to(self.device)
        encoded = BaseModelOutput(last_hidden_state=states[None].to(self.device, self.dtype))
        settings = {"max_new_tokens": most, "do_sample": False, "num_beams": 1, "decoder_start_token_id": self.start}
        with torch.autocast(self.device.type, enabled=False):
            return self.model.generate(encoder_outputs=encoded, attention_mask=mask, **settings)[0].tolist()

    def _log_probabilities(self, ids: Tensor, mask: Tensor, states: list[Tensor]) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):  # T5 keeps some layers in fp32, as fp16 would overflow
            encoded = pad_sequence([y.to(self.device, self.dtype) for y in states], batch_first=True)
            shifted = F.pad(ids[:, :-1], (1, 0), value=self.start)
            output = self.model(
                encoder_outputs=(encoded,), attention_mask=mask, decoder_input_ids=shifted, use_cache=False
            )
        return output.logits.float().log_softmax(-1)
