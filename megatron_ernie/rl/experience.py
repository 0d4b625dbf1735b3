"""From rollouts to a batch that holds, for each position, all that the objective needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_ernie.rl.rollout import Rollout
from megatron_ernie.sequence.batch import Batch
from megatron_ernie.sequence.document import Document, Piece
from megatron_ernie.sequence.layout import lay_out


class Response(NamedTuple):
    rollout: Rollout
    advantage: float
    mastered: bool
    """Whether it is correct, and its query's recent accuracy is over WPSM's threshold."""


@dataclass(frozen=True, kw_only=True)
class Experience(Batch):
    """Each new field is [batch, length]. `weights` is 1 / a response's sampled tokens on those, and 0 elsewhere."""

    numbers: Tensor
    """int64: each position's own number, by which any rank's rows find their way back."""
    responses: Tensor
    """int64: the response that it belongs to."""
    advantages: Tensor
    mastered: Tensor
    sampled_log_probs: Tensor
    old_log_probs: Tensor | None = None
    """The trainer's before the step's first update. That update needs none: they are its own."""


def pack(responses: Sequence[Response], length: int, replicas: int) -> Experience:
    """Sequences of `length`, as many for each of `replicas`, and at least one."""
    sequences: list[list[Document]] = [[]]
    starts, filled = [], 0
    for rollout in (response.rollout for response in responses):
        if filled + rollout.positions > length:
            sequences.append([])
            filled = 0
        ids = np.array(rollout.prompt.ids + rollout.ids)
        sequences[-1].append([*rollout.prompt.before, Piece(ids, len(ids) - 1)])
        starts.append((len(sequences) - 1) * length + filled)
        filled += rollout.positions
    batch = lay_out(sequences + [[]] * (-len(sequences) % replicas), length)
    return _annotate(batch, responses, starts)


def _annotate(batch: Batch, responses: Sequence[Response], starts: Sequence[int]) -> Experience:
    shape, rollouts = batch.tokens.shape, [response.rollout for response in responses]
    # A token is the target of the position before it.
    places = [
        start + each.prompt.length - 1 + own for each, start in zip(rollouts, starts, strict=True) for own in each.own
    ]
    rows, counts = np.array(places, np.int64), np.array([len(each.own) for each in rollouts], np.int64)

    def spread(values: object, dtype: type, repeats: np.ndarray | int = counts) -> Tensor:
        whole: np.ndarray = np.zeros(shape.numel(), dtype)
        whole[rows] = np.repeat(np.array(values, dtype), repeats)
        return torch.from_numpy(whole).view(shape)

    batch = replace(batch, weights=spread(1 / counts, np.float32)[..., None], experts=_experts(rollouts, starts, shape))
    return Experience(
        **vars(batch),
        numbers=torch.arange(shape.numel()).view(shape),
        responses=spread(range(len(responses)), np.int64),
        advantages=spread([response.advantage for response in responses], np.float32),
        mastered=spread([response.mastered for response in responses], bool),
        sampled_log_probs=spread([each for rollout in rollouts for each in rollout.log_probs], np.float32, 1),
    )


def _experts(rollouts: Sequence[Rollout], starts: Sequence[int], shape: torch.Size) -> Tensor | None:
    if not rollouts or rollouts[0].experts is None:
        return None
    experts = np.zeros((shape.numel(), *rollouts[0].experts.shape[1:]), np.int32)
    for rollout, start in zip(rollouts, starts, strict=True):
        assert rollout.experts is not None
        experts[start : start + rollout.positions] = rollout.experts
    return torch.from_numpy(experts).unflatten(0, shape)
