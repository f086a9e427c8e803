"""Answers in a folder whose name does not cover the model's stop tokens, adapter or code."""

from stillhouse.targets.answers.answerer import Answer
from stillhouse.targets.answers.chats import ChatMaker


def is_whole(chats: ChatMaker, stop_ids: set[int], answer: Answer) -> bool:
    """Whether it would end where it does under these stop tokens, and has lost nothing.

    One of version 1 has no ids. It lost its special tokens and outer spaces, if it had any.
    """
    if answer.ids is not None:
        return stop_ids.isdisjoint(answer.ids if answer.is_cut else answer.ids[:-1])
    template, ids = chats.responses.template, chats.answerers(answer.text, add_special_tokens=False).input_ids
    if template.keeps_reasoning or chats.responses.is_opened(template.prompt_end) or stop_ids.intersection(ids):
        return False
    return answer.is_cut or len(ids) + 1 >= answer.tokens  # a cut one may also have lost part of a character
