"""The training loop that one would write with transformers alone, as a yardstick."""

from collections.abc import Iterator

import torch
from torch.nn.utils.rnn import pad_sequence

from stillhouse.corpus.batching import deal
from stillhouse.corpus.sampler import Sampler, shares
from stillhouse.engine.precision import DTYPES, autocast
from stillhouse.models import loading, locate, tower
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.tokens import tokenise

IGNORED = -100


def plain_steps(recipe: Recipe, device: torch.device, ranks: int = 1) -> Iterator[float]:
    """Takes the steps of an `sft` recipe and yields each one's loss. A step is one rank's examples, padded."""
    sampler = Sampler(shares(tokenise(recipe).corpus, []), recipe.train.batch_tokens, recipe.seed)
    model = loading.load_causal_lm(locate.fetch_model(recipe.model), recipe.model, torch.float32).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), recipe.optim.lr, fused=True)
    scaler = torch.amp.GradScaler(device.type, recipe.train.loss_scale, enabled=recipe.train.precision == "fp16")
    while True:
        (draws,) = deal(sampler.next_step(), ranks, recipe.train.batch_tokens, padded=False)[0]
        examples = [draw.read() for draw in draws]
        ids, mask = tower.pad([example.ids for example in examples], [0] * len(examples))
        weights = pad_sequence([e.weights for e in examples if e.weights is not None], batch_first=True)
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(weights == 0, IGNORED)}
        with autocast(device, DTYPES[recipe.train.precision]):
            loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield loss.item()
