"""Loading transformers models as language models or as text towers."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from stillhouse.errors import UserError, first_line
from stillhouse.files import storage
from stillhouse.models import locate, own_code, weight_sets
from stillhouse.models.refusing import refusing
from stillhouse.recipe.hints import did_you_mean, nearest
from stillhouse.recipe.model import Pretrained

if TYPE_CHECKING:
    from transformers import (
        AutoModel,
        AutoModelForCausalLM,
        AutoModelForTextEncoding,
        BitsAndBytesConfig,
        GenerationConfig,
        PreTrainedConfig,
        PreTrainedModel,
        PreTrainedTokenizerFast,
    )

SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def hide_progress_bars() -> None:
    """Hides the progress bars for loading and saving, but keeps those for downloads."""
    from huggingface_hub.utils import enable_progress_bars
    from transformers.utils import logging

    logging.disable_progress_bar()
    enable_progress_bars()


def load_config(folder: Path, spec: Pretrained) -> PreTrainedConfig:
    from transformers import AutoConfig

    with refusing(f"{spec.name}: cannot load its config"), own_code.naming_it(folder):
        return AutoConfig.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)


def new_config(
    settings: dict[str, Any], tokenizer: PreTrainedTokenizerFast, vocabulary: int, max_len: int
) -> PreTrainedConfig:
    """The config that `model.config` describes. Vocabulary size and special ids come from the tokenizer."""
    from transformers import CONFIG_MAPPING

    settings = dict(settings)
    model_type = settings.pop("model_type")
    if model_type not in CONFIG_MAPPING:
        hint = did_you_mean(nearest(str(model_type), CONFIG_MAPPING.keys()))
        raise UserError(f"model.config.model_type: transformers has no {model_type!r}{hint}")
    kind = CONFIG_MAPPING[model_type]
    known = {*kind().to_dict(), *kind.attribute_map, "rope_theta", "rope_scaling", "head_dim", "tie_word_embeddings"}
    for name in settings:  # transformers would accept a mistyped key and ignore it
        if name not in known:
            raise UserError(f"model.config.{name} is no setting of {model_type}{did_you_mean(nearest(name, known))}")
    special = {name: getattr(tokenizer, name, None) for name in SPECIAL_IDS}
    if special["pad_token_id"] in (special["bos_token_id"], special["eos_token_id"]):
        special["pad_token_id"] = None  # or that token's embedding would stay at zero
    context = kind.attribute_map.get("max_position_embeddings", "max_position_embeddings")
    sizes = {"vocab_size": vocabulary}
    if context in known:
        sizes[context] = max_len
    if "num_key_value_heads" in known and "num_attention_heads" in settings:  # the default is sized for a large model
        sizes["num_key_value_heads"] = settings["num_attention_heads"]
    try:
        return kind(**(sizes | special | settings))
    except Exception as error:  # config classes raise several exception types
        raise UserError(f"model.config: {' '.join(str(error).split())}") from None


def context_length(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def is_quantized(config: PreTrainedConfig) -> bool:
    """Whether the checkpoint's weights were quantized by bitsandbytes."""
    quantization = getattr(config, "quantization_config", None) or {}
    return quantization.get("quant_method") == "bitsandbytes"


def require_exportable(model: PreTrainedModel, spec: Pretrained) -> None:
    """Raises if the weights are still quantized after loading, unless by bitsandbytes, the one format we export.

    transformers dequantizes some formats as it loads them, and those pass.
    """
    if getattr(model, "is_quantized", False) and model.quantization_method != "bitsandbytes":
        raise UserError(f"the weights of {spec.name} are quantized in a way that we cannot export; name the original")


def load_generation_config(file: Path) -> GenerationConfig:
    from transformers import GenerationConfig

    with refusing(f"{file} has no generation settings"):
        return GenerationConfig.from_pretrained(file.parent, file.name)


