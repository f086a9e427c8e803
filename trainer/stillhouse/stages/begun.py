"""What a run that has begun holds the stages to."""

from dataclasses import dataclass

from stillhouse.stages.first_model import KnownTokenizer


@dataclass(frozen=True)
class Begun:
    data: str | None = None  # the fingerprint of what it was trained on, which it keeps even if that is outdated
    tokenizer: KnownTokenizer | None = None  # one that it has kept, to use in place of the recipe's
    is_from_before_additions: bool = False  # whether it began when no fingerprint had a model's code or stop tokens


AFRESH = Begun()
