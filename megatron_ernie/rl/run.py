"""`ernie rl`: the loop of `ernie train`, with batches that the model writes itself."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager

from megatron_ernie.errors import UserError
from megatron_ernie.rl.cluster import check_cluster
from megatron_ernie.rl.coach import Coach
from megatron_ernie.rl.experience import Response
from megatron_ernie.rl.launch import RLLaunch, train_first_model
from megatron_ernie.rl.learner import Learner
from megatron_ernie.rl.processes import check_functions
from megatron_ernie.rl.sampler import check_devices
from megatron_ernie.rl.settings import RLConfig
from megatron_ernie.rl.tasks import Tasks
from megatron_ernie.training.command import training_command
from megatron_ernie.training.loop.feed import Unfed
from megatron_ernie.training.run import Run, run_to_end
from megatron_ernie.training.step.trainer import Metrics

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
        run_to_end(lambda resources: RLLaunch(config, tasks, world, display, resources), RLRun)


class RLRun(Run):
    def __init__(self, launch: RLLaunch, resources: ExitStack) -> None:
        super().__init__(launch, resources)
        self.learner, self.coach = Learner(self.trainer, launch.config.rl), None
        with self._leading():
            if launch.world.leads:
                self.coach = Coach(launch, resources)
        self._send_weights()
        self.before: Metrics = self._validate() if launch.world.share(not launch.folder.saved_step) else {}
        """The first line's validation is that of the model which the run starts from."""
        with self._leading():
            if self.coach:
                self.coach.measure_pass_rates()

    def _batches(self) -> Generator[Shares, None, None]:
        while True:
            yield self._sample()

    def _sample(self) -> Shares:
        """If the samplers or the rewards fail, the steps before are saved."""
        shares: Shares = [], {"tokens": 0}
        failure = None
        with self._leading():
            try:
                shares = self.coach.next_step() if self.coach else shares
            except UserError as error:
                failure = error
        if self.launch.world.any(failure):
            raise Unfed from failure
        return shares

    def _learn(self, batch: Shares, step: int) -> Metrics:
        shares, measured = batch
        metrics = self.learner.step(shares, step) | measured
        self._send_weights()
        return metrics

    def _pass_over(self) -> Metrics:
        """Its queries are sampled all the same, which keeps the buffer's order."""
        self._sample()
        self.trainer.skipped += self.learner.settings.updates - 1
        return super()._pass_over()

    def _record(self, metrics: Metrics) -> None:
        before, self.before = self.before, {}
        super()._record(metrics | before)

    def _validate(self) -> Metrics:
        with self._leading():
            return self.coach.validate() if self.coach else {}

    def _notes(self) -> dict[str, str]:
        return self.coach.notes() if self.coach else {}

    def _send_weights(self) -> None:
        weights = self.learner.weights()
        if self.coach:
            self.coach.controller.samplers.load(weights)

    @contextmanager
    def _leading(self) -> Iterator[None]:
        """For work of the leader alone. It overlaps with a save, which needs the world until it has ended."""
        with self.launch.world.together(), self.saver:
            yield
