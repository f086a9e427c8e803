"""Choosing which of a prompt's answers are trained, and counting the others."""

import json
from collections import Counter
from dataclasses import dataclass

from typing_extensions import TypedDict

from stillhouse.corpus.chat.checks import Check
from stillhouse.errors import NoAnswers
from stillhouse.files.stored_json import Total
from stillhouse.stages.questions import Prompt
from stillhouse.targets.answers.chats import Reply

SHOWN_FAILURES = 3


class Score(TypedDict):
    """How a model's answers did in the check."""

    tries: Total
    right: Total
    prompts: Total
    prompts_with_none: Total


def no_score() -> Score:
    return {"tries": 0, "right": 0, "prompts": 0, "prompts_with_none": 0}


@dataclass
class Sieve:
    check: Check | None

    def __post_init__(self) -> None:
        self.left_out: Counter[str] = Counter()
        self.scores = {"all": no_score(), "validation": no_score()}
        self.repeats = 0
        self._failures: list[str] = []

    def kept(self, prompt: Prompt, replies: list[Reply], is_scored: bool) -> list[Reply]:
        self.left_out.update(reply.flaw for reply in replies if reply.flaw)
        right = [reply for reply in replies if not reply.flaw and self._passes(prompt, reply)]
        for score in (self.scores["all"], *([self.scores["validation"]] if is_scored else [])):
            score["tries"] += len(replies)
            score["right"] += len(right)
            score["prompts"] += 1
            score["prompts_with_none"] += not right
        if not right and len(self._failures) < SHOWN_FAILURES:
            self._failures.append(_shown(prompt, replies[0]))
        distinct: dict[str, Reply] = {}
        for reply in right:
            distinct.setdefault(_content(reply), reply)
        self.repeats += len(right) - len(distinct)
        return list(distinct.values())

    def _passes(self, prompt: Prompt, reply: Reply) -> bool:
        return not self.check or self.check.passes(reply.text, prompt.record, prompt.place, reply.is_cut)

    def nothing_passed(self) -> NoAnswers:
        assert self.check
        return NoAnswers(
            f"no answer to a training prompt passes {self.check.name}. Some that fail:{''.join(self._failures)}\n"
            "Change answers.check, which asks for no new answers; or change answers.system or answers.max_tokens. "
            "A teacher that reasons for too long may take answers.template_args.enable_thinking=false"
        )


def _content(reply: Reply) -> str:
    """A server gives each call a new id."""
    calls = [call["function"] for call in reply.message.get("tool_calls", [])]
    return json.dumps([reply.text.strip(), reply.message.get("reasoning_content"), calls])


def _shown(prompt: Prompt, reply: Reply) -> str:
    ending = " (cut at the limit)" if reply.is_cut else ""
    answer = f"none; such {reply.flaw}" if reply.flaw else f"{reply.text[-200:]!r}{ending}"
    lines = [f"{prompt.place}: {prompt.question!r:.200}", f"  record: {prompt.other_columns!r:.200}"]
    return "".join(f"\n  {line}" for line in (*lines, f"  answer: {answer}"))
