"""The two nodes, as ComfyUI wants them declared."""

import logging
from pathlib import Path
from typing import Any

import folder_paths

from . import comparing, families, loading
from .student_file import is_a_student

FOLDER, NONE = "text_encoders", "none"


def _path(name: str) -> Path:
    return Path(folder_paths.get_full_path_or_raise(FOLDER, name))


class StillhouseLoader:
    DESCRIPTION = "Loads a small student in place of a large text encoder."
    CATEGORY, FUNCTION, RETURN_TYPES = "advanced/loaders", "load", ("CLIP",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        files = folder_paths.get_filename_list(FOLDER)
        students = [name for name in files if is_a_student(Path(folder_paths.get_full_path(FOLDER, name) or ""))]
        others = [NONE, *(name for name in files if name not in students)]
        clip_l = next((name for name in others if Path(name).name.startswith("clip_l")), NONE)  # for the first type
        return {
            "required": {
                "student": (students, {"tooltip": "The file that `stillhouse export --comfyui` wrote."}),
                "type": (families.TYPES, {"tooltip": "As in the loader that this one replaces."}),
                "other": (others, {"default": clip_l, "tooltip": "clip_l for Flux.1 and SD3, and else none."}),
            },
            "optional": {"another": (others, {"tooltip": "SD3's third encoder, clip_g."})},
        }

    @classmethod
    def IS_CHANGED(cls, student: str, **_: str) -> int:
        """So that a new export is loaded without a restart."""
        return _path(student).stat().st_mtime_ns

    def load(self, student: str, type: str, other: str = NONE, another: str = NONE) -> tuple[Any]:
        others = [_path(name) for name in (other, another) if name != NONE]
        return (loading.load(_path(student), type, others, folder_paths.get_folder_paths("embeddings")),)


class StillhouseCompare:
    DESCRIPTION = "Shows how much of the original encoder's output a student explains, for one prompt. 1 is all of it."
    CATEGORY, FUNCTION, OUTPUT_NODE = "advanced/conditioning", "compare", True
    RETURN_TYPES, RETURN_NAMES = ("STRING", "FLOAT", "FLOAT"), ("report", "r2", "r2_of_all")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"original": ("CLIP",), "student": ("CLIP",), "text": ("STRING", {"multiline": True})},
            "hidden": {"node": "UNIQUE_ID"},
        }

    def compare(self, original: Any, student: Any, text: str, node: str | None = None) -> dict[str, Any]:
        r2 = comparing.compare(original, student, text)
        report = f"R² {r2['own']:.3f} on the prompt's own tokens, and {r2['all']:.3f} on all that the denoiser gets"
        logging.info(f"Stillhouse: {report}")
        if node:
            from server import PromptServer

            PromptServer.instance.send_progress_text(report, node)  # it stays on the node's face
        return {"ui": {"text": [report]}, "result": (report, r2["own"], r2["all"])}


NODE_CLASS_MAPPINGS = {"StillhouseLoader": StillhouseLoader, "StillhouseCompare": StillhouseCompare}
NODE_DISPLAY_NAME_MAPPINGS = {"StillhouseLoader": "Stillhouse Loader", "StillhouseCompare": "Stillhouse Compare"}
