"""What we compute ourselves, for speed or memory: attention, the head and its losses, and RMSNorm."""
