"""A teacher whose weights are one file, as ComfyUI and llama.cpp keep them."""
