"""`teacher.storage: sampled`: a few tokens of each next-token distribution, in place of the hidden state.

A token of probability p is kept with the chance min(1, p / threshold), where the threshold makes the chances sum to K.
So the likeliest are always kept. Weighted by p / chance, the K tokens have the whole distribution as their expectation.

A row of targets is [K log-probabilities | K ids | the log of the threshold].
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stillhouse.corpus.examples import Changed, Corpus, Example, in_one_row
from stillhouse.corpus.keys import key_of
from stillhouse.errors import Failure, UserError
from stillhouse.models.kernels.distributions import softened
from stillhouse.models.kernels.head import chunk_tokens
from stillhouse.targets.codec import ID_BITS, LEAST_LOG_P
from stillhouse.targets.shard import Targets
from stillhouse.targets.teacher import Teacher

TRAINING_DRAWS, SCORING_DRAWS = 13, 1024
BUFFERS = 7  # of the size of a chunk of fp32 logits, that drawing holds at once
CERTAIN = 2**40  # a chance of 1. Sums of whole numbers are exact, and the same on every device.


@dataclass(frozen=True)
class Sampling:
    temperature: float

    def __call__(self, teacher: Teacher, examples: list[Example], states: list[Targets]) -> list[Targets]:
        """The examples' samples, from the hidden states that the teacher's head reads."""
        counts = [len(found["y"]) for found in states]
        offsets = [np.random.default_rng(list(key_of(e))).random(n) for e, n in zip(examples, counts, strict=True)]
        hidden = in_one_row(found["y"] for found in states)
        chunks = []
        with teacher.using_head(drawing_bytes(teacher.config.get_text_config().vocab_size)) as head:
            step = chunk_tokens(len(head.weight))
            for part, offset in zip(hidden.split(step), torch.tensor(np.concatenate(offsets)).split(step), strict=True):
                logits = head.logits(part.to(teacher.device))
                if not logits.amax(1).isfinite().all():
                    raise Failure(f"the teacher's logits overflow {teacher.precision}; set teacher.precision=fp32")
                chunks.append(draw(softened(logits, self.temperature), examples[0].draws, offset).cpu())
        return [{"y": rows} for rows in torch.cat(chunks).split(counts)]


def drawing_bytes(vocabulary: int) -> int:
    return BUFFERS * chunk_tokens(vocabulary) * vocabulary * torch.float32.itemsize


def draw(logits: Tensor, draws: int, offsets: Tensor) -> Tensor:
    """Rows of targets, from logits [n, V] and a uniform number for each row."""
    log_p = logits.log_softmax(1).clamp_(min=LEAST_LOG_P)
    p, draws = log_p.exp(), min(draws, logits.shape[1])
    threshold = _threshold(p, draws)
    # Systematic sampling: the chances lie end to end, and are read at K points that are one apart.
    ends = p.div_(threshold).clamp_(max=1).mul_(CERTAIN).long().cumsum(1)
    points = ((offsets[:, None] + torch.arange(draws)) * CERTAIN).long().to(ends.device)
    ids = torch.searchsorted(ends, points.minimum(ends[:, -1:] - 1), right=True)
    return torch.cat([log_p.gather(1, ids), ids.float(), threshold.log()], 1)


def _threshold(p: Tensor, draws: int) -> Tensor:
    """With m tokens kept for certain, it is the others' mass over the K - m draws left. The right m gives the least."""
    top, ids = p.topk(draws, 1)
    beyond = p.scatter(1, ids, 0.0).sum(1, keepdim=True)
    masses = beyond.cpu() + top.cpu().flip(1).cumsum(1)
    return (masses / torch.arange(1, draws + 1)).amin(1, keepdim=True).to(p.device)


def unpack(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities, the logs of the chances and the ids."""
    draws = rows.shape[1] // 2
    log_p, ids, log_threshold = rows.split([draws, draws, 1], 1)
    return log_p, (log_p - log_threshold).clamp(max=0), ids.long()


def with_draws(corpus: Corpus, all_scored: bool) -> Corpus:
    """Each example with the number of tokens to keep. Those that are only scored keep many more."""

    def drawing(split: str) -> Callable[[Example], Example]:
        return partial(replace, draws=TRAINING_DRAWS if split == "train" and not all_scored else SCORING_DRAWS)

    return replace(corpus, splits={split: Changed(part, drawing(split)) for split, part in corpus.splits.items()})


def codec_for(draws: int) -> str:
    return "sampled" if draws == TRAINING_DRAWS else "fp32"


def row_bytes(draws: int) -> int:
    return 4 * draws + 2 if draws == TRAINING_DRAWS else 8 * draws + 4


def require_small_ids(vocabulary: int) -> None:
    if vocabulary > 2**ID_BITS:
        raise UserError(
            f"teacher.storage: sampled holds at most {2**ID_BITS:,} different tokens, "
            f"and the teacher has {vocabulary:,}; set teacher.storage=int8"
        )
