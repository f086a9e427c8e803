"""Encodes the control tokens that are typed in a message as text, and the template's own as tokens."""

import re

from tokenizers import AddedToken, Tokenizer

from stillhouse.corpus.text.special_tokens import any_of

# A control token that is typed in a message must be encoded as ordinary text. Private-use characters tell it apart from
# the template's own. While the template renders, a typed token is hidden as chr(TYPED + its number). Afterwards the
# template's control tokens become chr(REAL + their number), and the typed ones turn back into text.
TYPED, REAL, BREAK = 0xF0000, 0x100000, "\U0010ffe0"
PRIVATE_USE = re.compile(f"[{chr(TYPED)}-\U0010ffff]")


class Escaper:
    """A copy of the tokenizer that reads control tokens as text, and private-use stand-ins as the real ones."""

    def __init__(self, backend: Tokenizer, controls: list[str], kept: list[str]) -> None:
        """`controls` are numbered by their position. The `kept` tokens are real wherever they stand."""
        self.plain = Tokenizer.from_str(backend.to_str())
        self.plain.encode_special_tokens = True
        real = {token.content: (i, token) for i, token in backend.get_added_tokens_decoder().items() if token.special}
        numbered = enumerate([*controls, *kept])
        self._stand_ins = {text: chr(REAL + number) for number, text in numbered if text in real}
        self._any_real = any_of(self._stand_ins)
        added = [
            AddedToken(char, lstrip=real[text][1].lstrip, rstrip=real[text][1].rstrip, normalized=False)
            for text, char in self._stand_ins.items()
        ]
        self.plain.add_tokens([*added, AddedToken(BREAK, normalized=False)])
        self._real_ids = {self.plain.token_to_id(char): real[text][0] for text, char in self._stand_ins.items()}
        self._typed = {}
        for number, text in enumerate(controls):
            # If a typed marker would get the same ids as the real one, a BREAK between its characters forces other ids.
            same = text not in real or real[text][0] in self.plain.encode(text, add_special_tokens=False).ids
            self._typed[TYPED + number] = BREAK.join(text) if same else text

    def swap(self, text: str) -> str:
        """Replaces the real control tokens with their stand-ins, and turns the hidden typed ones back into text."""
        return self._any_real.sub(lambda match: self._stand_ins[match.group()], text).translate(self._typed)

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids and character offsets of a swapped text, with the real ids for stand-ins and without the BREAKs."""
        encoding = self.plain.encode(text, add_special_tokens=False)
        gap = self.plain.token_to_id(BREAK)
        kept = [
            (self._real_ids.get(i, i), span) for i, span in zip(encoding.ids, encoding.offsets, strict=True) if i != gap
        ]
        return [i for i, _ in kept], [span for _, span in kept]
