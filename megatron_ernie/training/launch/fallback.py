"""Going on from the checkpoint before, when a run's newest one is damaged.

Tensors are verified as the ranks load them, so damage may show late in a launch, and on one rank alone. The launch is
then given up on all ranks, and begun again.
"""

import functools
import gc
import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec

from megatron_ernie.checkpoint.boxes import StoredTensors
from megatron_ernie.checkpoint.manifest import CHECKPOINT, FILE_NAME, newest_checkpoint, step_folders
from megatron_ernie.errors import UserError
from megatron_ernie.files import sync, writing
from megatron_ernie.formats import DamagedError
from megatron_ernie.parallel.world import World
from megatron_ernie.training.folder import RunFolder, hold

log = logging.getLogger(__name__)

P = ParamSpec("P")


@dataclass
class _Relaunch(Exception):
    world: World
    folder: RunFolder
    suspect: Path
    """A file of the newest checkpoint."""
    finding: str


def falling_back(launch: Callable[P, None]) -> Callable[P, None]:
    """Call `launch` again for each checkpoint that it finds damaged in `reading_checkpoint`."""

    @functools.wraps(launch)
    def until_intact(*arguments: P.args, **options: P.kwargs) -> None:
        while True:
            try:
                return launch(*arguments, **options)
            except _Relaunch as failed:
                with failed.world.together():
                    if failed.world.leads:
                        with hold(failed.folder.path), writing(failed.folder.checkpoints):
                            _set_aside(failed.folder, failed.suspect, failed.finding)
            gc.collect()  # The next trainer needs the memory of this one.

    return until_intact


@contextmanager
def reading_checkpoint(world: World, folder: RunFolder) -> Iterator[None]:
    """As `world.together`, for a block that may read the run's own newest checkpoint."""
    damage = None
    with world.together():
        try:
            yield
        except DamagedError as error:
            newest = newest_checkpoint(folder.checkpoints)
            if not (newest and error.file.absolute().is_relative_to(newest.absolute())):
                raise
            damage = str(error.file), f"rank {world.rank} finds that {error.file} {error.problem}"
    if found := world.share(next(filter(None, world.gather(damage)), None)):
        raise _Relaunch(world, folder, Path(found[0]), found[1])


def verify_newest(world: World, folder: RunFolder) -> None:
    """For a launch that loads no tensors. Each rank reads a share of them."""
    with reading_checkpoint(world, folder):
        if newest := newest_checkpoint(folder.checkpoints):
            tensors = StoredTensors(newest)
            tensors.verify(set(list(tensors.file_sizes)[world.rank :: world.size]))


def _set_aside(folder: RunFolder, suspect: Path, finding: str) -> None:
    *earlier, newest = step_folders(folder.checkpoints)
    try:
        # A node that has lost its mount finds every checkpoint damaged, so the leader must see it for itself.
        CHECKPOINT.read(newest / FILE_NAME).verify()
        StoredTensors(newest).verify([suspect.name])
    except DamagedError as error:
        damage = f"the checkpoint {newest} is damaged: {error.file} {error.problem}"
    else:
        raise UserError(f"{finding}, but on a second look it is as it was written. Check that node and its storage.")
    if not earlier:
        raise UserError(f"{damage}. No earlier one is left. Restore it from a copy, or choose another run.dir.")
    names = (newest.with_name(f"damaged-{newest.name}-{number}") for number in itertools.count(1))
    aside = newest.rename(next(name for name in names if not name.exists()))
    sync(folder.checkpoints)
    log.warning("%s. It is set aside as %s, and the run goes back to %s.", damage, aside.name, earlier[-1].name)
