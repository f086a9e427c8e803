"""The ComfyUI nodes. `export --comfyui` copies this folder and the model's code into ComfyUI.

So its imports are relative, and it may use only those two and what ComfyUI installs, with transformers 4.50 or later.
"""
