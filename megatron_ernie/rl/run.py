"""`ernie rl`: the loop of `ernie train`, with batches that the model writes itself."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

from megatron_ernie.errors import UserError
from megatron_ernie.parallel.world import World
from megatron_ernie.rl.cluster import check_cluster
from megatron_ernie.rl.coach import Coach
from megatron_ernie.rl.experience import Response
from megatron_ernie.rl.launch import open_launch, train_first_model
from megatron_ernie.rl.learner import Learner
from megatron_ernie.rl.processes import check_functions
from megatron_ernie.rl.sampler import check_devices
from megatron_ernie.rl.settings import RLConfig, RLSettings
from megatron_ernie.rl.tasks import Tasks
from megatron_ernie.training.launch.fallback import falling_back
from megatron_ernie.training.loop.feed import Unfed
from megatron_ernie.training.loop.state import State
from megatron_ernie.training.progress import Display
from megatron_ernie.training.run import run_to_end, training_command
from megatron_ernie.training.step.trainer import Metrics

T = TypeVar("T")
Shares = tuple[list[list[Response]], Metrics]
"""A step's responses for each update, and what was measured on them. Only the leader has any."""


def train(config: RLConfig) -> None:
    """Start the run that `config` describes, or take it up again, and train it to its end."""
    with training_command(config.run) as (world, display):
        with world.together():
            tasks = Tasks(config.data)
            if world.leads:
                check_cluster(config.rl.cluster)
                check_functions(config.rl)
                check_devices(config.rl)
        train_first_model(config, tasks, world, display)
        _train_on_tasks(config, tasks, world, display)


@falling_back
def _train_on_tasks(config: RLConfig, tasks: Tasks, world: World, display: Display) -> None:
    with ExitStack() as resources:
        launch = open_launch(config, tasks, world, display, resources)
        run_to_end(launch, partial(TaskCourse, config.rl, tasks, resources), resources)


class TaskCourse:
    """The `Course` of RL. Only the leader has a coach, whose pools last until `resources` close."""

    def __init__(self, settings: RLSettings, tasks: Tasks, resources: ExitStack, state: State) -> None:
        self.trainer, self.saver, self.world = state.trainer, state.saver, state.plan.world
        self.learner, self.coach = Learner(self.trainer, settings), None
        with self._leading():
            if self.world.leads:
                self.coach = Coach(state.launch, tasks, resources)
        self._send_weights()
        self.baseline: Metrics = {}
        with self._leading():
            if self.coach:
                self.baseline = {} if state.plan.folder.saved_step else self.coach.validate()
                self.coach.measure_pass_rates()

    def batches(self) -> Generator[Shares, None, None]:
        while True:
            yield self._sample()

    def learn(self, batch: Shares, step: int) -> Metrics:
        shares, measured = batch
        metrics = self.learner.step(shares, step) | measured
        self._send_weights()
        return metrics

    def pass_over(self) -> None:
        """Its queries are sampled all the same, which keeps the buffer's order."""
        self._sample()
        self.trainer.skipped += self.learner.settings.updates

    def validate(self) -> Metrics:
        return self._ask(Coach.validate) or {}

    def notes(self) -> dict[str, str]:
        return self.coach.notes() if self.coach else {}

    def _sample(self) -> Shares:
        return self._ask(Coach.next_step) or ([], {"tokens": 0})

    def _ask(self, question: Callable[[Coach], T]) -> T | None:
        """The leader gets the answer. If the samplers or the rewards fail, the steps so far are saved."""
        answer, failure = None, None
        with self._leading():
            try:
                answer = question(self.coach) if self.coach else None
            except UserError as error:
                failure = error
        if self.world.any(failure):
            raise Unfed from failure
        return answer

    def _send_weights(self) -> None:
        weights = self.learner.weights()
        if self.coach:
            self.coach.controller.samplers.load(weights)

    @contextmanager
    def _leading(self) -> Iterator[None]:
        """For work of the leader alone. It overlaps with a save, which needs the world until it has ended."""
        with self.world.together(), self.saver:
            yield
