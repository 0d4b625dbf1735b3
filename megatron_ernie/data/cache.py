"""The cache folder, which many processes fill at once and any of them may be killed while filling."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from megatron_ernie.errors import UserError

VERSION = 1
"""Of everything stored in the cache. It names the folder, so other versions are never read."""

_MANIFEST = "manifest.json"


def cache_folder(chosen: Path | None) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return (chosen or home / "megatron-ernie" / "data").expanduser().absolute() / f"v{VERSION}"


def read_manifest(entry: Path) -> dict[str, Any]:
    """The description of a published entry. It is empty if the entry is absent or damaged, and must be built."""
    try:
        return json.loads((entry / _MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}


def write_manifest(draft: Path, manifest: dict[str, Any]) -> None:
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
