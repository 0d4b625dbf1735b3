"""The cache folder, which many processes fill at once and any of them may be killed while filling.

An entry is a folder of arrays with a manifest. Its name is a digest of all that its content follows from.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from megatron_ernie.data.arrays import Folder, write_checksums
from megatron_ernie.errors import UserError
from megatron_ernie.files import publishing, user_path, writing
from megatron_ernie.formats import DamagedError, Format

INDEX = Format("data index", version=1, remedy="Start the same command again, which builds it anew.")

_MANIFEST = "manifest.json"
_NO_ROOM = "Set data.cache_dir (--cache-dir in ernie eval) to a writable folder with enough room."

Manifest = dict[str, Any]
Advance = Callable[[int], None]
"""Hears how much more of a job's size is done."""
Report = Callable[[float], None]
"""Hears the share of some work that is done."""


class Job(NamedTuple):
    """How to build an entry."""

    entry: Path
    size: int
    fill: Callable[[Path, Advance], Manifest]
    """Writes the files into an empty folder, and returns their description."""


def cache_folder(chosen: Path | None) -> Path:
    """Each version has its own, so that several can share a machine."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return user_path(chosen or home / "megatron-ernie" / "data").absolute() / f"v{INDEX.version}"


def seal(draft: Path, manifest: Manifest) -> None:
    """Writes the checksums of a finished folder, and then its manifest."""
    write_checksums(draft)
    INDEX.write(draft / _MANIFEST, manifest, covers=draft.iterdir())


def read_manifest(entry: Path) -> Manifest:
    """What the entry was sealed with, and its files' sizes as "bytes". It is empty if the entry must be built.

    That is so if it is absent, and also if it lacks a file: cleaners of scratch disks remove old ones one by one.
    """
    try:
        record = INDEX.read(entry / _MANIFEST)
    except DamagedError:
        return {}
    return record.content | {"bytes": {name: each.size for name, each in record.sums.items()}}


def provide(jobs: Sequence[Job], report: Report = lambda _: None) -> list[Folder]:
    """The entries of the jobs. Those that the cache lacks are built."""
    manifests = {job.entry: read_manifest(job.entry) for job in jobs}
    missing = {job.entry: job for job in jobs if not manifests[job.entry]}
    total, done = sum(job.size for job in missing.values()), 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        report(min(done / max(total, 1), 1))

    # Passing over what another process is building lets the ranks share the work.
    for wait in (False, True):
        for entry, job in list(missing.items()):
            # The system takes the lock back from a process that dies.
            with writing(entry.parent, _NO_ROOM), suppress(Timeout), FileLock(f"{entry}.lock", blocking=wait):
                manifests[entry] = _build(job, advance)
                del missing[entry]
    folders = {entry: Folder(entry, each["bytes"], _condemn, each) for entry, each in manifests.items()}
    return [folders[job.entry] for job in jobs]


def _build(job: Job, advance: Advance) -> Manifest:
    if read_manifest(job.entry):
        advance(job.size)
    else:
        with publishing(job.entry) as draft:
            seal(draft, job.fill(draft, advance))
    return read_manifest(job.entry)


def _condemn(file: Path) -> UserError:
    with writing(file.parent, "It is damaged: delete it."):
        file.with_name(_MANIFEST).unlink(missing_ok=True)
    return INDEX.damaged(file, "fails its checksum")
