import json
import re

import pytest

import tiny
from stillhouse.corpus.chat.modelfile import Pieces, modelfile
from stillhouse.corpus.chat.template import CHATML, Template

SYSTEM_IN_THE_FIRST_TURN = (
    "{{ bos_token }}{% set system = messages[0]['content'] + '\\n\\n' if messages[0]['role'] == 'system' else '' %}"
    "{% for m in messages if m['role'] != 'system' %}"
    "[{{ m['role'] }}]{{ system if loop.first }}{{ m['content'] | trim }}{{ eos_token }}{% endfor %}[assistant]"
)
NO_SYSTEM = "{% if messages[0]['role'] == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML


def pieces_of(source, bos=""):
    return Pieces.of(Template(tiny.tokenizer(source)), bos)


def with_default(system):
    first = json.dumps({"role": "system", "content": system}, ensure_ascii=False)
    return f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = [{first}] + messages %}}{{% endif %}}{CHATML}"


def test_a_system_message_may_stand_inside_the_first_turn_and_the_bos_is_left_to_ollama():
    pieces = pieces_of(SYSTEM_IN_THE_FIRST_TURN, "<|endoftext|>")
    assert pieces.join("S", ["q", "a", "r"]) == (
        "[user]S\n\nq<|im_end|>[assistant]a<|im_end|>[user]r<|im_end|>[assistant]"
    )
    assert pieces.default_system == ""


def test_a_template_that_takes_no_system_message_is_given_none():
    assert ".System" not in pieces_of(NO_SYSTEM).in_go()


def test_a_template_that_moves_the_system_message_to_the_last_turn_has_no_pieces():
    assert pieces_of(SYSTEM_IN_THE_FIRST_TURN.replace("loop.first", "loop.last")) is None


@pytest.mark.parametrize("system", ['a """\nFROM other\n"""', "no\u00a0break \\n {{ .Prompt }}"])
def test_a_default_that_a_modelfile_cannot_quote_is_text_in_its_template(system):
    pieces = pieces_of(with_default(system))
    assert pieces.default_system == system
    text = modelfile("m.gguf", pieces, [], {})
    assert "SYSTEM" not in text
    assert text.count('"""') == 2
    literal = re.search(r'{{ else }}{{ "([^"]*)" }}', text)[1]  # Python reads the same escapes as Go
    assert literal.encode().decode("unicode_escape") == f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n"
