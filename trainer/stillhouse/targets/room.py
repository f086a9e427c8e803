"""How a teacher's weights and its batches share the device's memory."""

USABLE = 0.9  # of free memory; the rest is for the allocator's fragments and the kernels' workspaces
WEIGHTS_SHARE = 0.7  # of free memory: a teacher that takes more is streamed
# A streamed teacher's weights are read again for each batch, so its batches are large.
RESIDENT_BATCH_TOKENS, STREAMED_BATCH_TOKENS = 2048, 16384


def most_weights(free: float, limit: int | None) -> float:
    """`limit` is `teacher.max_memory`."""
    return WEIGHTS_SHARE * free if limit is None else limit
