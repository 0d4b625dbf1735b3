"""Telling that files are untouched, so that what a first pass found in them still stands."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_ernie.data.draws import DRAWS, digest, draw
from megatron_ernie.data.reading.decoding import reading
from megatron_ernie.formats import Sum

GROUP_BYTES = 2**28
"""Small files are read together, up to about this size."""
SETTLING_SECONDS = 2.0
"""Some file systems keep times to 2 seconds, so a file this young could change again and keep its times."""


class Group(NamedTuple):
    paths: list[Path]
    stamp: str
    """Changes whenever a file behind the paths does."""
    size: int
    """The bytes of those files."""


def stamp_groups(paths: Sequence[Path], files_behind: Callable[[Path], Iterable[Path]]) -> Iterator[Group]:
    """Divides the paths, in their order, into pieces of work."""
    waiting, stamps, total = [], [], 0
    for number, path in enumerate(paths, 1):
        with reading(path):
            stamp, size = _stamp(files_behind(path))
        waiting.append(path)
        stamps.append(stamp)
        total += size
        # Each path decides by itself whether it ends a group, so a change in one leaves the others' as they are.
        if number == len(paths) or draw(path.name, size) / DRAWS < size / GROUP_BYTES:
            yield Group(waiting, digest(stamps), total)
            waiting, stamps, total = [], [], 0


def _stamp(files: Iterable[Path]) -> tuple[str, int]:
    hasher, size = hashlib.sha256(), 0
    for file in files:
        stat = file.stat()
        # Tools such as `cp -p` and `rsync` restore the modification time, but nothing can restore the change time.
        marks = str(file.absolute()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        is_young = stat.st_size and time.time() - stat.st_ctime <= SETTLING_SECONDS
        hasher.update(repr((marks, is_young and Sum.of(file))).encode())
        size += stat.st_size
    return hasher.hexdigest(), size
