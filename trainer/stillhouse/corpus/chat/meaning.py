"""Refuses records with a key that changes their meaning in a way that fine-tuning on text cannot follow."""

from collections.abc import Mapping
from typing import Any

from stillhouse.corpus.chat.messages import MEDIA, ROLE_OF, VERDICTS, is_empty
from stillhouse.corpus.readers.meaning import SWITCHES, WEIGHTS
from stillhouse.corpus.readers.values import truth
from stillhouse.errors import BadRecord


def refuse_media(fields: Mapping[str, Any]) -> None:
    for name in MEDIA:
        if not is_empty(fields.get(name)):
            raise _refusal(name, f'the record has "{name}"; only text can be trained on')


def refuse_nested_input(fields: Mapping[str, Any]) -> None:
    if not is_empty(fields.get("instances")):
        raise _refusal("instances", 'the record has its input under "instances"; write a record for each of those')


def refuse_lone_turn(fields: Mapping[str, Any]) -> None:
    """Some data sets hold one message a record, and link them into trees. Those are no plain texts."""
    role = str(fields.get("role")).strip().lower()
    if role in (*ROLE_OF, "prompter") or ("role" in fields and "parent_id" in fields):
        raise _refusal(
            "role",
            'the record has a "role", so it is one turn of a chat; gather each chat\'s turns under `messages`',
        )


def refuse_verdicts(fields: Mapping[str, Any], has_named_columns: bool) -> None:
    """Refuses a chat that is marked as bad, or as weighing more or less than others.

    A table whose columns the recipe has to name may be about anything, so there 0 can be a class and 70 a weight.
    """
    for name in (*VERDICTS, *SWITCHES, "chosen"):
        value = fields.get(name)
        is_false = str(value).strip().lower() == "false" if has_named_columns else truth(value) is False
        if is_false:
            raise _refusal(
                name,
                f'the record has "{name}": {value}, so its answer is not one to learn; '
                f"keep the others with `filter: {name}` in the source",
            )
        if name in SWITCHES and isinstance(value, list) and value:
            raise _refusal(name, f'the record has a list under "{name}"; put a `weight` on each turn instead')
    for name in () if has_named_columns else (*WEIGHTS, "sample_weight"):
        if not is_empty(fields.get(name)) and not truth(fields[name]):
            raise _refusal(name, f'the record has a "{name}" of its own; put it on the turns, beside the role')


def _refusal(name: str, reason: str) -> BadRecord:
    return BadRecord(f"{reason}. If the key does not matter, set data.ignore_keys=[{name}]")
