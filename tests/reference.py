"""Writes docs/recipe.md and launch/recipes/recipe.schema.json from the typed recipe."""

import json
from typing import Literal, get_args, get_origin

from stillhouse.files import bundled
from stillhouse.tasks.lookup import built_in, recipe_keys, recipe_schema

SCHEMA = bundled.ROOT / "launch/recipes/recipe.schema.json"
INTRODUCTION = """# Recipe reference

<!-- Generated from the recipe's schema by `python tests/reference.py`. -->

A recipe is a YAML file. It needs `task`, `model` and, to distil, `teacher`.
Every task but `distill_hidden` needs `data.sources`.
Overrides follow it on the command line, as `optim.lr=3e-4`, `--optim.lr=3e-4` or `--optim.lr 3e-4`.
Items of a list go by number, as in `data.sources.0.path=my.jsonl`. A text field takes its value as typed, unless all
of it is quoted, or it is a list or `null` where the field allows one. Other values are YAML.
Relative paths start from the working directory. A run's `recipe.yaml` has every key
as it was resolved.

An editor with the YAML language server completes and checks the keys of a recipe whose first line is
`# yaml-language-server: $schema=recipe.schema.json`. The bundled recipes have that line, and `stillhouse init` writes
the schema beside them.

## Defaults by task

A language model that starts from `model.name` has an `optim.lr` of 5e-5, or 3e-4 with a LoRA.
A `distill_hidden` run that is counted in steps decays over the last three fifths of them.
With the bundled prompts, [its length follows them](encoder.md#prompts), and `data.max_len` is 512. Otherwise these
replace the defaults in the tables below:
"""


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return (
        [] if get_origin(annotation) is dict else [choice for part in get_args(annotation) for choice in choices(part)]
    )


def page():
    lines = [INTRODUCTION]
    lines += [
        f"- `{task}`: " + ", ".join(f"`{key}={value}`" for key, value in schema.DEFAULTS.items())
        for task, schema in built_in().items()
    ]
    sections = {}
    for name, field in recipe_keys():
        if field.description and not name.startswith("data.validation."):  # it has the keys of data.sources
            default = (
                "required"
                if field.is_required()
                else ""
                if field.default in (None, [], {})
                else f"`{json.dumps(field.default)}`".replace('"', "")
            )
            options = f" One of `{'`, `'.join(found)}`." if len(found := choices(field.annotation)) > 1 else ""
            sections.setdefault(name.partition(".")[0] if "." in name else "Top level", []).append(
                f"| `{name}` | {default} | {field.description}{options} |"
            )
    for title, rows in sections.items():
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (bundled.ROOT / "docs/recipe.md").write_text(page())
    SCHEMA.write_text(json.dumps(recipe_schema(), indent=1) + "\n")
