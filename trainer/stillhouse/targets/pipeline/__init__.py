"""A diffusers pipeline as the teacher. What it asks of its text encoder is found by running it."""
