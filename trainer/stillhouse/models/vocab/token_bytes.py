"""The bytes that each token stands for, by which two vocabularies can be compared."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

CONTROL = b"\xfe"  # goes before the name of a special token; no UTF-8 text has this byte
FALLBACK = re.compile("<0x([0-9A-F]{2})>")


def token_bytes(tokenizer: PreTrainedTokenizerFast) -> dict[int, bytes]:
    """By id. Where a byte also has a fallback token, such as <0x41>, that comes first."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    is_byte_level = '"ByteLevel"' in json.dumps([spec["pre_tokenizer"], spec["decoder"]])
    alphabet = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}
    fallbacks, found = {}, {}
    for token, i in sorted(tokenizer.get_vocab().items()):
        if is_byte_level:
            found[i] = b"".join(alphabet.get(letter) or letter.encode() for letter in token)
        elif byte := FALLBACK.fullmatch(token):
            fallbacks[i] = bytes.fromhex(byte[1])
        else:
            found[i] = token.replace("▁", " ").encode()
    for i, added in tokenizer.added_tokens_decoder.items():
        if i not in fallbacks:
            found[i] = CONTROL * added.special + added.content.encode()
    return fallbacks | found
