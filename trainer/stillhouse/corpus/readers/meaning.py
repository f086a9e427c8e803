"""Keys that change what a plain text or a prompt means. Reading only its text would ignore them."""

from stillhouse.corpus.readers.fields import Fields
from stillhouse.corpus.readers.values import truth
from stillhouse.errors import BadRecord

WEIGHTS = ("weight", "loss_weight", "loss_scale")
SWITCHES = ("loss", "train", "training", "trainable", "loss_mask", "step_loss_mask", "compute_loss")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
TELLING_KEYS = {*SWITCHES, *WEIGHTS, *MEDIA, "label", "role", "from", "chosen", "rejected"}
ROLES = ("system", "user", "human", "prompter", "assistant", "gpt", "bot", "tool")


def refuse_other_meanings(fields: Fields, text_column: str, is_prompt: bool) -> None:
    """A key that the source's filter has read is dealt with.

    A prompt is never an answer and needs no picture, so only a switch changes what it means.
    """
    if TELLING_KEYS.isdisjoint(fields):
        return
    for name in sorted(TELLING_KEYS.intersection(fields) - fields.read):
        value = dict.get(fields, name)  # a look that does not count as reading it
        if value is None:
            continue
        problem = _switched_off(name, value)
        if not is_prompt:
            problem = problem or _more_than_text(name, value)
        if problem:
            raise BadRecord(f"{problem}. To read the text regardless, set `columns: {{text: {text_column}}}`")


def _switched_off(name: str, value: object) -> str | None:
    if name in (*SWITCHES, *WEIGHTS) and truth(value) is False:
        return f"the record has {name}: {value!r:.20}; leave out such records with `filter: not {name} == false`"
    return None


def _more_than_text(name: str, value: object) -> str | None:
    if name == "label" and str(value).strip().lower() == "false":  # 0 is more often a class than a verdict
        return "the record is labelled false; leave out such records with `filter: not label == false`"
    if name in MEDIA and value not in ("", "[]", []):
        return f"the record has {name!r}, and only text can be trained on"
    if name in ("role", "from") and str(value).strip().lower() in ROLES:
        return f"the record has the {name} {value!r:.20}, so it is one turn of a chat; gather the turns in `messages`"
    if name in ("chosen", "rejected") and value:
        return f"the record has a {name!r} answer, which plain text has no place for"
    return None
