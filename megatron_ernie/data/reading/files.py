"""Finds the data files that a file name, folder, glob or Megatron prefix stands for, and opens them."""

import glob
import logging
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from megatron_ernie.data.reading.decoding import reading
from megatron_ernie.data.reading.folders import group_media
from megatron_ernie.data.reading.formats import MANIFEST, SOURCES, Format, format_of
from megatron_ernie.data.reading.links import Bounds, distinct
from megatron_ernie.data.reading.tar import UNPACK
from megatron_ernie.errors import UserError
from megatron_ernie.files import user_path

log = logging.getLogger(__name__)

_FORMATS = (
    "Data files end in .jsonl, .jsonl.gz, .txt, .parquet or .tar, or are images, video or sound, "
    "or a Megatron pair of .bin and .idx."
)
_ARCHIVES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")


def with_ending(prefix: Path, ending: str) -> Path | None:
    """The file named `prefix` and then `ending`, in lower or upper case, if there is one."""
    candidates = (Path(f"{prefix}{spelling}") for spelling in (ending, ending.upper()))
    return next((path for path in candidates if path.is_file()), None)


def map_file(path: Path, dtype: str) -> np.ndarray:
    """The file as a read-only array, which keeps it open."""
    with reading(path), path.open("rb", buffering=0) as file:
        empty = os.fstat(file.fileno()).st_size == 0
        return np.frombuffer(b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)


def find_files(pattern: str, key: str) -> list[Path]:
    """The data that `pattern` names, each once and none empty. `key` is the setting that it came from.

    Media files and their captions come as one path for each folder (see `Format.MEDIA`), or as their listing.
    """
    files = list_files(pattern, key)
    for file in files:
        with reading(file):
            if format_of(file) is not Format.MEDIA and file.stat().st_size == 0:
                raise UserError(f"{key}: {file} is empty. Fill it or remove it.")
    return files


def list_files(pattern: str, key: str) -> list[Path]:
    """As `find_files`, but a flaw in one file is left for its reader to find."""
    path = user_path(pattern)
    with reading(path):
        matches = _matches(path)
        if not matches:
            raise UserError(f"{key}: {pattern} does not exist, and matches no file (seen from {Path.cwd()}).")
        bounds = Bounds(_named_folder(path))
        for folder in dict.fromkeys(match.parent for match in matches if match != path):
            bounds.check_folder(folder)
        rest, media = group_media((file for match in matches for file in _files_under(match, bounds)), path.name, key)
        formats = {file: format_of(file) for file in (_name_of_pair(file) for file in rest)}
        files = distinct([[file for file, format in formats.items() if format]])
        for file in files:
            bounds.check_file(file)
            if formats[file] is Format.MEGATRON:
                bounds.check_file(with_ending(file.with_suffix(""), ".bin") or file)
        others = [file for file, format in formats.items() if not format]
        if marks := [file for file in others if file.name in (MANIFEST, SOURCES)]:
            folder = min(marks, key=lambda mark: len(mark.parts)).parent
            raise UserError(f"{key}: {pattern} takes in the prepared data {folder}. Name that by its own path.")
        archive = next((file for file in others if file.name.lower().endswith(_ARCHIVES)), None)
        if not files and not media:
            if archive:
                raise UserError(f"{key}: {archive} is compressed. {UNPACK}")
            flaw = "is not in a known format" if others == [path] else "holds no data file"
            raise UserError(f"{key}: {pattern} {flaw}. {_FORMATS}")
    if others:
        names = ", ".join(file.name for file in others[:3]) + (f" and {len(others) - 3} more" if others[3:] else "")
        hint = f" {archive.name} is compressed. {UNPACK}" if archive else ""
        log.warning("%s: left out of %s, as not in a known format: %s.%s", key, pattern, names, hint)
    return files + media


def find_matches(pattern: str) -> list[Path]:
    """The files and folders that `pattern` itself names."""
    with reading(path := user_path(pattern)):
        return _matches(path)


def _matches(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    if half := with_ending(path, ".idx") or with_ending(path, ".bin"):
        return [half]
    root = _named_folder(path)
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207 (skips hidden files)
    return [root / name for name in sorted(names)]


def _named_folder(path: Path) -> Path:
    """As much of `path` as is a folder. It is taken literally, so brackets in it are not read as a pattern."""
    return next((folder for folder in (path, *path.parents) if folder.is_dir()), Path())


def _files_under(path: Path, bounds: Bounds, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, str]]:
    """The folder and name of `path`, or of a folder's visible files at any depth. `above` stops links that lead up."""
    if not path.is_dir():
        yield path.parent, path.name
    elif (folder := path.resolve()) not in above:
        bounds.check_folder(path)
        with os.scandir(path) as entries:
            children = sorted((entry.name, entry.is_dir()) for entry in entries if not entry.name.startswith("."))
        for name, is_folder in children:
            yield from _files_under(path / name, bounds, (*above, folder)) if is_folder else [(path, name)]


def _name_of_pair(path: Path) -> Path:
    """The .idx file for the .bin file of a Megatron pair. Any other path stays as it is."""
    return (path.suffix.lower() == ".bin" and with_ending(path.with_suffix(""), ".idx")) or path