def plain_attention(config: PreTrainedConfig) -> str | None:
    """The built-in attention to use: None for transformers' default, or eager for a soft cap, which SDPA lacks."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def new_causal_lm(config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    from transformers import AutoModelForCausalLM

    hide_progress_bars()
    try:
        return AutoModelForCausalLM.from_config(
            config,
            dtype=torch.float32,
            attn_implementation=plain_attention(config),
            trust_remote_code=trust_remote_code,
        )
    except Exception as error:  # model code can raise anything on a bad setting
        raise UserError(
            f"model.config: cannot build a causal language model from it: {type(error).__name__}: {first_line(error)}"
        ) from None


def load_causal_lm(folder: Path, spec: Pretrained, dtype: torch.dtype | str, **placement: object) -> PreTrainedModel:
    from transformers import AutoModelForCausalLM

    return _load(AutoModelForCausalLM, folder, spec, dtype, placement)


def load_exported_lm(
    folder: Path, spec: Pretrained, base: Pretrained | None, dtype: torch.dtype, device: torch.device
) -> PreTrainedModel:
    """An export that holds only a LoRA is loaded onto its quantized `base`, by default the one that it names."""
    from peft import PeftModel

    placement = {"device_map": {"": device}}
    if (folder / "config.json").is_file():
        return load_causal_lm(folder, spec, dtype, **placement)
    own_code.refuse_importing_adapter(folder / "adapter")
    with refusing(f"{folder}: cannot load its LoRA"):
        named = storage.read_json(folder / "adapter" / locate.ADAPTER_CONFIG)["base_model_name_or_path"]
        if not base and named.startswith("./") and not Path(named).exists():
            raise UserError(
                f"{folder} is a LoRA for the model {named}; start from the folder that has that, "
                f"or write its path as base_model_name_or_path in adapter/{locate.ADAPTER_CONFIG}"
            )
        base = base or Pretrained(name=named, trust_remote_code=spec.trust_remote_code)
        model = load_causal_lm(locate.fetch_model(base), base, "auto", **placement)
        model = PeftModel.from_pretrained(model, folder / "adapter").get_base_model()
        model.generation_config = load_generation_config(folder / "generation_config.json")
    return model


def load_tower(folder: Path, spec: Pretrained, dtype: torch.dtype | str, **placement: object) -> PreTrainedModel:
    """The part of a model that turns ids into hidden states: no head, no decoder and no vision tower."""
    return _text_part(_load(tower_class(load_config(folder, spec)), folder, spec, dtype, placement))


def load_as(
    kind: type[PreTrainedModel], folder: Path, spec: Pretrained, dtype: torch.dtype | str, **placement: object
) -> PreTrainedModel:
    return _load(kind, folder, spec, dtype, placement)


def tower_of(model: PreTrainedModel) -> PreTrainedModel:
    """What `load_tower` would give, of a model that is loaded whole."""
    return _text_part(model.base_model if model.can_generate() else model)


def new_tower(config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    hide_progress_bars()
    options = {"attn_implementation": plain_attention(config), "trust_remote_code": trust_remote_code}
    return _text_part(tower_class(config).from_config(config, dtype=torch.float32, **options))


def language_model_class(config: PreTrainedConfig) -> Any:
    """transformers lists some, such as Qwen2.5-VL, only among the models that read pictures too."""
    import transformers as library

    is_listed = type(config) in library.MODEL_FOR_CAUSAL_LM_MAPPING
    reads_pictures = type(config) in library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    return library.AutoModelForImageTextToText if reads_pictures and not is_listed else library.AutoModelForCausalLM


def tower_class(config: PreTrainedConfig) -> type[AutoModel | AutoModelForTextEncoding]:
    from transformers import MODEL_FOR_TEXT_ENCODING_MAPPING, AutoModel, AutoModelForTextEncoding

    return AutoModelForTextEncoding if type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING else AutoModel


def _text_part(model: PreTrainedModel) -> PreTrainedModel:
    if hasattr(model.config, "text_config"):
        for name in ("language_model", "text_model"):
            if hasattr(model, name):
                return getattr(model, name)
        return model
    if hasattr(model, "decoder") and hasattr(model, "encoder"):
        return model.get_encoder()
    return model


def _load(
    auto_class: type[AutoModel | AutoModelForCausalLM | AutoModelForTextEncoding | PreTrainedModel],
    folder: Path,
    spec: Pretrained,
    dtype: torch.dtype | str,
    placement: dict[str, object],
) -> PreTrainedModel:
    hide_progress_bars()
    own_code.refuse_importing_adapter(folder)
    options = {
        "attn_implementation": plain_attention(load_config(folder, spec)),
        "trust_remote_code": spec.trust_remote_code,
        # On CUDA, transformers would download kernels now and in each train() or eval(), and they need a compiler.
        "use_kernels": False,
        "variant": weight_sets.variant_in(folder),
    }
    if spec.quantize:
        options["quantization_config"] = _quantization(spec.quantize, dtype)
    with refusing(f"{spec.name}: cannot load the model"), own_code.naming_it(folder):
        model, report = auto_class.from_pretrained(
            folder, dtype=dtype, output_loading_info=True, **options, **placement
        )
    require_none_missing(report["missing_keys"], model, spec)
    for layer in model.modules():
        # On a CPU with native bf16, bitsandbytes would repack 4-bit weights in eval mode, for a gradient-free kernel.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def require_none_missing(lacking: Iterable[str], model: PreTrainedModel, spec: Pretrained) -> None:
    """A pooler may be: many encoders are saved without one."""
    if missing := sorted(name for name in lacking if "pooler" not in name):
        raise UserError(
            f"{spec.name} lacks {len(missing)} weights that {type(model).__name__} needs, such as {missing[0]}"
        )


def _quantization(bits: str, dtype: torch.dtype | str) -> BitsAndBytesConfig:
    from transformers import BitsAndBytesConfig
    from transformers.utils import is_bitsandbytes_available

    if not is_bitsandbytes_available():
        raise UserError(f"quantize: {bits} needs bitsandbytes; run `pip install bitsandbytes`")
    if bits == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def length_boundary(config: dict[str, Any]) -> int | None:
    """The length beyond which LongRoPE, as in Phi-3, switches a whole batch to other frequencies."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(rope, dict) or rope.get("rope_type") != "longrope":
        return None
    return rope.get("original_max_position_embeddings") or config.get("original_max_position_embeddings")
