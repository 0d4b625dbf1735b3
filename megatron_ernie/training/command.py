"""What surrounds every command that trains."""

from collections.abc import Iterator
from contextlib import contextmanager

from megatron_ernie.parallel.world import World, join_world
from megatron_ernie.stopping import Stopped
from megatron_ernie.training.progress import Display
from megatron_ernie.training.settings import RunSettings


@contextmanager
def training_command(settings: RunSettings) -> Iterator[tuple[World, Display]]:
    """All ranks, and the leader's display. A job that was asked to stop ends here, and has succeeded."""
    with join_world(settings.timeout_minutes) as world, Display(silent=not world.leads) as display:
        try:
            yield world, display
        except Stopped as stop:
            display.say(f"{stop} The same command goes on from there.")
        except KeyboardInterrupt:
            display.say("Interrupted. The same command goes on from the newest checkpoint, if there is one.")
            raise
