"""`ernie train` from the top: open a launch, build its trainer, run the loop, and say how it ended."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from megatron_ernie.errors import UserError
from megatron_ernie.parallel.world import World, join_world
from megatron_ernie.stopping import Stopped, catch_stop_signals
from megatron_ernie.training.footprint.limits import explain_shortage
from megatron_ernie.training.launch.fallback import falling_back, verify_newest
from megatron_ernie.training.launch.launch import Launch, open_launch
from megatron_ernie.training.loop.course import CorpusCourse, Course
from megatron_ernie.training.loop.feed import Unfed
from megatron_ernie.training.loop.loop import Loop
from megatron_ernie.training.loop.state import State
from megatron_ernie.training.progress import Display
from megatron_ernie.training.records import Record, open_records
from megatron_ernie.training.settings import Config, RunSettings


def train(config: Config) -> None:
    """Start the run that `config` describes, or take it up again, and train it to its end."""
    with training_command(config.run) as (world, display):
        train_on_corpus(config, world, display)


@falling_back
def train_on_corpus(config: Config, world: World, display: Display) -> None:
    with ExitStack() as resources:
        launch, streams = open_launch(config, world, display, resources)
        run_to_end(launch, partial(CorpusCourse, streams), resources)


def run_to_end(launch: Launch, open_course: Callable[[State], Course[Any]], resources: ExitStack) -> None:
    plan, state = launch.plan, None
    if not plan.steps:
        verify_newest(plan.world, plan.folder)
        plan.display.say(f"{plan.config.run.dir} is at step {launch.start.step} already: there is nothing to train.")
        return
    try:
        state = State(launch)
        records = _begin_records(launch, resources)
        _run_loop(Loop(state, open_course(state), records))
    except torch.OutOfMemoryError as error:
        stage = plan.recipe.stage_at(state.position.step + 1 if state else plan.steps.start)
        job = plan.config, stage, plan.vocab_size, plan.device, plan.precision, plan.world.size
        raise UserError(f"rank {plan.world.rank} {explain_shortage(error, *job)}") from error


def _begin_records(launch: Launch, resources: ExitStack) -> list[Record]:
    """The leader's. Only now, with the checkpoint loaded, are the folder's config and metrics changed."""
    plan, records = launch.plan, []
    with plan.world.together():
        if plan.world.leads:
            plan.folder.begin(plan.config, launch.fingerprint)
            records = open_records(plan.folder, plan.config, resources)
    return records


def _run_loop(loop: Loop) -> None:
    plan = loop.plan
    with catch_stop_signals(plan.config.train.stop_after_minutes) as stop:
        try:
            loop.take_steps(stop)
        except Unfed as error:
            with plan.world.together():
                if error.__cause__:
                    raise UserError(f"{error.__cause__} No step is lost.") from error
    if plan.world.any(stop.reason):
        raise stop.after(f"step {loop.state.position.step}")
    plan.display.say(f"Saved step {loop.state.position.step} in {plan.folder.checkpoints}")
    if (stage := plan.recipe.stage_at(plan.steps.stop)).parallel != plan.layout:
        plan.display.say(
            f"stages.{stage.number} has another layout. Start the same command again, on a number of ranks that "
            f"{stage.parallel.least_ranks} divides."
        )


@contextmanager
def training_command(settings: RunSettings) -> Iterator[tuple[World, Display]]:
    """Gives all ranks and the leader's display. A job that was asked to stop ends here, and has succeeded."""
    with join_world(settings.timeout_minutes) as world, Display(silent=not world.leads) as display:
        try:
            yield world, display
        except Stopped as stop:
            display.say(f"{stop} The same command goes on from there.")
        except KeyboardInterrupt:
            display.say("Interrupted. The same command goes on from the newest checkpoint, if there is one.")
            raise
