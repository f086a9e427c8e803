"""A tokenizer and its chat template in llama.cpp's words."""

from __future__ import annotations

import json
from functools import partial
from typing import TYPE_CHECKING, Any

import gguf
from gguf import TokenType

from stillhouse.corpus.chat import probes
from stillhouse.corpus.chat.generation import TextGenerator
from stillhouse.models.to_gguf import byte_fallback, byte_level
from stillhouse.models.to_gguf.refusal import cannot_write

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

CHAT = [probes.QUESTION, probes.ANSWER, probes.SECOND_QUESTION]
STOP_KEYS = (gguf.Keys.Tokenizer.EOS_ID, gguf.Keys.Tokenizer.EOT_ID, gguf.Keys.Tokenizer.EOM_ID)
OLLAMAS_STOP_KEY = "tokenizer.ggml.eos_token_ids"


class Vocabulary:
    """Making one refuses a tokenizer that llama.cpp would not follow."""

    def __init__(self, generator: TextGenerator, rows: int, more_stop_ids: list[int]) -> None:
        """`rows` is the size of the embedding, and llama.cpp wants a token for each."""
        self.tokenizer, self.template = generator.tokenizer, generator.template
        self.spec = json.loads(self.tokenizer.backend_tokenizer.to_str())
        _require_plain_bpe(self.spec, rows)
        _require_plain_added_tokens(self.tokenizer)
        self.has_byte_fallback = not any(
            x["type"] == "ByteLevel" for x in byte_level.steps_of(self.spec["pre_tokenizer"])
        )
        self.tokens, self.types = self._tokens_and_types(rows)

        # The tokenizer's own EOS comes first, since a template may write it.
        stop_ids = dict.fromkeys([self.tokenizer.eos_token_id, *generator.stop_ids, *more_stop_ids])
        self.stop_ids = [i for i in stop_ids if i is not None and i < rows]
        if not self.stop_ids:
            raise cannot_write("it has no token that ends a text")
        self.stop_strings = generator.stop_strings
        self.bos_id = self.tokenizer.bos_token_id if self.tokenizer.bos_token else self.stop_ids[0]

        prompt = self.template.render(CHAT, prompt=True) if self.template else "Once upon a time"
        self._require_same_variables()
        self.adds_bos = self._should_add_bos(prompt)
        if self.has_byte_fallback:
            byte_fallback.require_plain(self.spec)
            ordinary = (token for token, kind in zip(self.tokens, self.types, strict=True) if kind == TokenType.NORMAL)
            self.scores = byte_fallback.scores(ordinary, self.spec["model"]["merges"])
            self.adds_space = byte_fallback.choose_added_space(self.tokenizer, prompt)
        else:
            self.rule = byte_level.rule_name(self.spec)

    def _tokens_and_types(self, rows: int) -> tuple[list[str], list[TokenType]]:
        by_id = {i: token for token, i in self.tokenizer.get_vocab().items()}
        added = self.tokenizer.added_tokens_decoder

        def type_of(i: int) -> TokenType:
            if i not in by_id:
                return TokenType.UNUSED
            if self.has_byte_fallback and by_id[i] in byte_fallback.BYTE_TOKENS:
                return TokenType.BYTE
            if i not in added:
                return TokenType.NORMAL
            if added[i].special:
                return TokenType.CONTROL
            # Gemma's runs of spaces are added tokens. llama.cpp prints the mark as a space only in a normal one.
            is_spaces = self.has_byte_fallback and not by_id[i].strip(byte_fallback.SPACE)
            return TokenType.NORMAL if is_spaces else TokenType.USER_DEFINED

        return [by_id.get(i, f"<|unused row {i}|>") for i in range(rows)], [type_of(i) for i in range(rows)]

    def _require_same_variables(self) -> None:
        """llama.cpp always tells a template a BOS and an EOS, and never another of the tokenizer's tokens."""
        if not self.template:
            return
        theirs = dict.fromkeys(self.tokenizer.special_tokens_map, "")
        theirs |= {"bos_token": self.tokens[self.bos_id], "eos_token": self.tokens[self.stop_ids[0]]}
        chat = [self.template.written(message) for message in CHAT]
        render = partial(self.tokenizer.apply_chat_template, chat, tokenize=False, add_generation_prompt=True)
        for name, token in theirs.items():
            if render(**{name: token}) != render():
                raise cannot_write(f"its chat template writes {name}, which has another value in llama.cpp")

    def _should_add_bos(self, prompt: str) -> bool:
        """Each document had a BOS in training, and a chat only its template's. llama.cpp drops that if it adds one."""
        bos = self.tokenizer.bos_token
        if not (bos and self.template):
            return bool(bos)
        return prompt.startswith(bos) and self.tokenizer("a").input_ids[0] == self.bos_id

    def differences(self) -> list[str]:
        """What no GGUF of this model can say, for the user to be told."""
        found = []
        if any(step["type"] == "NFC" for step in byte_level.steps_of(self.spec["normalizer"])):
            found.append("llama.cpp does not join a letter and a separate accent, as this tokenizer does (NFC)")
        texts = ("a", " a", f"{self.tokens[self.bos_id]}a")
        if self.has_byte_fallback and not all(byte_fallback.agrees(self.tokenizer, x, self.adds_space) for x in texts):
            usual = "chats" if self.template else "texts that have no special token and begin with a word"
            found.append(f"llama.cpp gives this tokenizer's ids for {usual}; in others, a leading space may differ")
        if unwritten := [self.tokens[i] for i in self.stop_ids[len(STOP_KEYS) :]]:
            found.append(f"llama.cpp takes {len(STOP_KEYS)} stop tokens, so it may go on after {' '.join(unwritten)}")
        return found

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.has_byte_fallback:
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([self.scores.get(token, 0.0) for token in self.tokens])
            writer.add_add_space_prefix(self.adds_space)
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.rule)
            writer.add_token_merges([" ".join(pair) for pair in self.spec["model"]["merges"]])
        writer.add_bos_token_id(self.bos_id)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        for key, i in zip(STOP_KEYS, self.stop_ids, strict=False):
            writer.add_uint32(key, i)
        writer.add_array(OLLAMAS_STOP_KEY, self.stop_ids)
        if self.template:
            sources = self.tokenizer.chat_template
            named = sources if isinstance(sources, dict) else {"default": sources}
            writer.add_chat_template([{"name": name, "template": source} for name, source in named.items()])


