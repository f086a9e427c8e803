"""Python reads this in every process that a test starts. Collecting garbage takes a fifth of a short one's time."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
