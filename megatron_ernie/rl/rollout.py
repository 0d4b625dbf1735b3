"""A response as it grows turn by turn, and the group of responses to one query."""

from dataclasses import dataclass, field
from statistics import fmean, pstdev

import numpy as np

from megatron_ernie.inference.prompt import Prompt
from megatron_ernie.rl.pools import Sample, Turn
from megatron_ernie.rl.tasks import Query

CORRECT = 1.0
"""The least reward of a correct response."""


@dataclass(eq=False)
class Rollout:
    query: Query
    prompt: Prompt
    """With its hint."""
    seed: int
    ids: list[int] = field(default_factory=list)
    """What follows the prompt: the model's turns and the environment's replies."""
    own: list[int] = field(default_factory=list)
    """The places in `ids` that the model sampled. Only they are trained."""
    log_probs: list[float] = field(default_factory=list)
    """Of those, as they were sampled."""
    experts: np.ndarray | None = None
    """int32 [positions, MoE layers, k]."""
    text: str = ""
    """With the hint, which may have opened a call or the answer's mark."""
    last_turn: str = ""
    """The first one begins with the hint."""
    turns: int = 0
    written: bool = False
    """Whether the samplers are done with it."""
    reward: float | None = None
    """It stays None if the reward or the environment fails."""

    @property
    def positions(self) -> int:
        """The last token is only a target."""
        return self.prompt.length + len(self.ids) - 1

    @property
    def correct(self) -> bool:
        return self.reward is not None and self.reward >= CORRECT

    def next_turn(self, max_tokens: int) -> Turn:
        return Turn(self.prompt.before, self.prompt.ids + self.ids, max_tokens - len(self.own), self.seed)

    def add_sample(self, sample: Sample) -> None:
        self.own += range(len(self.ids), len(self.ids) + len(sample.ids))
        self.ids += sample.ids
        self.log_probs += sample.log_probs
        self.last_turn = sample.text if self.turns else self.text + sample.text
        self.text, self.turns = self.text + sample.text, self.turns + 1
        if self.experts is None or sample.experts is None:
            self.experts = sample.experts
        else:  # A later turn reads the earlier ones again, perhaps with other experts than those that wrote them.
            self.experts = np.concatenate([self.experts, sample.experts[len(self.experts) :]])

    def add_reply(self, text: str, ids: list[int]) -> None:
        self.text, self.ids = self.text + text, self.ids + ids


@dataclass(eq=False)
class Group:
    number: int
    """Its place in the run's order of queries."""
    rollouts: list[Rollout]
    hint: int = 0
    """Tokens of the solution that the prompt ends with."""

    @property
    def written(self) -> bool:
        return all(rollout.written for rollout in self.rollouts)

    @property
    def scored(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts if rollout.reward is not None]

    @property
    def rewards(self) -> list[float]:
        return [rollout.reward for rollout in self.rollouts if rollout.reward is not None]

    @property
    def accuracy(self) -> float:
        return fmean([rollout.correct for rollout in self.scored] or [0])

    def advantages(self) -> list[float]:
        """Of the `scored` responses."""
        if len(set(rewards := self.rewards)) <= 1:
            return [0.0] * len(rewards)
        mean, deviation = fmean(rewards), pstdev(rewards)
        return [(reward - mean) / (deviation + 1e-6) for reward in rewards]
