"""Plain text as token ids, each document between one BOS and one EOS."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from stillhouse.corpus.readers.records import Record

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class DocumentEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.encode_special_tokens = True  # an EOS written in the text must not end the document early
        self.bos = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        self.eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.bos_text, self.eos_text = tokenizer.bos_token or "", tokenizer.eos_token or ""

    def encode(self, pieces: list[tuple[Record, str]]) -> list[list[int]]:
        """Tokenises documents, or pieces of long ones, in parallel. An empty document gets no ids."""
        texts = [self._bare(record, text) for record, text in pieces]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        results: list[list[int]] = []
        for (record, _), text, encoding in zip(pieces, texts, encodings, strict=True):
            if record.before:
                # Tokenizers treat the start of a text specially, so this piece was encoded with the end of the
                # previous one in front of it. Those tokens are dropped again.
                overlap = len(self.backend.encode(record.before, add_special_tokens=False))
                ids = encoding.ids[overlap:]
            elif record.more or (text and not text.isspace()):
                ids = self.bos + encoding.ids
            else:
                results.append([])
                continue
            results.append(ids if record.more else ids + self.eos)
        return results

    def _bare(self, record: Record, text: str) -> str:
        """The text to encode: without a BOS or EOS of its own, and after the overlap with the previous piece."""
        if not record.more and self.eos_text and text.rstrip().endswith(self.eos_text):
            text = text.rstrip().removesuffix(self.eos_text)
        return record.before + text if record.before else text.removeprefix(self.bos_text)
