"""Which characters of a rendered chat are trained, and the check that each trained turn is whole and ends on a stop."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import groupby, pairwise

from stillhouse.corpus.chat.chats import Chat
from stillhouse.corpus.chat.passages import Kind, Passage, locate
from stillhouse.corpus.chat.template import Template
from stillhouse.corpus.text.special_tokens import any_of
from stillhouse.errors import BadRecord

REWRITTEN = "trained turns that the chat template shortens or rewrites"
REASONING_STRIPPED = "trained turns whose reasoning the chat template strips, so that it is not trained"
TEXT_DROPPED = "trained turns whose text the chat template drops, keeping only their calls or reasoning"
ARGUMENTS_DROPPED = "turns with calls whose arguments the chat template drops"
CONTEXT_DROPPED = "untrained turns whose text the chat template drops"
NO_STOP = "trained turns that the chat template does not end with a stop token"
WAY_OUT = "try data.chat_template=chatml"

Span = tuple[int, int, float]  # first character, end, weight


@dataclass
class _Stretch:
    """A turn's passages, as far as they stand together. A template may put results between a turn's calls and text."""

    turn: int
    passages: list[Passage]
    floor: int  # where the text of the turn before ends
    ceiling: int  # where that of the next starts
    is_last: bool

    @property
    def start(self) -> int:
        return self.passages[0].start

    @property
    def end(self) -> int:
        return max(passage.end for passage in self.passages)


class SpanFinder:
    def __init__(self, template: Template) -> None:
        self.template, self.markers = template, template.markers
        self._any_stop = any_of(self.markers.stops)
        self._any_end = any_of([*self.markers.stops, *self.markers.false_ends])
        self._any_closer = any_of(self.markers.closers)
        self._any_closer_or_result_end = any_of([*self.markers.closers, self.markers.result_end])
        self._closer_ahead = re.compile(rf"\s*(?:{self._any_closer.pattern})")

    def find(self, chat: Chat, text: str, counts: Counter[str]) -> tuple[str, list[Span]]:
        """The text, with a stop at its end if the template wrote none, and its trained spans in order.

        What the template loses is refused, or added to `counts`.
        """
        passages = locate(chat, text, self.template)
        for turn, own in groupby(passages, lambda passage: passage.turn):
            _check_losses(chat, turn, list(own), self.template, counts)
        spans = []
        unstopped = set()  # the ends of answers that have no stop
        for stretch in _stretches(passages, len(text)):
            weight = chat.weights[stretch.turn]
            if not weight:
                continue
            if chat.messages[stretch.turn]["role"] != "assistant":
                closer = self._closer_ahead.match(text, stretch.end)
                spans.append((stretch.start, closer.end() if closer else stretch.end, weight))
                continue
            self._refuse_early_stop(stretch, text)
            if ending := self._any_end.search(text, stretch.end, stretch.ceiling):
                end = ending.end()
            elif stretch.turn == len(chat.messages) - 1 and stretch.is_last:
                text += self._missing_stop(stretch)
                end = len(text)
            else:
                end = stretch.end
            if not text.endswith(tuple(self.markers.stops), stretch.end, end):
                unstopped.add(end)
            spans.append((self._start(stretch, text), end, weight))
        # An answer that runs straight into the next is one piece of writing, which has that one's stop.
        counts[NO_STOP] += len(unstopped - {start for start, _, _ in spans})
        return text, spans

    def _start(self, stretch: _Stretch, text: str) -> int:
        """After the header. The template may put text of its own there, such as <think>, which the model writes too."""
        first = stretch.passages[0].kind
        for header in self.markers.reasoning_headers if first is Kind.REASONING else self.markers.headers:
            # The texts on both sides may seem to reach into the header, where they have the same spaces or tags.
            spaces = len(header) - len(header.lstrip())
            at = text.rfind(header, max(stretch.floor - spaces, 0), stretch.start + len(header) - 1)
            if at >= 0 and not self._any_closer.search(text, at + len(header), stretch.start):
                return at + len(header)
        if first is Kind.TEXT:
            return stretch.start
        # With no header, whatever opens the call or the reasoning follows the end of the turn before.
        closers = self._any_closer_or_result_end.finditer(text, stretch.floor, stretch.start)
        return max((closer.end() for closer in closers), default=stretch.floor)

    def _missing_stop(self, stretch: _Stretch) -> str:
        """Some templates leave the end of a turn to the next one's header, which the last turn lacks."""
        has_calls = any(passage.kind is Kind.NAME for passage in stretch.passages)
        return (has_calls and self.markers.call_end) or self.markers.answer_end

    def _refuse_early_stop(self, stretch: _Stretch, text: str) -> None:
        for earlier, later in pairwise(stretch.passages):
            if later.kind is Kind.NAME and (stop := self._any_stop.search(text, earlier.end, later.start)):
                raise BadRecord(
                    f"the chat template writes {stop.group()} in the middle of turn {stretch.turn + 1}, where "
                    f"generation would stop; give each call a turn of its own, or {WAY_OUT}"
                )


def _stretches(passages: list[Passage], length: int) -> list[_Stretch]:
    shown = sorted((passage for passage in passages if passage.is_shown), key=lambda passage: passage.start)
    stretches: list[_Stretch] = []
    for turn, together in groupby(shown, lambda passage: passage.turn):
        stretch = _Stretch(turn, list(together), floor=0, ceiling=length, is_last=True)
        if stretches:
            previous = stretches[-1]
            stretch.floor = previous.end
            previous.ceiling, previous.is_last = stretch.start, False
        stretches.append(stretch)
    return stretches


def _check_losses(chat: Chat, turn: int, passages: list[Passage], template: Template, counts: Counter[str]) -> None:
    dropped = {passage.kind for passage in passages if not passage.is_shown}
    if Kind.NAME in dropped:
        raise BadRecord(
            f"the chat template drops a call of turn {turn + 1}; "
            f"give each call a turn of its own, followed by its result, or {WAY_OUT}"
        )
    has_arguments = any(call["function"]["arguments"] for call in chat.messages[turn].get("tool_calls", []))
    counts[ARGUMENTS_DROPPED] += Kind.ARGUMENT in dropped or (has_arguments and not template.keeps_arguments)
    if not chat.weights[turn]:
        counts[CONTEXT_DROPPED] += Kind.TEXT in dropped
        return
    shown = [passage for passage in passages if passage.is_shown]
    if not shown and Kind.TEXT in dropped:
        raise BadRecord(f"the chat template drops turn {turn + 1} ({chat.messages[turn]['role']}); {WAY_OUT}")
    counts[REASONING_STRIPPED] += Kind.REASONING in dropped
    counts[TEXT_DROPPED] += Kind.TEXT in dropped
    texts = [passage for passage in shown if passage.kind is Kind.TEXT]
    counts[REWRITTEN] += any(passage.end - passage.start < len(passage.text.strip()) for passage in texts)
