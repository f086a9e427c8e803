"""From a prompt to the teacher's ids."""

import tiny
from stillhouse.models.tokenizer import PromptFormat


def test_only_the_beginning_of_a_huge_prompt_is_tokenised(monkeypatch):
    tokenizer, lengths = tiny.tokenizer(), []
    expected = tokenizer("a fox " * 100).input_ids[:32]
    tokenise = type(tokenizer).__call__

    def measured(self, texts, **options):
        lengths.extend(map(len, [texts] if isinstance(texts, str) else texts))
        return tokenise(self, texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", measured)
    [(ids, _, was_cut)] = PromptFormat(tokenizer, None, 32, "none")(["a fox " * 2**21])
    assert ids == expected
    assert was_cut
    assert max(lengths) <= 2**16
