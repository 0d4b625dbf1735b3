"""The replay buffer: which rollouts are in flight, and which of them a step trains on."""

from megatron_ernie.rl.controller import Controller
from megatron_ernie.rl.queries import Queries
from megatron_ernie.rl.rollout import Group


class Buffer:
    """Keeps `rl.in_flight` steps' queries with the samplers, so that they have work while a step's longest ends.

    U-RB gives a step the oldest queries, which are those that synchronous RL would give it. APRIL gives it the first
    to end.
    """

    def __init__(self, queries: Queries, controller: Controller) -> None:
        self.queries, self.controller, self.progress = queries, controller, queries.progress
        self.settings, self.size = queries.config.rl, queries.config.train.global_batch
        self.started: dict[int, Group] = {}

    def take(self) -> list[Group]:
        """The next step's groups, with their rewards. If this fails, the progress is still that of the last step."""
        progress = self.progress
        new = range(progress.started, progress.started + self.settings.in_flight * self.size - len(progress.waiting))
        fresh = [self.queries.group(number) for number in [*progress.waiting, *new] if number not in self.started]
        self.started |= {group.number: group for group in fresh}
        self.controller.start(fresh)
        groups = list(self.started.values())[: self.size] if self.settings.buffer == "u-rb" else self._first_to_end()
        self.controller.finish(groups)
        for group in groups:
            del self.started[group.number]
        progress.started, progress.waiting = new.stop, list(self.started)
        return groups

    def _first_to_end(self) -> list[Group]:
        while len(written := [group for group in self.started.values() if group.written]) < self.size:
            self.controller.advance()
        return written[: self.size]
