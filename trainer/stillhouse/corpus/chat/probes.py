"""Made-up messages, by which a template's behaviour is learned."""

from collections.abc import Mapping

from stillhouse.corpus.chat.messages import Message

# Words that no template has or treats specially, and that JSON and Python's repr both leave as they are.
ASKED, ANSWERED, THOUGHT, PROBED, ARGUMENT, RETURNED, ASKED_AGAIN = (f"zq{letter}probe" for letter in "abcdefg")

SYSTEM = {"role": "system", "content": PROBED}
QUESTION = {"role": "user", "content": ASKED}
SECOND_QUESTION = {"role": "user", "content": ASKED_AGAIN}
ANSWER = {"role": "assistant", "content": ANSWERED}
SECOND_ANSWER = {"role": "assistant", "content": PROBED}
RESULT = {"role": "tool", "content": RETURNED, "name": "f", "tool_call_id": "call00001"}
ARGUMENTS = {"key": ARGUMENT}
TOOL = {
    "type": "function",
    "function": {"name": PROBED, "description": "", "parameters": {"type": "object", "properties": {}}},
}


def calling(times: int = 1, numbered: bool = True, arguments: Mapping[str, object] = ARGUMENTS) -> Message:
    """An assistant's turn that calls the tool."""
    calls = []
    for number in range(1, times + 1):
        identity = {"id": f"call{number:05d}"} if numbered else {}
        calls.append({**identity, "type": "function", "function": {"name": PROBED, "arguments": arguments}})
    return {"role": "assistant", "content": "", "tool_calls": calls}
