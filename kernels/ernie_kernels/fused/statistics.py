"""From the statistics of a vocabulary's shards to each token's scores."""

from typing import NamedTuple

from torch import Tensor


class TokenScores(NamedTuple):
    """One fp32 number per token each, in nats. Both are 0 where the target is negative."""

    log_probs: Tensor
    entropy: Tensor


def merge_statistics(statistics: Tensor) -> TokenScores:
    """The scores over a whole vocabulary, from the `logit_statistics` of all its shards [shards, ..., 3]."""
    if statistics.ndim < 2 or statistics.shape[-1] != 3 or statistics.shape[0] == 0:
        raise ValueError(f"statistics must be [shards, tokens, 3], not {list(statistics.shape)}; stack the shards'")
    ignored = statistics[..., 0].isneginf().all(0)
    log_sum, target, mean = join_shards(statistics.masked_fill(ignored[..., None], 0))
    return TokenScores((target - log_sum).masked_fill(ignored, 0), (log_sum - mean).masked_fill(ignored, 0))


def join_shards(statistics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three statistics of the union of shards [shards, ..., 3]."""
    log_sums, targets, means = statistics.unbind(-1)
    return log_sums.logsumexp(0), targets.sum(0), (log_sums.softmax(0) * means).sum(0)
