"""Whatever the template, a trained turn is whole and ends where the export stops, or else the user is told."""

from pathlib import Path

import pytest
from transformers import GenerationConfig

import tiny
from chat_files import ANSWER, ASK, WRONG, ChatFile
from stillhouse.corpus.chat.generation import TextGenerator
from stillhouse.corpus.chat.template import CHATML, Template
from stillhouse.tasks.language_export import save_tokenizer_and_stops

MARKERS = ["<U>", "<A>", "<T>", "<C>", "</C>", "<done>", "<pause>", "<go>"]


def template(answer, call=None, user="<U>{{ m.content }}"):
    """From what it writes for an answer, and for a turn with calls."""
    return (
        "{% for m in messages %}{% if m.role == 'user' %}" + user + "{% elif m.role == 'tool' %}<T>{{ m.content }}"
        "{% elif m.tool_calls %}<A>" + (call or "") + "{% else %}<A>" + answer + "{% endif %}{% endfor %}"
        "{{ '<A>' if add_generation_prompt }}"
    )


def each_call(arguments="c.function.arguments | tojson", calls="m.tool_calls"):
    return "{% for c in " + calls + " %}<C>{{ c.function.name }}{{ " + arguments + " }}</C>{% endfor %}"


TEXT = "{{ m.content }}"
ENDED = TEXT + "{{ eos_token }}"
NEXT_HEADER_ENDS = template(TEXT, TEXT + each_call())
CLOSES_TWICE = template(TEXT + "<done>{{ eos_token }}")
# It pauses after reasoning and after an earlier answer, and shows only a turn's first call, without its text.
CHANNELS = template(
    "{{ m.thinking + '<pause><A>' if m.thinking }}" + TEXT + "{{ '<done>' if loop.last else '<pause>' }}",
    each_call(calls="m.tool_calls[:1]") + "<go>",
)
PAUSES_BEFORE_ITS_END = template("{{ m.reasoning + '<pause>' if m.reasoning }}" + TEXT + "<pause><done>")
LAST_ENDS_OTHERWISE = template(TEXT + "{{ eos_token if loop.last else '<done>' }}")
STRIPS_REASONING = template("{{ m.content.split('</think>')[-1] }}{{ eos_token }}")


def words_with(text):
    words = tiny.tokenizer(text)
    words.add_tokens(MARKERS, special_tokens=True)
    return words


def calling(*places, text=""):
    calls = [{"function": {"name": "look", "arguments": f'{{"at":"{place}"}}'}} for place in places]
    return {"role": "assistant", "content": text, "tool_calls": calls}


RESULT = {"role": "tool", "content": "red"}
TWO_ANSWERS = [ASK, WRONG, ASK, ANSWER]
DEN = '<C>look{"at": "den"}</C>'


@pytest.mark.parametrize(
    ("text", "messages", "expected"),
    [
        (NEXT_HEADER_ENDS, TWO_ANSWERS, ["A hen.<U>", "A fox.<U>"]),
        (NEXT_HEADER_ENDS, [ASK, calling("den", "den", text="So."), RESULT, ANSWER], [f"So.{DEN * 2}<T>", "A fox.<U>"]),
        (NEXT_HEADER_ENDS, [ASK, calling("den")], [f"{DEN}<T>"]),
        (CLOSES_TWICE, TWO_ANSWERS, ["A hen.<done><|im_end|>", "A fox.<done><|im_end|>"]),
        (LAST_ENDS_OTHERWISE, TWO_ANSWERS, ["A hen.<done>", "A fox.<|im_end|>"]),
        (PAUSES_BEFORE_ITS_END, [ASK, ANSWER | {"thinking": "Red."}], ["Red.<pause>A fox.<pause><done>"]),
        (
            CHANNELS,
            [ASK, calling("den"), RESULT, ANSWER | {"reasoning_content": "Red."}],
            [f"{DEN}<go>", "Red.<pause><A>A fox.<done>"],
        ),
        *(
            (
                template(ENDED, each_call(as_text) + "{{ eos_token }}"),
                [ASK, calling("den")],
                ['<C>look{"at":"den"}</C><|im_end|>'],
            )
            for as_text in ("'' + c.function.arguments", "c.function.arguments")
        ),
        (
            template("{{ m.content[0].text }}{{ eos_token }}", user="<U>{{ m.content[0].text }}"),
            [ASK, ANSWER],
            ["A fox.<|im_end|>"],
        ),
        (
            template("{{ m.content | upper if m.content.endswith('.') else m.content }}{{ eos_token }}"),
            [ASK, ANSWER],
            ["A FOX.<|im_end|>"],
        ),
    ],
)
def test_generation_stops_at_the_end_of_each_trained_turn_and_not_before(world, text, messages, expected):
    words = words_with(text)
    assert ChatFile(world, [{"messages": messages}], words).trained() == expected

    save_tokenizer_and_stops(TextGenerator(words, None, chats=True), model := tiny.model(), Path("export"))
    model.generation_config.save_pretrained("export")
    stops = GenerationConfig.from_pretrained("export").eos_token_id
    stops = stops if isinstance(stops, list) else [stops]
    for turn in expected:
        ids = words(turn).input_ids
        assert [i in stops for i in ids] == [False] * (len(ids) - 1) + [True]


