"""Generating with a trained language model, here and from its export."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stillhouse import storage
from stillhouse.corpus.chat.template import Template
from stillhouse.models import loading
from stillhouse.models.vocab.vocab_map import FILE_NAME, VocabMap


class TextGenerator:
    """Knows how a prompt is put to the model, and where an answer ends."""

    def __init__(self, tokenizer: Any, vocab_map: VocabMap | None, chats: bool) -> None:
        self.tokenizer, self.vocab_map = tokenizer, vocab_map
        self.template = Template(tokenizer) if chats else None
        self.marker = self.template.end_marker if self.template else ""
        marker_ids = tokenizer(self.marker, add_special_tokens=False).input_ids
        self.spelled = len(marker_ids) > 1  # then no id can stand for the end of a turn
        self.stop_ids = self._kept([*([] if self.spelled else marker_ids), tokenizer.eos_token_id])

    def _kept(self, ids: list[int | None]) -> list[int]:
        found = (self.vocab_map.old_to_new.get(i) if self.vocab_map and i is not None else i for i in ids)
        return list(dict.fromkeys(i for i in found if i is not None))

    def decode(self, ids: list[int], special: bool = False) -> str:
        ids = self.vocab_map.decode(ids) if self.vocab_map else ids
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def _prompt(self, text: str) -> list[int]:
        if self.template:
            text = self.template.render([{"role": "user", "content": text}], prompt=True)
        else:
            text = (self.tokenizer.bos_token or "") + text
        ids = self.tokenizer(text, add_special_tokens=False).input_ids
        return self.vocab_map.encode(ids) if self.vocab_map else ids

    def answer(self, model: Any, text: str, most: int) -> str:
        """The greedy continuation."""
        prompt = self._prompt(text)
        room = min(most, (loading.context_length(model.config) or len(prompt) + most) - len(prompt))
        if room < 1 or not prompt:
            return "(the prompt is empty, or fills the model's context)"

        def ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.tensor(
                [self.spelled and self.marker in self.decode(ids[0, len(prompt) :].tolist(), special=True)],
                device=ids.device,
            )

        ids = torch.tensor([prompt], device=model.device)
        settings = {"do_sample": False, "use_cache": True, "eos_token_id": self.stop_ids or None, "stop_strings": None}
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=room, stopping_criteria=[ended], **settings
        )
        answer = self.decode(output[0, len(prompt) :].tolist())
        return answer.partition(self.marker)[0] if self.marker else answer

    def save(self, model: Any, folder: Path) -> None:
        """Writes the tokenizer, and makes the model's generation settings stop where `answer` does."""
        self.tokenizer.save_pretrained(folder)
        settings = model.generation_config
        settings._from_model_config = False  # or loading would rebuild them from config.json
        if self.vocab_map:
            storage.write_json(folder / FILE_NAME, self.vocab_map.old_to_new)
            settings.bos_token_id, settings.pad_token_id = (
                next(iter(self._kept([i])), None) for i in (self.tokenizer.bos_token_id, self.tokenizer.pad_token_id)
            )
        keeps_own = settings.eos_token_id is not None and not self.vocab_map
        before = torch.tensor(settings.eos_token_id).view(-1).tolist() if keeps_own else []
        ids = list(dict.fromkeys(self.stop_ids + before))
        settings.eos_token_id = ids[0] if len(ids) == 1 else ids or None
        if self.spelled and not self.vocab_map:
            settings.stop_strings = [self.marker]
        if not settings.do_sample:  # transformers warns of sampling settings beside greedy decoding
            settings.temperature = settings.top_p = settings.top_k = None

    def usage(self, folder: Path) -> list[str]:
        """Lines of Python that generate with `model`."""
        lines = [
            "import torch",
            "from transformers import AutoTokenizer",
            f'tokenizer = AutoTokenizer.from_pretrained("{folder}")',
        ]
        if self.template:
            lines.append(
                'ids = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], '
                'add_generation_prompt=True)["input_ids"]'
            )
        else:
            lines.append('ids = tokenizer("Once").input_ids')
        if self.vocab_map:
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
