"""`export --comfyui`: the student among ComfyUI's text encoders, and the node that loads it."""

import shutil
from pathlib import Path

from stillhouse import console
from stillhouse.errors import UserError
from stillhouse.files import ownership
from stillhouse.node import families
from stillhouse.node.student_file import StudentFile

NODE, ENCODERS = "custom_nodes/stillhouse", "models/text_encoders"
LANDMARKS = ("custom_nodes", ENCODERS, "comfy")  # the desktop application keeps the last apart from the others
PACKAGE = Path(families.__file__).parents[1]
CODE = ("node/*.py", "models/__init__.py", "models/modeling_stillhouse.py")
ENTRY = '''"""Written by `stillhouse export --comfyui`, which also updates it."""

from .node.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
'''
WAY_OUT = "move it, and run the command again"


def require_room(comfyui: Path, name: str) -> Path:
    """Returns the path that the student will have."""
    if not _is_comfyui(comfyui):
        meant = [folder for folder in (comfyui / "ComfyUI", *comfyui.resolve().parents[:2]) if _is_comfyui(folder)]
        hint = f"did you mean {meant[0]}?" if meant else "name the one that has custom_nodes and models in it"
        raise UserError(f"--comfyui: {comfyui} is not ComfyUI's folder; {hint}")
    path = comfyui / ENCODERS / f"{name}.safetensors"
    if ownership.is_theirs(path):
        raise ownership.refuse(path, WAY_OUT)
    ownership.Export(comfyui / NODE).require_room(WAY_OUT)
    return path


def _is_comfyui(folder: Path) -> bool:
    return any((folder / name).is_dir() for name in LANDMARKS)


def install(comfyui: Path, path: Path, student: StudentFile) -> None:
    """The node goes first, since it opens the students of any earlier export too."""
    with ownership.Export(comfyui / NODE).replacing(WAY_OUT) as draft:
        (draft / "__init__.py").write_bytes(ENTRY.encode())
        for file in (file for pattern in CODE for file in PACKAGE.glob(pattern)):
            copy = draft / file.relative_to(PACKAGE)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
    with ownership.rewriting(path, if_theirs="move") as draft:
        student.write(draft)
        shutil.copymode(comfyui / NODE / "__init__.py", draft)  # safetensors would let only this user read it


def say_what_to_click(path: Path, student: StudentFile) -> None:
    family = families.BY_TITLE[student.family]
    fields = [f"student to {path.name}", f"type to {family.types[0]}"]
    fields += [f"{field} to your {name} file" for field, name in zip(("other", "another"), family.beside, strict=False)]
    console.say(
        f"\nWrote the student ({console.size(path.stat().st_size)}) and its node. In ComfyUI:\n"
        "  1. Restart it, and reload its page.\n"
        "  2. Double-click an empty spot of your workflow, and add Stillhouse Loader.\n"
        f"  3. Set {', '.join(fields)}.\n"
        "  4. Connect its CLIP to all that the old loader's CLIP went to.\n"
        "Stillhouse Compare shows how close the two are on a prompt. After that, delete it and the old loader.\n"
    )