def test_a_template_of_plain_text_stops_at_the_next_speaker(world):
    words = tiny.tokenizer("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    trained = ChatFile(world, [{"messages": TWO_ANSWERS}], words).trained()
    assert [text.strip() for text in trained] == ["A hen.\nuser:", "A fox.\n<|im_end|>"]
    assert TextGenerator(words, None, chats=True).stop_strings == ["user:"]


THOUGHT = ANSWER | {"content": "<think>Red.</think>A fox."}
ONE_SYSTEM = CHATML.replace("in messages", "in messages if message.role != 'system' or message == messages[0]")


@pytest.mark.parametrize(
    ("text", "messages", "warning"),
    [
        (STRIPS_REASONING, [ASK, THOUGHT], "1 trained turns whose reasoning the chat template strips"),
        (CHATML, [ASK, ANSWER | {"thinking": "Red."}], "1 trained turns whose reasoning the chat template strips"),
        (CHANNELS, TWO_ANSWERS, "1 trained turns that the chat template does not end with a stop token"),
        (CHANNELS, [ASK, calling("den", text="So.")], "1 trained turns whose text the chat template drops"),
        (template(ENDED, each_call("''") + "<go>"), [ASK, calling("den")], "1 turns with calls whose arguments"),
        (ONE_SYSTEM, [ASK, {"role": "system", "content": "Later."}, ANSWER], "1 untrained turns whose text"),
    ],
)
def test_what_a_template_loses_is_warned_of(world, text, messages, warning):
    assert f"warning: {warning}" in ChatFile(world, [{"messages": messages}], words_with(text)).output()


def test_a_template_that_loses_nothing_gets_no_warning(world):
    chats = ChatFile(world, [{"messages": [ASK, calling("den"), RESULT, THOUGHT]}], words_with(NEXT_HEADER_ENDS))
    assert "warning" not in chats.output()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CHANNELS, "drops a call of turn 2"),
        (
            template(ENDED, each_call("c.function.arguments | tojson + (eos_token if loop.index > 1 else '')")),
            "writes <|im_end|> in the middle of turn 2",
        ),
    ],
)
def test_calls_that_a_model_could_not_make_are_refused(world, text, message):
    record = {"messages": [ASK, calling("den", "wood", "hill"), RESULT, RESULT, RESULT, ANSWER]}
    assert message in ChatFile(world, [record], words_with(text)).refusal()


@pytest.mark.parametrize("overrides", [["data.max_len=30000"], ["data.max_len=3000", "data.overlong=cut"]])
def test_the_work_on_a_chat_grows_with_its_turns_and_no_faster(world, monkeypatch, overrides):
    rendered, render = [], Template.render

    def counting(self, messages, *more):
        rendered.extend(messages)
        return render(self, messages, *more)

    monkeypatch.setattr(Template, "render", counting)
    tiny.config("llama", max_position_embeddings=30000).save_pretrained("long")
    chats = ChatFile(world, [{"messages": [ASK, ANSWER] * 500}], None, "model.name=long", *overrides)
    exchange = tiny.tokenizer().apply_chat_template([ASK, ANSWER])["input_ids"]
    assert chats.ids() == exchange * (500 if len(overrides) == 1 else 3000 // len(exchange))
    assert len(rendered) < 10 * 1000


def test_a_huge_message_is_skipped_or_cut_off_without_being_tokenised(world):
    records = [{"messages": [ASK, ANSWER, ASK, ANSWER | {"content": "fox " * 2**18}]}]
    assert "characters in those too long to count their tokens" in ChatFile(world, records).refusal()
    assert ChatFile(world, records, None, "data.overlong=cut").trained() == ["A fox.<|im_end|>"]
