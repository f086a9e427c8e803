"""BPE with byte fallback, as Llama 2 and Gemma have. llama.cpp runs it as SentencePiece does.

That has no list of merges. Any two neighbours that spell a token are joined, the token with the highest score first.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from stillhouse.corpus.text.special_tokens import any_of
from stillhouse.models.to_gguf.byte_level import steps_of
from stillhouse.models.to_gguf.refusal import cannot_write

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

SPACE = "▁"
BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))


def require_plain(spec: dict[str, Any]) -> None:
    """This tokenizer.json may do nothing to a text but mark its spaces, and add one before it."""
    for step in steps_of(spec["normalizer"]) + steps_of(spec["pre_tokenizer"]):
        match step:
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"} | {"type": "Prepend", "prepend": "▁"}:
                pass
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                pass
            case {"type": "Split", "pattern": {"String": " "}, "invert": False} if spec["normalizer"]:
                pass  # Gemma's, which finds no space that the normalizer has left
            case _:
                raise cannot_write(f"its tokenizer has byte fallback and a step of the type {step['type']}")
    if spec["model"]["ignore_merges"]:
        raise cannot_write("its tokenizer has byte fallback and ignore_merges")
    for token in sorted(BYTE_TOKENS - spec["model"]["vocab"].keys()):
        byte = int(token[3:5], 16)
        if byte >= 128 or chr(byte) not in spec["model"]["vocab"]:  # Gemma has a tab in the place of <0x09>
            raise cannot_write(f"its tokenizer lacks the token {token}")


def scores(tokens: Iterable[str], merges: list[list[str]]) -> dict[str, float]:
    """The scores under which llama.cpp joins the same neighbours as the merges do, in the same order."""
    ranks = {(left, right): rank for rank, (left, right) in enumerate(merges)}
    found = {}
    for token in tokens:
        if halves := _last_two_pieces(token, ranks):
            if halves not in ranks:
                raise cannot_write(f"llama.cpp would join {halves[0]!r} and {halves[1]!r}, and its tokenizer does not")
            found[token] = -1.0 - ranks[halves]
    return found


def _last_two_pieces(token: str, ranks: dict[tuple[str, str], int]) -> tuple[str, str] | None:
    """What the merges make of a token's characters, a step before it is whole. None if they never get that far."""
    pieces = list(token)
    while len(pieces) > 2:
        possible = [(ranks[pair], place) for place, pair in enumerate(pairwise(pieces)) if pair in ranks]
        if not possible:
            return None
        _, place = min(possible)
        pieces[place : place + 2] = [pieces[place] + pieces[place + 1]]
    return (pieces[0], pieces[1]) if len(pieces) == 2 else None


def agrees(tokenizer: PreTrainedTokenizerFast, text: str, adds_space: bool) -> bool:
    """Whether llama.cpp gives the same ids. It adds a space to every stretch between added tokens, or to none."""
    added = {token.content: i for i, token in tokenizer.added_tokens_decoder.items()}
    any_added = any_of(list(added))
    ids = []
    for stretch, token in zip(any_added.split(text), [*any_added.findall(text), None], strict=True):
        if stretch:
            marked = SPACE * adds_space + stretch.replace(" ", SPACE)
            ids += [piece.id for piece in tokenizer.backend_tokenizer.model.tokenize(marked)]
        if token:
            ids.append(added[token])
    return ids == tokenizer(text, add_special_tokens=False).input_ids


def choose_added_space(tokenizer: PreTrainedTokenizerFast, prompt: str) -> bool:
    """Whether llama.cpp must add spaces, in order to read a prompt such as this one as the model was trained to."""
    for adds_space in (False, True):
        if agrees(tokenizer, prompt, adds_space):
            return adds_space
    raise cannot_write("its tokenizer adds a space to some parts of a chat, and llama.cpp adds one to all or to none")
