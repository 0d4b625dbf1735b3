"""Users' paths, JSON, and writing so that a crash leaves the old content or the new, never a part."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_ernie.errors import UserError


def user_path(path: str | Path) -> Path:
    """With `~` and `~user` spelt out. As in a shell, a name such as `~old.txt` that is no user's stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on such a name)


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot read {file} as a JSON object ({error}). Mend or replace it.") from error


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


@contextmanager
def writing(path: Path, remedy: str = "Make room there, or check its permissions.") -> Iterator[None]:
    """Tell the user of a full disk, or whatever else keeps `path` from being written."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{path} could not be written: {error.strerror or error}. {remedy}") from error


def write_atomically(path: Path, content: str | bytes) -> None:
    draft = draft_of(path)
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


@contextmanager
def publishing(folder: Path, replace: bool = True) -> Iterator[Path]:
    """An empty folder to fill, which takes the place of `folder` once it is whole and on the disk.

    A crash can leave no `folder` at all, but never a part of one. To `replace` it, there must be one writer at a time.
    Otherwise the first to end wins, and the others fail.
    """
    draft = draft_of(folder if replace else folder.with_name(f"{folder.name}.{uuid.uuid4().hex[:8]}"))
    remove(draft)
    draft.mkdir(parents=True)
    try:
        yield draft
        sync(*draft.rglob("*"), draft)
        if replace:
            discard(folder)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    sync(folder.parent)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


def discard(folder: Path) -> None:
    """Remove `folder`, if it exists, so that a crash leaves no part of it under its name."""
    trash = folder.with_name(f".{folder.name}.trash")
    remove(trash)
    if os.path.lexists(folder):
        remove(folder.rename(trash))


def remove(folder: Path) -> None:
    """If it exists. Of a link, only the link."""
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder)


def sync(*paths: Path) -> None:
    """Wait until these files, or these folders' lists of files, are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
