"""Writing `answers.system` and `answers.template_args` into a chat template.

Every program that reads the export then asks the student as it was trained.
"""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING

from stillhouse.corpus.chat.template import Template
from stillhouse.errors import UserError
from stillhouse.recipe.answers import Answers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

END = "{#- The model's own template follows. #}"
DEFAULT_SYSTEM = "{{%- if messages[0]['role'] != 'system' %}}{{%- set messages = [{}] + messages %}}{{%- endif %}}"
SYSTEM_IN_THE_FIRST_TURN = (
    "{%- set first_text = messages[0]['content'] + '\\n\\n' + messages[1]['content'] %}"
    "{%- set messages = [{'role': messages[1]['role'], 'content': first_text}] + messages[2:] %}"
)


def add_presets(tokenizer: PreTrainedTokenizerFast, settings: Answers) -> None:
    """They take the place of those from an earlier round."""
    if not (settings.system or settings.template_args):
        return
    own = {name: source.rpartition(END)[2] for name, source in _sources(tokenizer).items()}
    _set_sources(tokenizer, own)
    arguments = {name: value for name, value in settings.template_args.items() if _is_read(name, tokenizer)}
    prefix = "".join(f"{{%- set {name} = {_literal(value)} %}}" for name, value in arguments.items())
    if settings.system:
        template = Template(tokenizer)
        prefix += DEFAULT_SYSTEM.format(_literal(template.written({"role": "system", "content": settings.system})))
        prefix += "" if template.keeps_system else SYSTEM_IN_THE_FIRST_TURN
    if prefix:
        _set_sources(tokenizer, {name: prefix + END + source for name, source in own.items()})


def require_read(settings: Answers, tokenizer: PreTrainedTokenizerFast) -> None:
    """For the model that answers. A student of another family need not have the same variables."""
    if unread := [name for name in settings.template_args if not _is_read(name, tokenizer)]:
        raise UserError(f"answers.template_args: the {settings.by}'s chat template has no {unread[0]}; remove it")


def _literal(value: object) -> str:
    """As Jinja. Python's `repr` would escape a no-break space, in a way that llama.cpp cannot read."""
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _is_read(name: str, tokenizer: PreTrainedTokenizerFast) -> bool:
    return any(re.search(rf"\b{name}\b", source) for source in _sources(tokenizer).values())


def _sources(tokenizer: PreTrainedTokenizerFast) -> dict[str, str]:
    """Some tokenizers have several templates, by name."""
    found = tokenizer.chat_template
    return found if isinstance(found, dict) else {"default": found}


def _set_sources(tokenizer: PreTrainedTokenizerFast, sources: dict[str, str]) -> None:
    tokenizer.chat_template = sources if isinstance(tokenizer.chat_template, dict) else sources["default"]
