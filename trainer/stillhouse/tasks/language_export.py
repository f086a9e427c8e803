"""What a language model's export needs in order to generate: its tokenizer, its stops, and the lines that use it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from stillhouse import console
from stillhouse.corpus.chat.generation import TextGenerator, stop_ids_of
from stillhouse.corpus.text import bpe
from stillhouse.files import storage
from stillhouse.models.loading import SPECIAL_IDS
from stillhouse.models.vocab.vocab_map import FILE_NAME

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def save_tokenizer_and_stops(generator: TextGenerator, model: PreTrainedModel, folder: Path) -> None:
    """Writes the tokenizer, and makes the model's generation settings stop where `answer` does."""
    (generator.tokenizer if generator.template else bpe.for_export(generator.tokenizer)).save_pretrained(folder)
    settings = model.generation_config
    settings._from_model_config = False  # or loading would rebuild them from config.json
    if generator.vocab_map:
        storage.write_json(folder / FILE_NAME, generator.vocab_map.old_to_new)
        bos, pad = (
            generator.model_ids([generator.tokenizer.bos_token_id]),
            generator.model_ids([generator.tokenizer.pad_token_id]),
        )
        settings.bos_token_id = bos[0] if bos else None
        settings.pad_token_id = pad[0] if pad else None
    ids = list(dict.fromkeys(generator.stop_ids + ([] if generator.vocab_map else stop_ids_of(model))))
    if len(ids) == 1:
        settings.eos_token_id = ids[0]
    else:
        settings.eos_token_id = ids or None
    if generator.stop_strings and not generator.vocab_map:
        settings.stop_strings = generator.stop_strings
    if not settings.do_sample:  # transformers warns if greedy decoding comes with sampling settings
        settings.temperature = settings.top_p = settings.top_k = None


def decode_greedily(model: PreTrainedModel) -> None:
    """Of its generation settings, only the special tokens stay. transformers' `pipeline` samples unless told not to."""
    settings = model.generation_config
    special_ids = {name: getattr(settings, name) for name in SPECIAL_IDS}
    model.generation_config = type(settings)(do_sample=False, **special_ids)


def generating_lines(generator: TextGenerator, folder: Path) -> list[str]:
    """Lines of Python that generate with `model`."""
    lines = [
        "import torch",
        "from transformers import AutoTokenizer",
        f"tokenizer = AutoTokenizer.from_pretrained({console.in_python(folder)})",
    ]
    if generator.template:
        chat = json.dumps([generator.template.written({"role": "user", "content": "Hello"})])
        lines.append(f'ids = tokenizer.apply_chat_template({chat}, add_generation_prompt=True)["input_ids"]')
    else:
        bos = "[tokenizer.bos_token_id] + " if generator.first_ids else ""
        lines.append(f'ids = {bos}tokenizer("Once", add_special_tokens=False).input_ids')
    if generator.vocab_map:
        lines += [
            "from stillhouse import VocabMap",
            f'vocab = VocabMap("{folder / FILE_NAME}", tokenizer)',
            "output = model.generate(torch.tensor([vocab.encode(ids)]), max_new_tokens=40)",
            "print(tokenizer.decode(vocab.decode(output[0].tolist())))",
        ]
    else:
        lines += [
            "output = model.generate(torch.tensor([ids]), max_new_tokens=40, tokenizer=tokenizer)",
            "print(tokenizer.decode(output[0]))",
        ]
    return lines
