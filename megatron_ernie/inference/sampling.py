"""Choosing tokens, codes and bits. The randomness is a function of the request's seed and of the position."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_ernie.data.draws import uniform
from megatron_ernie.errors import UserError

COLDEST = 1e-6
"""Lower temperatures, other than 0, count as this one: the logits could overflow."""


class Draw(NamedTuple):
    temperature: float
    top_p: float
    seed: int
    position: int

    @property
    def key(self) -> int:
        return int.from_bytes(hashlib.blake2b(f"{self.seed} {self.position}".encode(), digest_size=8).digest())


def sample(logits: Tensor, draws: Sequence[Draw], known_ids: int) -> list[tuple[int, float]]:
    """For each row of fp32 `logits` [draws, vocabulary], an id below `known_ids` and its log-probability."""
    noise = gumbel_noise(draws, (known_ids,), logits.device)
    tokens, log_probs = (each.tolist() for each in choose(logits, draws, noise, known_ids))
    check_finite(log_probs)
    return list(zip(tokens, log_probs, strict=True))


def choose(logits: Tensor, draws: Sequence[Draw], noise: Tensor | None, known_ids: int) -> tuple[Tensor, Tensor]:
    """The ids and log-probabilities of `sample`, left on the device.

    The id is that of the highest log-probability plus Gumbel noise. Unlike a search in the cumulative distribution,
    this choice survives rounding in the logits, and a draft drawn with the same noise tends to agree with it.
    """
    if any(draw.temperature not in (0, 1) for draw in draws):
        logits = logits / logits.new_tensor([[max(draw.temperature or 1, COLDEST)] for draw in draws])
    scores = logits[:, :known_ids]
    if noise is not None:
        scores = _keep_nucleus(scores, draws) + noise
    ids = scores.max(1, keepdim=True).indices
    return ids.flatten(), logits.log_softmax(1).gather(1, ids).flatten()


def gumbel_noise(draws: Sequence[Draw], shape: tuple[int, ...], device: torch.device) -> Tensor | None:
    """fp32 [draws, *shape], or None if all draws are greedy."""
    if not any(draw.temperature for draw in draws):
        return None
    # A greedy row keeps the one value whose noise is 0.
    values = torch.full((len(draws), *shape), 1 / math.e, dtype=torch.float32, device=device)
    generator = torch.Generator(device)
    for row, draw in zip(values, draws, strict=True):
        if draw.temperature:
            row.uniform_(generator=generator.manual_seed(draw.key))
    return values.clamp_(min=1e-30).log_().neg_().log_().neg_()


def sample_bits(logits: np.ndarray, draw: Draw) -> np.ndarray:
    """Each bit is a choice between two tokens. So top-p takes the likelier wherever that alone has the probability."""
    check_finite(logits)
    if not draw.temperature:
        return logits > 0
    lean = np.tanh(logits / np.float64(2 * max(draw.temperature, COLDEST)))  # The chance of 1, less that of 0.
    drawn = 2 * uniform(draw.key, np.arange(logits.size)).reshape(logits.shape) - 1 < lean
    return drawn if draw.top_p == 1 else np.where(np.abs(lean) >= 2 * draw.top_p - 1, lean > 0, drawn)


def check_finite(values: np.ndarray | list[float]) -> None:
    if np.isnan(values).any():
        raise UserError("the model's logits are not finite. If its run diverged, use an earlier checkpoint.")


def _keep_nucleus(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    """-inf in place of each token that likelier ones, together, leave outside its row's top-p."""
    rows = [row for row, draw in enumerate(draws) if draw.temperature and draw.top_p < 1]
    if not rows:
        return scores
    ordered = _descending(scores[rows])
    top_p = scores.new_tensor([[draws[row].top_p] for row in rows])
    last = (ordered.softmax(1).cumsum(1)[:, :-1] < top_p).sum(1, keepdim=True)
    floors = scores.new_full((len(draws), 1), -math.inf)
    floors[rows] = ordered.gather(1, last)
    return scores.masked_fill(scores < floors, -math.inf)


def _descending(rows: Tensor) -> Tensor:
    """On a CPU, NumPy sorts with vector instructions, and PyTorch would take longer than the model."""
    return torch.from_numpy(-np.sort(-rows.numpy())) if rows.is_cpu else rows.sort(descending=True).values
