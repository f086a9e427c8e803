"""Translating between a tokenizer's ids and those of a model whose vocabulary was trimmed."""

from __future__ import annotations

import copy
import json
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stillhouse.errors import BadRecord, UserError
from stillhouse.files import storage
from stillhouse.models.loading import SPECIAL_IDS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast

FILE_NAME = "old_to_new.json"
PADDING_ROWS = 1024  # an embedding may have this many more rows than its tokenizer has tokens


def _read(path: Path) -> dict[int, int]:
    if not path.is_file():
        raise UserError(f"model.vocab_map: {path} does not exist")
    content = storage.read_json(path)
    try:
        pairs = content.get("old_to_new", content).items() if isinstance(content, dict) else enumerate(content)
        return {int(old): int(new) for old, new in pairs if new is not None and int(new) >= 0}
    except (ValueError, TypeError, AttributeError):
        raise UserError(f'{path}: expected a map of old to new ids, such as {{"0": 0, "17": 1}}') from None


class VocabMap:
    """Reads `{"old id": new id}`, or a list of new ids by old id with -1 or null for a dropped token."""

    def __init__(self, path: str | Path | dict[int, int], tokenizer: PreTrainedTokenizerFast) -> None:
        """`path` is the map's file, or the map itself. `tokenizer` has the old ids."""
        self.tokenizer = tokenizer
        self.old_to_new = path if isinstance(path, dict) else _read(Path(path))
        self.new_to_old = {new: old for old, new in self.old_to_new.items()}
        if not self.old_to_new or len(self.new_to_old) < len(self.old_to_new):
            raise UserError(f"{path}: the map is empty, or sends two tokens to one id")
        largest_old = max(self.old_to_new)
        out_of_range = largest_old >= len(tokenizer) + PADDING_ROWS
        already_trimmed = len(tokenizer) == len(self.old_to_new) and largest_old >= len(tokenizer)
        if out_of_range or already_trimmed:
            raise UserError(
                f"{path} maps ids that this tokenizer does not have; "
                "a model from trim-vocab has its own tokenizer, and needs no model.vocab_map"
            )
        self._pieces = {old: [new] for old, new in self.old_to_new.items()}

    @classmethod
    def between(cls, whole: PreTrainedTokenizerFast, trimmed: PreTrainedTokenizerFast) -> VocabMap | None:
        """The map from one tokenizer's ids to another's. None if `trimmed` has a token that `whole` lacks."""
        old, new = whole.get_vocab(), trimmed.get_vocab()
        if not new.keys() <= old.keys():
            return None
        return cls({old[token]: i for token, i in new.items()}, whole)

    def old_ids(self) -> Tensor:
        """A lookup table from the model's ids to the tokenizer's."""
        if max(self.new_to_old) != len(self.new_to_old) - 1:
            raise UserError("the student's token ids have gaps, so they cannot be matched with the teacher's")
        return torch.tensor([self.new_to_old[new] for new in range(len(self.new_to_old))])

    def new_ids(self, largest_old: int) -> Tensor:
        """A lookup table from the tokenizer's ids to the model's, with -1 for dropped tokens."""
        table = torch.full((max(largest_old, *self.old_to_new) + 1,), -1)
        table[list(self.old_to_new)] = torch.tensor(list(self.old_to_new.values()))
        return table

    def encode(self, ids: list[int]) -> list[int]:
        """Converts the tokenizer's ids to the model's. A dropped token is split into kept pieces."""
        return [new for piece in self.pieces(ids) for new in piece]

    def decode(self, ids: list[int]) -> list[int]:
        """Converts the model's ids to the tokenizer's."""
        return [self.new_to_old[new] for new in ids if new in self.new_to_old]

    def remap_config(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """A copy of the config whose special tokens have the model's ids. Trimming tools often leave the old ids."""
        config = copy.deepcopy(config)
        for name in SPECIAL_IDS:
            if getattr(config.get_text_config(), name, None) is not None:
                setattr(config.get_text_config(), name, self.old_to_new.get(getattr(self.tokenizer, name)))
        return config

    def pieces(self, ids: list[int]) -> list[list[int]]:
        """For each of the tokenizer's ids, the model's ids that spell that token."""
        for old in set(ids) - self._pieces.keys():
            token = self.tokenizer.convert_ids_to_tokens(old)
            split = None if old in self.tokenizer.added_tokens_decoder else self._split(token)
            if not split:
                raise BadRecord(
                    f"the token {token!r} (id {old}) is not in model.vocab_map, and no kept pieces spell it"
                )
            self._pieces[old] = split
        return [self._pieces[old] for old in ids]

    @cached_property
    def _small_inputs(self) -> dict[str, int]:
        added = self.tokenizer.added_tokens_decoder
        return {
            token: self.old_to_new[old]
            for token, old in self.tokenizer.get_vocab().items()
            if old in self.old_to_new and old not in added
        }

    @cached_property
    def _byte_fallback(self) -> bool:
        return bool(json.loads(self.tokenizer.backend_tokenizer.to_str())["model"].get("byte_fallback"))

    def _split(self, token: str) -> list[int] | None:
        """The fewest kept pieces that spell a token."""
        if self._byte_fallback and token.startswith("<0x"):
            return None
        best: dict[int, list[int]] = {0: []}  # best[n] is the shortest spelling of token[:n]
        for end in range(1, len(token) + 1):
            options = []
            for start in best:
                piece = token[start:end]
                if piece in self._small_inputs:
                    options.append(best[start] + [self._small_inputs[piece]])
            as_bytes = [f"<0x{byte:02X}>" for byte in token[end - 1].replace("▁", " ").encode()]
            if self._byte_fallback and end - 1 in best and all(byte in self._small_inputs for byte in as_bytes):
                options.append(best[end - 1] + [self._small_inputs[byte] for byte in as_bytes])
            if options:
                best[end] = min(options, key=len)
        return best.get(len(token))
