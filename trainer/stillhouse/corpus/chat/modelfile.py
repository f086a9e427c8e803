"""Ollama's Modelfile. Ollama reads no Jinja, so a chat template is rendered, cut up, and joined again in Go's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from stillhouse.corpus.chat import probes
from stillhouse.corpus.chat.markers import between
from stillhouse.corpus.chat.messages import Message
from stillhouse.corpus.chat.probes import ANSWERED, ASKED, ASKED_AGAIN, PROBED, QUESTION
from stillhouse.corpus.chat.template import Template

QUOTES = '"""'
TURNS = ["Hello!", "Hi. What is it?", 'Is 2 < 3?\nSay "yes" or "no".', "Yes.\n\nIt is.", "Thanks"]


@dataclass(frozen=True)
class Pieces:
    """What a template writes around the messages of a plain chat."""

    opening: str  # up to the first question, in a chat without a system message
    around_system: tuple[str, str] | None  # the same with one; None if the template takes none
    before_answer: str
    before_question: str
    prompt_end: str

    @classmethod
    def of(cls, template: Template, bos: str) -> Pieces | None:
        """None if the template does more than to join such pieces. `bos` is what Ollama puts first by itself."""
        plain = template.attempt([QUESTION, probes.ANSWER, probes.SECOND_QUESTION], prompt=True).removeprefix(bos)
        with_system = template.attempt([probes.SYSTEM, QUESTION], prompt=True).removeprefix(bos)
        before_system, has_system, after_system = with_system.partition(ASKED)[0].partition(PROBED)
        pieces = cls(
            opening=plain.partition(ASKED)[0],
            around_system=(before_system, after_system) if has_system else None,
            before_answer=between(plain, ASKED, ANSWERED),
            before_question=between(plain, ANSWERED, ASKED_AGAIN),
            prompt_end=between(plain, ASKED_AGAIN),
        )
        systems = ["", "Be brief."] if template.keeps_system else [""]
        chats = [(system, TURNS[:length]) for system in systems for length in (1, 3, 5)]
        agrees = all(bos + pieces.join(*chat) == template.attempt(_messages(*chat), prompt=True) for chat in chats)
        return pieces if agrees else None

    @property
    def default_system(self) -> str:
        """The system message that makes no difference to the prompt, or ""."""
        if not self.around_system:
            return ""
        before, after = self.around_system
        message = self.opening.removeprefix(before).removesuffix(after)
        return message if before + message + after == self.opening else ""

    def join(self, system: str, turns: list[str]) -> str:
        """The prompt that `in_go` gives, for turns that begin and end with the user's."""
        text = system.join(self.around_system) if system and self.around_system else self.opening
        text += turns[0]
        for answer, question in zip(turns[1::2], turns[2::2], strict=True):
            text += self.before_answer + answer + self.before_question + question
        return text + self.prompt_end

    def in_go(self) -> str:
        """Ollama may cut a long chat before an answer, which is then left out too."""
        opening = _printing(self.opening)
        if self.around_system:
            with_system = "{{ .System }}".join(map(_printing, self.around_system))
            opening = "{{ if .System }}" + with_system + "{{ else }}" + opening + "{{ end }}"
        lines = [
            '{{- $last := "none" }}' + opening,
            "{{- range .Messages }}",
            '  {{- if eq .Role "user" }}',
            '    {{- if eq $last "assistant" }}' + _printing(self.before_question) + "{{ end }}",
            "    {{- .Content }}{{ $last = .Role }}",
            '  {{- else if and (eq .Role "assistant") (eq $last "user") }}' + _printing(self.before_answer),
            "    {{- .Content }}{{ $last = .Role }}",
            "  {{- end }}",
            "{{- end }}",
            '{{- if eq $last "user" }}' + _printing(self.prompt_end) + "{{ end }}",
        ]
        return "\n".join(lines)


def _messages(system: str, turns: list[str]) -> list[Message]:
    first: list[Message] = [{"role": "system", "content": system}] if system else []
    return first + [{"role": "assistant" if i % 2 else "user", "content": text} for i, text in enumerate(turns)]


def _printing(text: str) -> str:
    """The Go action that prints this text. It has no character that Go or the Modelfile would read as its own."""

    def escaped(character: str) -> str:
        if character.isprintable() and character not in '"\\':
            return character
        return {"\n": r"\n", '"': r"\x22", "\\": r"\\"}.get(character, rf"\U{ord(character):08x}")

    return '{{ "' + "".join(map(escaped, text)) + '" }}' if text else ""


def _can_quote(text: str) -> bool:
    """A Modelfile has no escapes, and Ollama drops what is not printable."""
    return bool(text) and QUOTES not in text and all(x.isprintable() or x in "\n\t" for x in text)


def modelfile(gguf_name: str, pieces: Pieces | None, stops: list[str], sampling: Mapping[str, float]) -> str:
    """Without `pieces`, the model continues text. Their opening has the default system message in any case."""
    lines = ["# Written by `stillhouse export --gguf`.", f"FROM ./{gguf_name}"]
    lines.append("TEMPLATE " + QUOTES + (pieces.in_go() if pieces else "{{ .Prompt }}") + QUOTES)
    if pieces and _can_quote(pieces.default_system):
        lines.append(f"SYSTEM {QUOTES}{pieces.default_system}{QUOTES}")
    lines += [f"PARAMETER stop {QUOTES}{stop}{QUOTES}" for stop in stops if _can_quote(stop)]
    lines += [f"PARAMETER {name} {value}" for name, value in sampling.items()]
    return "\n".join(lines) + "\n"
