"""A transformers folder as one GGUF file, written a weight at a time."""

from __future__ import annotations

import math
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from stillhouse import console
from stillhouse.corpus.chat.generation import TextGenerator
from stillhouse.models import loading
from stillhouse.models.one_file.from_gguf import EMBEDDING
from stillhouse.models.stored_weights import Stored
from stillhouse.models.to_gguf.architecture import Architecture
from stillhouse.models.to_gguf.sampling import Sampling
from stillhouse.models.to_gguf.vocabulary import Vocabulary
from stillhouse.models.to_gguf.weights import HEAD, read_weights, stored_type
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.recipe.model import Pretrained

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig

# The type of the matrices, and that of the head, whose rounding goes straight into the logits.
KINDS = {"f16": (Type.F16, Type.F16), "q8_0": (Type.Q8_0, Type.Q8_0), "q4_0": (Type.Q4_0, Type.Q8_0)}


@dataclass(frozen=True)
class Written:
    """What whoever runs the file needs to know of it."""

    architecture: str
    vocabulary: Vocabulary
    sampling: Sampling

    def differences(self) -> list[str]:
        """Ollama runs two architectures with code of its own, which has its own rules for splitting text."""
        words = self.vocabulary
        is_foreign = {
            "qwen3": words.has_byte_fallback or words.rule != "qwen2",
            "gemma3": not words.has_byte_fallback or words.adds_space,
        }
        in_ollama = f"Ollama may split text differently, since this {self.architecture} has another family's tokenizer"
        return words.differences() + ([in_ollama] if is_foreign.get(self.architecture) else [])


def write_gguf(folder: Path, path: Path, kind: str, chats: bool = True) -> Written:
    """`kind` is a key of KINDS. Without `chats` the model continues text, even if its tokenizer has a template."""
    config = loading.load_config(folder, Pretrained(name=str(folder)))
    architecture = Architecture.of(config)
    tokenizer = load_tokenizer(folder)
    generator = TextGenerator(tokenizer, None, chats and bool(tokenizer.chat_template))
    settings = _generation_settings(folder, config)
    stop_ids = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    vocabulary = Vocabulary(generator, architecture.config.vocab_size, stop_ids)
    sampling = Sampling.of(settings)
    weights = read_weights(folder, config, architecture)

    with closing(gguf.GGUFWriter(path, architecture.name)) as writer:
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        architecture.add_to(writer)
        vocabulary.add_to(writer)
        sampling.add_to(writer)
        _write(writer, weights, _announce(writer, weights, kind))
    return Written(architecture.name, vocabulary, sampling)


def _generation_settings(folder: Path, config: PreTrainedConfig) -> GenerationConfig:
    from transformers import GenerationConfig

    file = folder / "generation_config.json"
    return loading.load_generation_config(file) if file.is_file() else GenerationConfig.from_model_config(config)


def _announce(writer: gguf.GGUFWriter, weights: Stored, kind: str) -> dict[str, Type]:
    """The file lists every weight's type before the first weight, so each is read twice."""
    usual, of_the_head = KINDS[kind]
    head, types = HEAD if HEAD in weights else EMBEDDING, {}
    for name, read in weights.items():
        weight = read()
        types[name] = stored_type(name, weight, of_the_head if name == head else usual)
        size = math.prod(gguf.quant_shape_to_byte_shape(weight.shape, types[name]))
        writer.add_tensor_info(name, tuple(weight.shape), np.dtype(np.float32), size, raw_dtype=types[name])
    return types


def _write(writer: gguf.GGUFWriter, weights: Stored, types: dict[str, Type]) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    with console.progress("Writing the GGUF", len(weights)) as update:
        for done, (name, read) in enumerate(weights.items(), 1):
            writer.write_tensor_data(gguf.quantize(read().numpy(), types[name]))
            update(done)
