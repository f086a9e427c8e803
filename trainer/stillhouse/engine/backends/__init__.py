"""The back ends: plain.py for one process and DDP, and zero.py for DeepSpeed ZeRO-2."""
