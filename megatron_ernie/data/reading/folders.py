"""Sorts loose files into media, their captions and the rest, so that a million images count as one folder."""

import fnmatch
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from megatron_ernie.data.reading.captions import CaptionFiles
from megatron_ernie.data.reading.formats import Format, format_of
from megatron_ernie.data.reading.listings import Named
from megatron_ernie.data.reading.records import read_listing
from megatron_ernie.errors import UserError, ignore
from megatron_ernie.media.file import modality_of

log = logging.getLogger(__name__)


def group_media(files: Iterable[tuple[Path, str]], glob: str, key: str) -> tuple[list[Path], list[Path]]:
    """The files that are neither media nor captions, and the paths in `Format.MEDIA` that stand for those that are.

    `files` are folders and names, and `glob` is the last part of the pattern that found them. A media file that a
    listing among them names is left to that listing.
    """
    found = dict.fromkeys(files)
    names: dict[Path, list[str]] = {}
    for folder, name in found:
        names.setdefault(folder, []).append(name)
    media = {folder: chosen for folder in names if (chosen := list(filter(modality_of, names[folder])))}
    captioned: dict[Path, set[str]] = {}
    for folder, chosen in media.items():
        captions = CaptionFiles(names[folder])
        captioned[folder] = {name for name in chosen if captions.of(name)}
        for name in chosen:
            for used in (name, *captions.of(name).values()):
                found.pop((folder, used), None)
    rest = [folder / name for folder, name in found]

    listed = _listed(rest) if media else {}
    units: dict[Path, Path] = {}
    for folder, chosen in media.items():
        wanted = _unlisted(folder, chosen, captioned[folder], listed.get(os.path.normpath(folder), {}), key)
        units |= {unit.resolve() if unit is folder else unit: unit for unit in _units(folder, wanted, glob)}
    return rest, list(units.values())


def _listed(paths: Iterable[Path]) -> dict[str, dict[str, bool]]:
    """By folder and name, the media that the listings among `paths` name, and whether one of them gives a caption."""
    listed: dict[str, dict[str, bool]] = {}
    for path in paths:
        format, home = format_of(path, "text"), str(path.parent)
        if format not in (Format.METADATA, Format.INTERLEAVED, Format.CHATS, Format.TASKS):
            continue
        # The listing is among the files found, so its flaws are reported when it is read.
        with suppress(UserError):
            parts = (part for _, line in read_listing(path, ignore) for part in line.parts)
            for file in (part for part in parts if isinstance(part, Named)):
                folder, _, name = file.path.rpartition("/")
                formats = listed.setdefault(os.path.normpath(f"{home}/{folder}"), {})
                formats[name] = formats.get(name, False) or format is Format.METADATA
    return listed


def _unlisted(folder: Path, media: list[str], captioned: set[str], listed: dict[str, bool], key: str) -> list[str]:
    """Those that are pairs of their own. Where a listing chose among a folder's files, that takes a caption."""
    if not listed:
        return media
    if strays := [name for name in media if name not in listed and name not in captioned]:
        log.warning(
            "%s: left out %d of the files in %s, such as %s, as they have no caption and no line names them.",
            *(key, len(strays), folder, strays[0]),
        )
    return [name for name in media if name in captioned and not listed.get(name)]


def _units(folder: Path, wanted: list[str], glob: str) -> list[Path]:
    """The fewest paths that stand for exactly the `wanted` media of a folder."""
    if not wanted or wanted == [glob]:
        return [folder / name for name in wanted]
    with os.scandir(folder) as entries:
        every = {
            entry.name for entry in entries if modality_of(entry.name) and entry.name[0] != "." and not entry.is_dir()
        }
    if every == set(wanted):
        return [folder]
    if set(fnmatch.filter(every, glob)) == set(wanted) and not (folder / glob).exists():
        return [folder / glob]
    return [folder / name for name in wanted]
