"""All that the controller knows of its workers: two pools, and what goes in and out of them. No torch here.

A pool that loses a member does that member's work again by itself. The controller numbers all work, and calls a pool
from one thread.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from megatron_ernie.sequence.document import Heard, Piece, Seen


class Turn(NamedTuple):
    """Text to continue. Media come encoded, so a sampler reads no file."""

    media: "list[Seen | Heard | Piece]"
    ids: list[int]
    max_tokens: int
    seed: int


class Sample(NamedTuple):
    ids: list[int]
    log_probs: list[float]
    """Of each id, under the weights that sampled it."""
    experts: "np.ndarray | None"
    """With replay, int32 [positions, MoE layers, k] for the whole turn, from its media to its last id but one."""
    text: str
    calls: bool
    """Whether it ended by calling the environment."""


class Call(NamedTuple):
    """Of a reward or an environment. `worker.answer` makes it."""

    function: str
    """As `module:function` or `file.py:function`."""
    text: str
    task: dict[str, Any]


class Failure(NamedTuple):
    """A call raised, ran out of time, kept ending its process, or returned the wrong kind of value."""

    reason: str


Answer = float | str | Failure


class Samplers(Protocol):
    """Replicas of `Sampler`."""

    def load(self, weights: "Mapping[str, Tensor]") -> None:
        """Give every replica, and any that joins later, a copy of these. Turns under way go on with them."""

    def submit(self, turns: Mapping[int, Turn]) -> None:
        """Turns start in the order of submission, with the weights of the last `load` or newer ones."""

    def poll(self) -> dict[int, Sample]:
        """Let the replicas work for a moment, and return the turns that have ended since the last poll."""


class Workers(Protocol):
    """CPU workers for rewards and environments."""

    def submit(self, key: int, call: Call) -> None:
        """Start it. It is ended as a `Failure` once it has run for `rl.timeout_seconds`."""

    def poll(self, needed: Sequence[int]) -> dict[int, Answer]:
        """Wait a moment, or longer, for the calls that are `needed` now. Returns any that have ended, each once."""
