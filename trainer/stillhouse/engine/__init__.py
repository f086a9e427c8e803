"""Ranks, back ends, precision, optimizers and checkpoints. Only this package knows about DeepSpeed."""
