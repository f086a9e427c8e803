"""Turning what the user typed into what the command line's parser expects."""

import os
from collections.abc import Collection
from itertools import pairwise

from stillhouse.errors import UserError
from stillhouse.files import bundled
from stillhouse.recipe.hints import nearest

# Our commands, and what other trainers call them.
OTHER_NAMES = {
    "train": "fit run launch resume",
    "eval": "evaluate validate test",
    "export": "merge merge-lora convert",
    "chat": "inference infer predict serve talk",
    "prepare": "preprocess tokenize tokenise",
    "init": "fetch new",
    "doctor": "env check",
    "--version": "version",
    "--help": "help",
}
OUR_COMMANDS = {word: ours for ours, words in OTHER_NAMES.items() for word in words.split()}
# Elsewhere these are commands. Here the recipe names the task.
RECIPES = {"finetune": "sft", "fine-tune": "sft", "distill": "distill_logits", "distil": "distill_logits"}
RECIPES |= {name: name for name in ("sft", "pretrain", "distill_logits")} | {"distill_hidden": "encoder"}


def with_joined_overrides(arguments: list[str], options: Collection[str]) -> list[str]:
    """`--optim.lr 1e-4` becomes `--optim.lr=1e-4`. `options` are the commands' own, which stay as they are."""
    joined: list[str] = []
    for argument in arguments:
        before = joined[-1] if joined else ""
        awaits_value = before.startswith("--") and "=" not in before and before not in (*options, "--")
        if awaits_value and not argument.startswith("--"):
            joined[-1] = f"{before}={argument}"
        else:
            joined.append(argument)
    return joined


def with_command_and_recipe_first(arguments: list[str], valued: Collection[str]) -> list[str]:
    """So that overrides may be typed before them. `valued` are the commands' own options that take a value."""
    words: list[str] = []
    settings: list[str] = []
    for before, argument in pairwise(["", *arguments]):
        is_option = argument.startswith("-") or before in valued
        is_override = "=" in argument and not os.path.exists(argument)
        (settings if is_option or is_override else words).append(argument)
    return arguments if "--" in arguments else words + settings


def with_command(arguments: list[str], commands: Collection[str]) -> list[str]:
    """Puts in the `train`, and the demo's recipe, that may be left out."""
    first = arguments[0] if arguments else "="
    if first in (*commands, "-h", "--help", "--version"):
        return arguments
    if "=" in first and not os.path.exists(first):
        return ["train", str(bundled.DEMO), f"data.sources.0.path={bundled.ROOT / 'data/prompts.txt'}", *arguments]
    if not os.path.exists(first) and first.replace("-", "").replace("_", "").isalpha():
        raise UserError(f"{first} is neither a command nor a recipe file; {_hint(first.lower(), commands)}")
    return ["train", *arguments]


def _hint(word: str, commands: Collection[str]) -> str:
    if word in RECIPES:
        return f"a recipe names the task, as in `stillhouse train launch/recipes/{RECIPES[word]}.yaml`"
    meant = OUR_COMMANDS.get(word) or nearest(word, commands)
    return f"did you mean {meant}?" if meant else "`stillhouse --help` lists the commands"
