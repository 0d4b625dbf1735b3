"""The cache folder, which many processes fill at once and any of them may be killed while filling."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from megatron_ernie.errors import UserError

VERSION = 1
"""Of everything stored in the cache. It names the folder, so other versions are never read."""

_MANIFEST = "manifest.json"

Manifest = dict[str, Any]
Advance = Callable[[int], None]
"""Hears how much more of a job's size is done."""


class Job(NamedTuple):
    """How to build an entry."""

    size: int
    fill: Callable[[Path, Advance], Manifest]
    """Writes the files into an empty folder, and returns their description."""


def cache_folder(chosen: Path | None) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return (chosen or home / "megatron-ernie" / "data").expanduser().absolute() / f"v{VERSION}"


def read_manifest(entry: Path) -> Manifest:
    """The description of a published entry. It is empty if the entry is absent or damaged, and must be built."""
    try:
        return json.loads((entry / _MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}


def write_manifest(draft: Path, manifest: Manifest) -> None:
    (draft / _MANIFEST).write_text(json.dumps(manifest))


@contextmanager
def locked(entry: Path, wait: bool = True) -> Iterator[None]:
    """The sole right to write `entry`. The system takes it back from a process that dies."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock"), blocking=wait):
            yield
    except Timeout:
        raise
    except OSError as error:
        raise UserError(
            f"Cannot write the data index in {entry.parent}: {error.strerror or error}. "
            "Set data.cache_dir (--cache-dir in ernie eval) to a writable folder with enough room."
        ) from error


@contextmanager
def publishing(entry: Path) -> Iterator[Path]:
    """An empty folder to fill, which then becomes `entry` all at once. The caller holds the lock."""
    draft = entry.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        yield draft
        for path in draft.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        shutil.rmtree(entry, ignore_errors=True)
        draft.rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def seal(draft: Path, manifest: Manifest) -> None:
    """Writes the manifest with the size of each file."""
    write_manifest(draft, manifest | {"bytes": {path.name: path.stat().st_size for path in sorted(draft.iterdir())}})


def is_whole(entry: Path) -> bool:
    """Cleaners of scratch disks remove old files one by one, so a sealed entry can still lack some."""
    sizes = {entry / name: size for name, size in read_manifest(entry).get("bytes", {}).items()}
    return bool(sizes) and all(path.exists() and path.stat().st_size == size for path, size in sizes.items())


def provide(jobs: Mapping[Path, Job], report: Callable[[float], None] = lambda _: None) -> None:
    """Builds those of the entries that the cache lacks. `report` hears the share of that work done."""
    missing = {entry: job for entry, job in jobs.items() if not is_whole(entry)}
    total, done = sum(job.size for job in missing.values()), 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        report(done / max(total, 1))

    # Passing over what another process is building lets the ranks of a node share the work.
    for wait in (False, True):
        for entry, job in list(missing.items()):
            with suppress(Timeout), locked(entry, wait):
                if is_whole(entry):
                    advance(job.size)
                else:
                    with publishing(entry) as draft:
                        seal(draft, job.fill(draft, advance))
                del missing[entry]
