"""A model's config in llama.cpp's words. A setting that llama.cpp would ignore is refused."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import gguf
import torch
from torch import Tensor

from stillhouse.models import loading
from stillhouse.models.one_file.from_gguf import ARCHITECTURES
from stillhouse.models.to_gguf.refusal import cannot_write

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

WRITTEN = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")
FULL, SLIDING = "full_attention", "sliding_attention"
GEMMA_PERIOD = 6  # every sixth layer attends to all of the text
GEMMA_27B_LAYERS = 62  # by which llama.cpp knows the one Gemma 3 that scales its queries differently


@dataclass(frozen=True)
class Architecture:
    name: str  # llama.cpp's
    config: PreTrainedConfig  # of the text model

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Architecture:
        if loading.is_quantized(config):
            raise cannot_write("its base model is stored quantized, so there are no merged weights")
        if not type(config).__module__.startswith("transformers.") or getattr(config, "auto_map", None):
            raise cannot_write("it has code of its own")
        text = config.get_text_config() if config.model_type == "gemma3" else config
        if text.model_type not in WRITTEN:
            raise cannot_write(f"its model_type is {config.model_type}, and we write {', '.join(WRITTEN)}")
        if text is not config and text.final_logit_softcapping:
            raise cannot_write("it has a final_logit_softcapping, which transformers may not apply beside pictures")
        return cls(ARCHITECTURES[text.model_type][0], text)

    def __post_init__(self) -> None:
        self._require_fixed_settings()
        self._require_known_rope()

    @property
    def head_width(self) -> int:
        return getattr(self.config, "head_dim", None) or self._even_share

    @property
    def _even_share(self) -> int:
        return self.config.hidden_size // self.config.num_attention_heads

    def _rope(self, layer_type: str = FULL) -> dict[str, Any]:
        return self.config.rope_parameters[layer_type] if self.name == "gemma3" else self.config.rope_parameters

    def _fixed_settings(self) -> dict[str, object]:
        """What llama.cpp computes with, whatever the file says."""
        layers = self.config.num_hidden_layers
        if self.name == "gemma3":
            return {
                "hidden_activation": "gelu_pytorch_tanh",
                "attention_bias": False,
                "attn_logit_softcapping": None,
                "use_bidirectional_attention": False,
                "query_pre_attn_scalar": self._even_share if layers == GEMMA_27B_LAYERS else self.head_width,
                "layer_types": [SLIDING if (i + 1) % GEMMA_PERIOD else FULL for i in range(layers)],
            }
        if self.config.model_type == "llama":
            return {"hidden_act": "silu"}
        if self.config.model_type == "mistral":
            return {"hidden_act": "silu", "sliding_window": None}
        own = {"head_dim": self._even_share} if self.name == "qwen2" else {"attention_bias": False}
        return {"hidden_act": "silu", "layer_types": [FULL] * layers, **own}

    def _require_fixed_settings(self) -> None:
        for key, fixed in ({"is_causal": True} | self._fixed_settings()).items():
            value = getattr(self.config, key, fixed)
            if (value or None) != (fixed or None):
                raise cannot_write(f"its {key} is {value}, where llama.cpp would compute with {fixed}")

    def _require_known_rope(self) -> None:
        known = {FULL: ["default", "linear", "llama3"] if self.name == "llama" else ["default", "linear"]}
        if self.name == "gemma3":
            known[SLIDING] = ["default"]
        for layer_type, types in known.items():
            rope = self._rope(layer_type)
            if rope["rope_type"] not in types:
                raise cannot_write(f"its rope_type is {rope['rope_type']}, and we write {', '.join(types)}")
            if rope.get("partial_rotary_factor", 1) != 1:
                raise cannot_write("it has a partial_rotary_factor")

    def rope_divisors(self) -> Tensor | None:
        """Llama 3's scaling, as what each frequency is divided by: [head width / 2]."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        if self._rope()["rope_type"] != "llama3":
            return None
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](self.config)
        plain = self._rope()["rope_theta"] ** -(torch.arange(0, self.head_width, 2) / self.head_width)
        return plain / scaled

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        config, rope = self.config, self._rope()
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_width)
        writer.add_value_length(self.head_width)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_width)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope["factor"])
        if self.name == "gemma3":
            writer.add_sliding_window(config.sliding_window)
            writer.add_rope_freq_base_swa(self._rope(SLIDING)["rope_theta"])
            writer.add_float32("gemma3.rope.local.freq_base", self._rope(SLIDING)["rope_theta"])  # Ollama's key
            if config.final_logit_softcapping:
                writer.add_final_logit_softcapping(config.final_logit_softcapping)
