"""How a teacher's weights and its batches share the device's memory."""

WEIGHTS_SHARE = 0.7  # of free memory: a teacher that takes more is streamed
# A streamed teacher's weights are read again for each batch, so its batches are large.
RESIDENT_BATCH_TOKENS, STREAMED_BATCH_TOKENS = 2048, 16384
CPU_ACTIVATION_FACTOR = 2  # the host's allocator leaves gaps that can be as large as the activations


def batch_tokens(written: int | None, is_streamed: bool) -> int:
    """`written` is `teacher.batch_tokens`."""
    return written or (STREAMED_BATCH_TOKENS if is_streamed else RESIDENT_BATCH_TOKENS)


def most_weights(free: float, limit: int | None) -> float:
    """`limit` is `teacher.max_memory`."""
    return WEIGHTS_SHARE * free if limit is None else limit
