"""The policy's objective: GSPO's sequence ratio, with MISC's mask on each token and WPSM's weight on each response."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ernie_kernels import TokenScores
from megatron_ernie.model.backbone import Backbone
from megatron_ernie.model.rows import Rows
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.tensor import score
from megatron_ernie.rl.experience import Experience
from megatron_ernie.rl.settings import RLSettings

PER_TOKEN = ("masked", "clipped", "damped", "log_prob_gap")
"""Measures that are reported as means over the trained tokens."""


def policy_terms(
    scores: TokenScores, batch: Experience, responses: int, settings: RLSettings, join: Callable[[Tensor], Tensor]
) -> dict[str, Tensor]:
    """Sums over the rows of `batch`, which is one sequence. That of "loss" is minus the sum of the responses' J.

    `join` sums a tensor over the ranks that hold the other rows of these responses.
    """
    share, numbers, advantages = batch.weights[0, :, 0], batch.responses[0], batch.advantages[0]
    trained, now = share > 0, scores.log_probs.detach()
    old = now if batch.old_log_probs is None else batch.old_log_probs[0]
    # Neither mean carries a gradient, so nothing of this exchange is needed in backward.
    parts = torch.stack([now - old, scores.entropy.detach()], dim=1) * share[:, None]
    means = join(parts.new_zeros(responses, 2).index_put_((numbers,), parts, accumulate=True))
    log_ratio, entropy = means[numbers].unbind(1)

    gap = old - batch.sampled_log_probs[0]
    kept = (settings.mismatch[0] <= gap.exp()) & (gap.exp() <= settings.mismatch[1])
    damped = batch.mastered[0] & (entropy < settings.wpsm.entropy)
    weights = share * torch.where(kept, gap.exp(), 0) * (1 - settings.wpsm.damping * damped)
    ratio = (log_ratio + (scores.log_probs - now)).exp()
    plain, bounded = ratio * advantages, ratio.clamp(1 - settings.clip[0], 1 + settings.clip[1]) * advantages
    clipped = bounded < plain
    measures = dict(zip(PER_TOKEN, (~kept, clipped, damped, gap.abs()), strict=True))
    loss = -(weights * torch.where(clipped, bounded, plain)).sum()
    return {"loss": loss} | {name: (value * trained).sum() for name, value in measures.items()}


def score_rows(model: Backbone, hidden: Tensor, rows: Rows, temperature: float) -> TokenScores:
    """Of own rows' targets."""
    targets, most = rows.batch.targets[0, :, 0], rows.keeper.settings.loss_rows
    return score(model.norm(hidden) / temperature, targets, model.tp, model.output_head, most)


@dataclass(frozen=True)
class PolicyLoss:
    settings: RLSettings
    mesh: Mesh
    responses: int
    """More than any response's number."""
    terms = ("loss", *PER_TOKEN)

    def __call__(self, model: Backbone, hidden: Tensor, rows: Rows) -> None:
        assert isinstance(rows.own, Experience)
        scores = score_rows(model, hidden, rows, self.settings.temperature)
        rows.losses |= policy_terms(scores, rows.own, self.responses, self.settings, self._join)

    def _join(self, sums: Tensor) -> Tensor:
        return self.mesh.cp.all_reduce(self.mesh.tp.all_reduce(sums)())()


@dataclass(frozen=True)
class Scoring:
    """In place of a loss: adds the log-probabilities of this rank's trained rows into `log_probs`, by their numbers."""

    temperature: float
    log_probs: Tensor
    terms = ("loss",)

    def __call__(self, model: Backbone, hidden: Tensor, rows: Rows) -> None:
        own = rows.own
        assert isinstance(own, Experience)
        values = score_rows(model, hidden, rows, self.temperature).log_probs
        self.log_probs.index_add_(0, own.numbers[0], values * (own.weights[0, :, 0] > 0))