def _require_plain_bpe(spec: dict[str, Any], rows: int) -> None:
    model = spec["model"]
    if model["type"] != "BPE":
        raise cannot_write(f"its tokenizer is {model['type']}, and we write BPE")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[key]:
            raise cannot_write(f"its tokenizer has a {key}")
    if not model["merges"]:
        raise cannot_write("its tokenizer has no merges")
    if not (model["byte_fallback"] or '"ByteLevel"' in json.dumps(spec["pre_tokenizer"])):
        raise cannot_write("its tokenizer is not byte-level, and has no byte fallback")
    added = {token["id"] for token in spec["added_tokens"]}  # Gemma 3 has no row for the one that stands for pictures
    if any(i >= rows and i not in added for i in model["vocab"].values()):
        raise cannot_write(f"its tokenizer has more tokens than the {rows:,} that the model has")


def _require_plain_added_tokens(tokenizer: PreTrainedTokenizerFast) -> None:
    """llama.cpp finds an added token by its text alone."""
    normalizer = tokenizer.backend_tokenizer.normalizer
    for token in tokenizer.added_tokens_decoder.values():
        for key in ("lstrip", "rstrip", "single_word"):
            if getattr(token, key):
                raise cannot_write(f"its token {token.content!r} has {key} set")
        if token.normalized and normalizer and normalizer.normalize_str(token.content) != token.content:
            raise cannot_write(f"its token {token.content!r} is changed by the tokenizer's normalizer")
