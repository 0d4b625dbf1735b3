"""Small files: reading JSON, and writing so that a crash leaves the old content or the new, never a part."""

import json
import os
from pathlib import Path
from typing import Any

from megatron_ernie.errors import UserError


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot read {file} as a JSON object ({error}). Mend or replace it.") from error


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_atomically(path: Path, content: str | bytes) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(content.encode() if isinstance(content, str) else content)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def sync(*paths: Path) -> None:
    """Wait until these files, or these folders' lists of files, are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
