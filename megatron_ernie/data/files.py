"""Finds the data files that a file name, folder, glob or Megatron prefix stands for, and opens them."""

import glob
import logging
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path

import numpy as np

from megatron_ernie.errors import UserError

log = logging.getLogger(__name__)


class Format(Enum):
    """Each format with the endings of its files' names. A Megatron pair goes by the name of its .idx file."""

    JSON_LINES = (".jsonl", ".jsonl.gz", ".json.gz")
    TEXT = (".txt",)
    PARQUET = (".parquet",)
    MEGATRON = (".idx",)


_FORMATS = "Data files end in .jsonl, .jsonl.gz, .txt or .parquet, or are a Megatron pair of .bin and .idx."


def format_of(path: Path) -> Format | None:
    name = path.name.lower()
    return next((format for format in Format if name.endswith(format.value)), None)


def with_ending(prefix: Path, ending: str) -> Path | None:
    """The file named `prefix` and then `ending`, in lower or upper case, if there is one."""
    candidates = (Path(f"{prefix}{spelling}") for spelling in (ending, ending.upper()))
    return next((path for path in candidates if path.is_file()), None)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Reports the system's refusal to read `path` as the user's to mend."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


def map_file(path: Path, dtype: str) -> np.ndarray:
    """The file as a read-only array, which keeps it open."""
    with reading(path), path.open("rb", buffering=0) as file:
        empty = os.fstat(file.fileno()).st_size == 0
        return np.frombuffer(b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)


def find_files(pattern: str, key: str) -> list[Path]:
    """The data files that `pattern` names, each once and none empty. `key` is the setting that it came from."""
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111 (Path.expanduser raises on a name such as ~old.txt)
    with reading(path):
        matches = _matches(path)
        if not matches:
            raise UserError(f"{key}: {pattern} does not exist, and matches no file (seen from {Path.cwd()}).")
        found = [_name_of_pair(file) for match in matches for file in _files_under(match)]
        files = list({file.resolve(): file for file in found if format_of(file)}.values())
        others = [file for file in found if not format_of(file)]
        if not files and others == [path]:
            raise UserError(f"{key}: {pattern} is not in a known format. {_FORMATS}")
        if not files:
            raise UserError(f"{key}: {pattern} holds no data file. {_FORMATS}")
        for file in files:
            if file.stat().st_size == 0:
                raise UserError(f"{key}: {file} is empty. Fill it or remove it.")
    if others:
        names = ", ".join(file.name for file in others[:3]) + (f" and {len(others) - 3} more" if others[3:] else "")
        log.warning("%s: left out of %s, as not in a known format: %s.", key, pattern, names)
    return files


def _matches(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    if half := with_ending(path, ".idx") or with_ending(path, ".bin"):
        return [half]
    # Folders that exist are taken literally, so that brackets in their names are not read as a pattern.
    root = next((parent for parent in path.parents if parent.is_dir()), Path())
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207 (skips hidden files)
    return [root / name for name in sorted(names)]


def _files_under(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """`path` itself, or a folder's visible files at any depth. `above` stops a link that leads back up."""
    if not path.is_dir():
        yield path
    elif (folder := path.resolve()) not in above:
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _files_under(child, (*above, folder))


def _name_of_pair(path: Path) -> Path:
    """The .idx file for the .bin file of a Megatron pair. Any other path stays as it is."""
    return (path.suffix.lower() == ".bin" and with_ending(path.with_suffix(""), ".idx")) or path
