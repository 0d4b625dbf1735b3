"""Choosing tokens. The randomness for a token is a function of its request's seed and its position."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_ernie.errors import UserError

COLDEST = 1e-6
"""Lower temperatures, other than 0, count as this one: the logits could overflow."""


class Draw(NamedTuple):
    temperature: float
    top_p: float
    seed: int
    position: int


def sample(logits: Tensor, draws: Sequence[Draw], known_ids: int) -> list[tuple[int, float]]:
    """For each row of fp32 `logits` [draws, vocabulary], an id below `known_ids` and its log-probability.

    The id is that of the highest log-probability plus Gumbel noise. Unlike a search in the cumulative distribution,
    this choice survives rounding in the logits, and a draft drawn with the same noise tends to agree with it.
    """
    if any(draw.temperature not in (0, 1) for draw in draws):
        logits = logits / logits.new_tensor([[max(draw.temperature or 1, COLDEST)] for draw in draws])
    log_probs = logits.log_softmax(1)
    scores = logits[:, :known_ids]
    if any(draw.temperature for draw in draws):
        scores = _keep_nucleus(scores, draws) + _noise(scores, draws)
    tokens = scores.max(1, keepdim=True).indices
    chosen = log_probs.gather(1, tokens).flatten().tolist()
    if any(map(math.isnan, chosen)):
        raise UserError("the model's logits are not finite. If its run diverged, use an earlier checkpoint.")
    return list(zip(tokens.flatten().tolist(), chosen, strict=True))


def _keep_nucleus(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    """-inf in place of each token that likelier ones, together, leave outside its row's top-p."""
    rows = [row for row, draw in enumerate(draws) if draw.temperature and draw.top_p < 1]
    if not rows:
        return scores
    ordered = scores[rows].sort(descending=True).values
    top_p = scores.new_tensor([[draws[row].top_p] for row in rows])
    last = (ordered.softmax(1).cumsum(1)[:, :-1] < top_p).sum(1, keepdim=True)
    floors = scores.new_full((len(draws), 1), -math.inf)
    floors[rows] = ordered.gather(1, last)
    return scores.masked_fill(scores < floors, -math.inf)


def _noise(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    # A greedy row keeps the one value whose noise is 0.
    uniform, generator = scores.new_full(scores.shape, 1 / math.e), torch.Generator(scores.device)
    for row, draw in zip(uniform, draws, strict=True):
        if draw.temperature:
            key = hashlib.blake2b(f"{draw.seed} {draw.position}".encode(), digest_size=8).digest()
            row.uniform_(generator=generator.manual_seed(int.from_bytes(key)))
    return uniform.clamp_(min=1e-30).log_().neg_().log_().neg_()
