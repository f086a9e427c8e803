"""Cutting a BPE tokenizer and its model down to the tokens that some data needs."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from tokenizers import Tokenizer, pre_tokenizers
from torch import nn

from stillhouse.errors import UserError

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast


class Bpe:
    """A BPE tokenizer's vocabulary and merges. A token's parents are the tokens that merge into it."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.tokenizer = tokenizer
        self.spec = json.loads(tokenizer.backend_tokenizer.to_str())
        model = self.spec["model"]
        byte_level = '"ByteLevel"' in json.dumps(self.spec["pre_tokenizer"])
        affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if model["type"] != "BPE" or affixes or not (byte_level or model["byte_fallback"]):
            raise UserError(
                "trim-vocab handles byte-level BPE and BPE with byte fallback, "
                f"and this {model['type']} tokenizer is neither: "
                "once trimmed, it could not spell unseen text"
            )
        self.vocab: dict[str, int] = model["vocab"]
        if byte_level:
            alphabet = pre_tokenizers.ByteLevel.alphabet()
        else:
            # U+2581 stands for a space. It must stay a token, since its bytes would decode to U+2581, not a space.
            alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
        self.essential = {self.vocab[token] for token in (*alphabet, model["unk_token"]) if token in self.vocab}
        self.essential |= {token["id"] for token in self.spec["added_tokens"]}
        self.parents: dict[int, list[int]] = defaultdict(list)
        for left, right in model["merges"]:
            self.parents[self.vocab[left + right]] += [self.vocab[left], self.vocab[right]]

    def with_parents(self, ids: Iterable[int], known: set[int]) -> set[int]:
        """The ids and all their ancestors, except those already `known`."""
        found, pending = set(), list(ids)
        while pending:
            i = pending.pop()
            if i not in found and i not in known:
                found.add(i)
                pending += self.parents.get(i, [])
        return found

    def choose(self, used: Counter[int], wanted: set[int], size: int | None) -> list[int]:
        """The old ids to keep.

        To meet `size`, it drops the data's rarest tokens, or fills up with the tokenizer's lowest ids.
        """
        kept = self.with_parents(self.essential | wanted, set())
        if size is None:
            return sorted(kept | self.with_parents(used, kept))
        if len(kept) > size:
            raise UserError(f"--size {size} is too small: special tokens, bytes and --keep take {len(kept)}")
        most_used_first = [i for i, _ in used.most_common()]
        for i in most_used_first + sorted(self.vocab.values()):
            if len(kept) >= size:
                break
            more = self.with_parents([i], kept)
            if len(kept) + len(more) <= size:
                kept |= more
        return sorted(kept)

    def save(self, old_to_new: dict[int, int], folder: Path) -> None:
        from transformers import PreTrainedTokenizerFast

        spec = json.loads(json.dumps(self.spec))
        vocab = {token: old_to_new[i] for token, i in self.vocab.items() if i in old_to_new}
        spec["model"]["vocab"] = vocab
        spec["model"]["merges"] = [
            [a, b] for a, b in spec["model"]["merges"] if a in vocab and b in vocab and a + b in vocab
        ]
        for token in spec["added_tokens"]:
            token["id"] = old_to_new[token["id"]]
        post = spec["post_processor"] or {}
        for processor in post.get("processors", [post]):
            for token in processor.get("special_tokens", {}).values():
                token["ids"] = [old_to_new[i] for i in token["ids"]]
            for name in {"sep", "cls"} & processor.keys():
                processor[name][1] = old_to_new[processor[name][1]]
        settings = {"chat_template": self.tokenizer.chat_template, "model_max_length": self.tokenizer.model_max_length}
        trimmed = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(json.dumps(spec)), **self.tokenizer.special_tokens_map, **settings
        )
        trimmed.save_pretrained(folder)


def configured_ids(model: PreTrainedModel) -> list[tuple[PreTrainedConfig | GenerationConfig, str, list[int]]]:
    """Each token id in the model's configs, as (config, attribute, ids)."""
    configs = {id(config): config for config in (model.config, model.config.get_text_config(), model.generation_config)}
    found = []
    for config in configs.values():
        for name, value in config.to_dict().items():
            if name.endswith(("_token_id", "_token_index", "suppress_tokens")) and value is not None:
                ids = value if isinstance(value, list) else [value]
                found.append((config, name, ids))
    return found


def trim_model(model: PreTrainedModel, old_to_new: dict[int, int]) -> None:
    """Slices the embeddings and the head, in place. Tied weights stay tied."""
    rows, old_size = torch.tensor(list(old_to_new)), len(model.get_input_embeddings().weight)
    sliced: dict[nn.Parameter, nn.Parameter] = {}
    head = model.get_output_embeddings()
    for layer in model.modules():
        is_sized_by_vocabulary = layer is head or (isinstance(layer, nn.Embedding) and len(layer.weight) == old_size)
        if not is_sized_by_vocabulary:
            continue
        for name, parameter in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, sliced.setdefault(parameter, nn.Parameter(parameter.data[rows])))
    model.config.get_text_config().vocab_size = len(rows)
    for config, name, ids in configured_ids(model):
        new = [old_to_new[i] for i in ids if i in old_to_new]
        if isinstance(getattr(config, name), list):
            setattr(config, name, new)
        else:
            setattr(config, name, new[0] if new else None)
