"""The hashes by which examples are recognised. Stored files hold them, so their values never change."""

import hashlib

import numpy as np
from torch import Tensor

from stillhouse.corpus.examples import Example

KEY = np.dtype("S16")


def hashed(*parts: bytes, size: int = KEY.itemsize) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=size).digest()


def id_bytes(ids: Tensor | np.ndarray | list[int]) -> bytes:
    return np.asarray(ids).astype("<u4").tobytes()


def short_key(content: bytes) -> int:
    """For a token store's index, where it ranks the examples for the split and finds duplicates."""
    return int.from_bytes(hashed(content, size=8))


def key_of(example: Example) -> bytes:
    """Of what determines an example's targets: its ids, mask and draws, and the positions with a target."""
    shape = f"{len(example.ids)} {example.masked}".encode()
    positions = b"" if example.weights is None else (example.weights.numpy() != 0).tobytes()
    draws = f"{example.draws} draws".encode() if example.draws else b""
    return hashed(shape, id_bytes(example.ids.numpy()), positions, draws)


def text_key(ids: Tensor) -> bytes:
    """Of the ids alone, without their padding. It is the same for one text with other targets."""
    return hashed(id_bytes(without_repeated_end(ids).numpy()))


def without_repeated_end(ids: Tensor) -> Tensor:
    """Padding repeats one id hundreds of times, and is stored once."""
    (others,) = np.nonzero(ids.numpy() != ids.numpy()[-1])
    return ids[: others[-1] + 2 if len(others) else 1]
