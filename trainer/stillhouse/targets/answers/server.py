"""Asking an OpenAI-style server for one answer."""

from __future__ import annotations

import os
import re
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from stillhouse.corpus.chat.messages import read_turn
from stillhouse.errors import BadRecord, Failure, UserError, first_line
from stillhouse.targets.answers.chats import ONLY_REASONING, UNREADABLE_CALL, Reply, is_blank

Request = dict[str, Any]  # the body of a chat completion
RETRIES = 6  # by the client, of a lost connection, a 429 or a 5xx; their waits come to about 20 seconds
TRIES_OF_A_MALFORMED_REPLY = 3
# The client adds others from the environment, which may hold a key.
HEADERS = ("host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent")
FAILED = ("abort", "error")  # as a finish_reason
INLINE_REASONING = re.compile(r"\s*<think>(.*?)(?:</think>\s*|\Z)", re.DOTALL)
EMPTY, FILTERED = "answers were left out, as they are empty", "answers were left out, as the server filtered them"


class Choice(BaseModel):
    message: dict[str, Any]
    finish_reason: str | None = None


class Usage(BaseModel):
    completion_tokens: int | None = None


class Completion(BaseModel):
    """What is kept of the server's reply."""

    choices: list[Choice] = Field(min_length=1)
    usage: Usage | None = None

    def reply(self) -> Reply:
        choice, tokens = self.choices[0], (self.usage and self.usage.completion_tokens) or 0
        is_cut = choice.finish_reason == "length"
        try:
            message = read_turn({"content": ""} | choice.message | {"role": "assistant"}, "the answer").message
        except BadRecord:
            return Reply.left_out(UNREADABLE_CALL, is_cut, tokens)
        if inline := INLINE_REASONING.match(message["content"]):  # from a server that does not parse reasoning
            message["content"] = message["content"][inline.end() :]
            message |= {"reasoning_content": inline[1].strip()} if inline[1].strip() else {}
        if choice.finish_reason == "content_filter" or choice.message.get("refusal"):
            return Reply.left_out(FILTERED, is_cut, tokens)
        if is_cut and "tool_calls" in message:
            return Reply.left_out(UNREADABLE_CALL, is_cut, tokens)
        if is_blank(message):
            return Reply.left_out(ONLY_REASONING if is_cut or "reasoning_content" in message else EMPTY, is_cut, tokens)
        return Reply(message, is_cut, tokens)


class Server:
    def __init__(self, url: str, key_env: str | None) -> None:
        try:
            import openai
        except ModuleNotFoundError:
            raise UserError("teacher.url needs the openai package; run `pip install openai`") from None
        self.url, self._key = url, _key_in(key_env) if key_env else ""
        self._limit = "max_tokens"
        # A redirect could lead anywhere, and a proxy would read plain http, which is mostly this machine's own.
        transport = openai.DefaultHttpxClient(
            follow_redirects=False, trust_env=url.startswith("https"), event_hooks={"request": [self._sign]}
        )
        self._client = openai.OpenAI(base_url=url, api_key="unused", max_retries=RETRIES, http_client=transport)

    def close(self) -> None:
        self._client.close()

    def _sign(self, request: Any) -> None:
        for name in set(request.headers) - set(HEADERS):
            del request.headers[name]
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"

    def ask(self, request: Request) -> Completion:
        """Raises BadRecord if the server will not take this request."""
        for _ in range(TRIES_OF_A_MALFORMED_REPLY):
            text = self._post(request)
            try:
                completion = Completion.model_validate_json(text)
            except ValidationError:
                continue
            if completion.choices[0].finish_reason not in FAILED:
                return completion
        raise Failure(f"{self.url} replies with {self._quoted(text)}, which is no finished chat completion")

    def _post(self, request: Request) -> str:
        import openai

        limit = self._limit
        body = {limit if name == "max_tokens" else name: value for name, value in request.items()}
        try:
            return self._client.post("/chat/completions", body=body, cast_to=str)
        except openai.APIConnectionError as error:
            cause = self._quoted(first_line(error.__cause__ or error))
            raise Failure(f"{self.url} does not answer: {cause}. Is its server running?") from None
        except openai.APIStatusError as error:
            if error.code == "unsupported_parameter" and error.param == limit == "max_tokens":
                self._limit = "max_completion_tokens"  # OpenAI's reasoning models need this name, which Ollama ignores
                return self._post(request)
            raise self._refusal(error.status_code, error.response.text) from None

    def _refusal(self, status: int, text: str) -> Failure:
        said = f"{self.url} replies with status {status}: {self._quoted(text)}"
        if status in (400, 413, 422, 500):  # llama.cpp gives the last for an answer that it cannot parse
            return BadRecord(said)
        if status in (401, 403):
            return UserError(f"{said}. teacher.key_env names the environment variable that holds its key")
        if status in (408, 409, 429) or status >= 500:
            return Failure(f"{said}, also after {RETRIES} retries. Wait until it is ready, or lower answers.batch_size")
        return UserError(f"{said}. Check teacher.name, and teacher.url, which mostly ends in /v1")

    def _quoted(self, text: str) -> str:
        """Some servers repeat the key in their errors."""
        return repr((text.replace(self._key, "***") if self._key else text).strip()[:300])


def _key_in(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key:  # what was written may be the key itself, so it is not repeated
        raise UserError("teacher.key_env names no environment variable that is set; put the key in one, and name it")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"the variable {variable} holds a line break or another character that no key has")
    return key
