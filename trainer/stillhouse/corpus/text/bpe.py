"""Training a byte-level BPE on the sources."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from stillhouse import console
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.text.spool import read_texts
from stillhouse.files import storage

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

BOS, EOS = "<|bos|>", "<|eos|>"
SAMPLE_CHARACTERS = 20_000_000


def train_bpe(cache_dir: Path, reader: Reader, size: int) -> Path:
    """Trains a tokenizer, unless it is cached, and returns its folder.

    It is trained on the beginning of each source, in proportion to the source's weight.
    """
    weights = [source.weight or 1.0 for source in reader.sources]
    folder = cache_dir / f"bpe-{storage.fingerprint([reader.fingerprint(), weights, size])}"

    def write(draft: Path) -> None:
        _train(reader, weights, size).save_pretrained(draft)
        for file in draft.iterdir():  # their bytes are its fingerprint, and transformers ends lines as the system does
            file.write_bytes(file.read_bytes().replace(b"\r\n", b"\n"))

    storage.build_once(folder, write)
    return folder


def _train(reader: Reader, weights: list[float], size: int) -> PreTrainedTokenizerFast:
    from transformers import PreTrainedTokenizerFast

    console.say(f"Training a BPE of {size:,} tokens")
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[BOS, EOS], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator(list(_sample(reader, weights)), trainer)
    reader.require_unchanged()
    if bpe.get_vocab_size() < size:
        console.warn(f"the text has only enough pairs for {bpe.get_vocab_size():,} tokens")
    return PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token=BOS, eos_token=EOS)


def for_export(tokenizer: PreTrainedTokenizerFast) -> PreTrainedTokenizerFast:
    """Our own BPE is made to add the BOS, as every document had one. Another tokenizer keeps its makers' settings."""
    if (tokenizer.bos_token, tokenizer.eos_token) == (BOS, EOS):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_bos_token = True
    return tokenizer


def _sample(reader: Reader, weights: list[float]) -> Iterator[str]:
    for index, weight in enumerate(weights):
        room = SAMPLE_CHARACTERS * weight / sum(weights)
        for _, text in read_texts(reader, index):
            yield text
            room -= len(text)
            if room <= 0:
                break
