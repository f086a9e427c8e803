"""What a template writes around a turn: the header before it, and the marker at which a model ends it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, AnyStr

from stillhouse.corpus.chat import probes
from stillhouse.corpus.chat.probes import ANSWER, ANSWERED, ASKED, QUESTION
from stillhouse.corpus.text.special_tokens import any_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


def between(text: str, first: str, second: str | None = None) -> str:
    """What follows `first`, up to `second`. It is empty if either is missing."""
    rest = text.partition(first)[2]
    if second is None:
        return rest
    return rest.partition(second)[0] if second in rest else ""


def common_start(one: AnyStr, other: AnyStr) -> AnyStr:
    if one == other:
        return one
    return one[: len(os.path.commonprefix([one, other]))]  # noqa: RUF071 (these are not paths)


def _beginning_in(text: str, header: str) -> str:
    """The longest beginning of `header` that occurs in `text`."""
    while header not in text:
        header = header[:-1]
    return header


class Markers:
    """A marker is a control token, or else a text that the tokenizer spells with ordinary tokens."""

    controls: list[str]  # the tokens that only the template may write
    headers: list[str]  # an assistant's turn starts after one of these
    reasoning_headers: list[str]  # the same for one with reasoning, which may fill a block that the prompt leaves empty
    result_end: str  # what follows a tool's result
    answer_end: str  # the stop that ends a chat's last answer
    call_end: str  # the stop that ends a turn with calls
    stops: list[str]  # every marker at which generation must stop
    false_ends: list[str]  # these end earlier turns, but also occur inside a turn, so generation cannot stop at them
    closers: list[str]  # whatever may end a turn of any role

    def __init__(self, tokenizer: PreTrainedTokenizerFast, render: Callable[..., str]) -> None:
        """`render` gives a chat's text, or "" if the template refuses the chat."""
        self._render, self._eos = render, tokenizer.eos_token or ""
        self._exchange = render([QUESTION, ANSWER])
        self._thoughtful = render([QUESTION, ANSWER | {"reasoning_content": probes.THOUGHT}])
        self._two_exchanges = render([QUESTION, ANSWER, probes.SECOND_QUESTION, probes.SECOND_ANSWER])

        # Some tokenizers do not flag their turn markers as special, so added tokens in the prompt are control tokens
        # too. Reasoning tags such as <think> are not, because the data has to be able to write them.
        added = list(tokenizer.added_tokens_decoder.values())
        unflagged = [token.content for token in added if not token.special and token.content.strip()]
        prompted = render([QUESTION], prompt=True)
        self.controls = [token.content for token in added if token.special]
        self.controls += [token for token in unflagged if token in prompted and "think" not in token]
        self._any_control = any_of(self.controls)
        self._any_added = any_of([*self.controls, *unflagged])

        self._inside = self._inside_of_turns()
        self._learn_answer_ends()
        self._learn_call_end()
        self.stops = list(dict.fromkeys(filter(None, [*self.stops, self.call_end, self._eos])))
        self.controls += [token for token in unflagged if token in self.stops and token not in self.controls]

        before_answer = between(self._exchange, ASKED, ANSWERED)
        header = self._prompts_header(prompted, before_answer)
        self._learn_headers(header)
        after_question = before_answer.partition(header or before_answer or " ")[0]
        self.closers = [*self.stops, *self.false_ends, self._first_marker(after_question)]

    def _first_marker(self, text: str) -> str:
        """The control token that the text starts with, or else what it spells before any."""
        text = text.strip()
        control = self._any_control.search(text)
        if not control:
            return text
        return text[: control.start()].strip() or control.group()

    def _inside_of_turns(self) -> str:
        """What the template writes between the parts of one turn, where a model must not stop."""
        two_calls = self._render([QUESTION, probes.calling(times=2)])
        after_reasoning = between(self._thoughtful, probes.THOUGHT, ANSWERED)
        return after_reasoning + between(two_calls, probes.ARGUMENT, probes.ARGUMENT)

    def _stop_in(self, text: str) -> str:
        """The first marker in the text that follows a turn at which generation can stop, if there is one."""
        candidates = [self._first_marker(text), *self._any_control.findall(text)]
        return next((marker for marker in candidates if marker not in self._inside), "")

    def _learn_answer_ends(self) -> None:
        after_last = between(self._exchange, ANSWERED)
        after_earlier = between(self._two_exchanges, ANSWERED, probes.ASKED_AGAIN)
        self.false_ends = []
        if self._eos and self._eos in after_last:
            through_eos = after_last.partition(self._eos)[0] + self._eos
            if after_earlier.startswith(through_eos):  # every turn goes on to the EOS, whatever closes its text
                self.answer_end, self.stops = self._eos, [self._eos]
                return

        last_end = self._stop_in(after_last)
        earlier_end = self._first_marker(after_earlier)
        if last_end and last_end in after_earlier:
            earlier_end = last_end
        elif earlier_end and earlier_end in self._inside:
            self.false_ends, earlier_end = [earlier_end], ""
        # Where a template writes nothing after the last answer, the user's header is what ends a turn.
        is_token = bool(self._any_added.fullmatch(earlier_end))
        self.answer_end = last_end or (earlier_end if is_token else self._eos or earlier_end)
        self.stops = [self.answer_end, earlier_end]

    def _learn_call_end(self) -> None:
        called = between(self._render([QUESTION, probes.calling()]), probes.ARGUMENT)
        with_result = self._render([QUESTION, probes.calling(), probes.RESULT])
        after_call = between(with_result, probes.ARGUMENT, probes.RETURNED) or called
        if known := any_of([*self.stops, self._eos]).search(after_call):
            self.call_end = known.group()
            return
        # The last token of the call's own text ends it, or else the token that announces the result.
        announcement = after_call.removeprefix(called) if after_call.startswith(called) else ""
        own_last = [token for token in self.controls if called.rstrip().endswith(token)]
        candidates = [*own_last, *self._any_added.findall(announcement), self._first_marker(announcement)]
        self.call_end = next((marker for marker in candidates if marker not in self._inside), "")

    def _prompts_header(self, prompted: str, before_answer: str) -> str:
        """As much of the generation prompt as also stands before an answer. It may go on to open a reasoning block."""
        asked = self._render([QUESTION])
        header = prompted.removeprefix(asked) if prompted.startswith(asked) and prompted != asked else before_answer
        return _beginning_in(before_answer, header)

    def _learn_headers(self, header: str) -> None:
        """The prompt's header comes first. Others stand in its place before an earlier answer, and after a result."""
        before_earlier = between(self._two_exchanges, ASKED, ANSWERED)
        earlier = before_earlier[before_earlier.rfind(_beginning_in(before_earlier, header)) :]
        resumed = self._render([QUESTION, probes.calling(), probes.RESULT, ANSWER])
        after_result = between(resumed, probes.RETURNED, ANSWERED)
        self.result_end = self._first_marker(after_result)
        # A call may follow the header without its space.
        self.headers = list(filter(None, [header, header.rstrip(), earlier, after_result]))
        before_reasoning = between(self._thoughtful, ASKED, probes.THOUGHT)
        self.reasoning_headers = list(filter(None, [header, _beginning_in(before_reasoning, header), *self.headers]))
