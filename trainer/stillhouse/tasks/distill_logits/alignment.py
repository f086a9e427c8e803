"""Two tokenisations of one text: where both have a boundary, and which tokens they can be compared by."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from stillhouse.corpus.chat.generation import TextGenerator
from stillhouse.corpus.chat.markers import common_start
from stillhouse.models.kernels.classes import Classes
from stillhouse.models.vocab.token_bytes import CONTROL, token_bytes

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

END = b"\xff"  # stands for either side's end token; no UTF-8 text has this byte
# One side may begin with these and the other not: white space, and the rest of a character that a window has cut.
LEADING = b" \n" + bytes(range(0x80, 0xC0))
Pieces = list[bytes]  # of each token


class Side:
    """The teacher's or the student's vocabulary."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, chats: bool, is_teacher: bool) -> None:
        self.tokenizer, self.bytes = tokenizer, token_bytes(tokenizer)
        generator = TextGenerator(tokenizer, None, chats)
        marker = generator.template.markers.answer_end if generator.template else tokenizer.eos_token or ""
        marker_ids = tokenizer(marker, add_special_tokens=False).input_ids
        # The teacher may stop in any of its ways. The student learns only the one that its template has.
        self.ends = list(dict.fromkeys([*marker_ids[:1], *(generator.stop_ids if is_teacher else ())]))
        self._spelled_end = marker.encode() if len(marker_ids) > 1 else None

    def is_control(self, token: int) -> bool:
        return self.bytes.get(token, CONTROL).startswith(CONTROL)

    def pieces(self, ids: list[int]) -> Pieces:
        """Of a stretch of text, with the marker that may end it as END."""
        pieces = [self.bytes.get(i, CONTROL) for i in ids]
        text = b"".join(pieces)
        if ids and ids[-1] in self.ends and self.is_control(ids[-1]):
            return [*pieces[:-1], END]
        if not (self._spelled_end and text.endswith(self._spelled_end)):
            return pieces
        # The marker is several tokens, and the first may also hold the end of the text.
        length, ends = len(text) - len(self._spelled_end), accumulate(map(len, pieces))
        before = [piece for piece, end in zip(pieces, ends, strict=True) if end <= length]
        return [*before, END] if sum(map(len, before)) == length else before


def align(theirs: Pieces, ours: Pieces, parts: Sequence[str] = ()) -> dict[int, int]:
    """For each of our tokens that starts where one of theirs does, the index of theirs.

    The texts are matched for as long as they agree: from their start, and again from each of the `parts` that both
    have, such as the reasoning and the answer, which each template marks in its own way.
    """
    (their_text, their_starts), (our_text, our_starts) = _starts(theirs), _starts(ours)
    by_start = {start: index for index, start in enumerate(their_starts)}
    places = [(their_text.rfind(part), our_text.rfind(part)) for part in (p.strip().encode() for p in parts) if part]
    pairs: dict[int, int] = {}
    for their_place, our_place in [(0, 0), *(pair for pair in places if -1 not in pair)]:
        end = our_place + len(common_start(their_text[their_place:], our_text[our_place:]))
        shift = their_place - our_place
        first = our_place if their_place or our_place else -math.inf  # leading bytes lie before 0
        starts = ((index, start + shift) for index, start in enumerate(our_starts) if first <= start < end)
        pairs |= {index: by_start[start] for index, start in starts if start in by_start}
    return pairs


def _starts(pieces: Pieces) -> tuple[bytes, list[int]]:
    """The text without its leading bytes, and where in it each piece starts."""
    whole = b"".join(pieces)
    text = whole.lstrip(LEADING)
    return text, list(accumulate(map(len, pieces), initial=len(text) - len(whole)))[:-1]


def shared_classes(teacher: Side, student: Side, sizes: tuple[int, int]) -> tuple[Classes, Classes]:
    """The same classes in both vocabularies. `sizes` are the rows of the two models' heads."""
    sides = teacher, student
    theirs, ours = (
        {piece: i for i, piece in side.bytes.items() if i < size} for side, size in zip(sides, sizes, strict=True)
    )
    # A spelled marker begins with an ordinary token, such as "<", which then counts as an end on both sides.
    ordinary_ends = {side.bytes[i] for side in sides for i in side.ends if not side.is_control(i)}
    ends = {side.bytes[i] for side in sides for i in side.ends}
    shared = sorted((theirs.keys() & ours.keys()) - ends)

    def classes(side: Side, ids: dict[bytes, int], size: int) -> Classes:
        own_ends = {*(i for i in side.ends if i < size), *(ids[piece] for piece in ordinary_ends if piece in ids)}
        return Classes.of([ids[piece] for piece in shared], sorted(own_ends), size)

    return classes(teacher, theirs, sizes[0]), classes(student, ours, sizes[1])
