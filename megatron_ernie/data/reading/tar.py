"""WebDataset shards: plain tars, whose media are read in place."""

import logging
import os
import posixpath
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from megatron_ernie.data.reading.captions import Caption, CaptionFiles
from megatron_ernie.data.reading.formats import METADATA
from megatron_ernie.errors import DamagedRecordError, OnDamage, UserError, skipping
from megatron_ernie.media.file import MediaFile, modality_of

log = logging.getLogger(__name__)

UNPACK = "Media are read in place, so unpack it, to a plain .tar (with gunzip, say) or to a folder."
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")
_LONE_CAPTION = re.compile(r"(?!readme|licen[cs]e).*\.(txt|json)", re.IGNORECASE)


def read_tar(path: Path, on_damage: OnDamage) -> Iterator[tuple[MediaFile, Caption]]:
    """The media in the tar's order, each with its caption. That may lie anywhere, as `tar` leaves it.

    Nothing is unpacked and no link is followed, so a member's name leads nowhere, whatever it says.
    """
    with path.open("rb") as file:
        members = _members(path, file)
        captions = CaptionFiles(members, shard=True)

        def stored(name: str) -> MediaFile:
            if (member := members[name]) is None:
                raise DamagedRecordError(f"{name} in {path} is a link or a sparse file. Pack it with `tar -chf`.")
            return member

        def load(name: str, most: int) -> tuple[str, bytes]:
            member = stored(name)
            return str(member), os.pread(file.fileno(), min(most, member.size or 0), member.offset)

        if media := list(filter(modality_of, members)):
            used = {each for name in media for each in (name, *captions.of(name).values())}
            _report_unused(path, [name for name in members if name not in used], on_damage)
        for name in media:
            with skipping(on_damage):
                yield stored(name), captions.read(name, load)


def _report_unused(path: Path, names: list[str], on_damage: OnDamage) -> None:
    if any(posixpath.basename(name).lower() == METADATA for name in names):
        raise UserError(f"{path} holds a {METADATA}, which is only read in a folder. Unpack the tar.")
    others = []
    for name in names:
        if _LONE_CAPTION.fullmatch(posixpath.basename(name)):
            on_damage(DamagedRecordError(f"{name} in {path} is a caption without its media. Add that, or remove it."))
        else:
            others.append(name)
    if others:
        log.warning("%s: left out %d that are neither media nor captions, such as %s.", path, len(others), others[0])


def _goes_on(file: BinaryIO) -> bool:
    """Whether more than padding is left, as after a block of zeros or in tars that were joined with `cat`."""
    return any(chunk.strip(b"\0") for chunk in iter(lambda: file.read(2**20), b""))


def _members(path: Path, file: BinaryIO) -> dict[str, MediaFile | None]:
    """The visible files, and None for a link. Of two with one name, the later counts, as when a tar is unpacked."""
    if file.read(8).startswith(_COMPRESSED):
        raise UserError(f"{path} is compressed. {UNPACK}")
    file.seek(0)
    members: dict[str, MediaFile | None] = {}
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
            for entry in tar:
                if entry.size < 0:  # tarfile would go back, and never end.
                    raise tarfile.ReadError(f"{entry.name} has a negative size")
                name = posixpath.normpath(entry.name)
                if entry.isdir() or any(part[:1] == "." and part != ".." for part in name.split("/")):
                    continue
                if entry.isreg() and not entry.issparse():
                    members[name] = MediaFile(path, entry.offset_data, entry.size, name)
                else:
                    same = members.get(posixpath.normpath(entry.linkname)) if entry.islnk() else None
                    members[name] = same and MediaFile(path, same.offset, same.size, name)
            # tarfile takes a header that is missing, damaged or zeroed for the end.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE) or _goes_on(file):
                raise tarfile.ReadError(f"it breaks off after {len(members)} files")
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise UserError(f"{path} is not a whole tar file ({error}). Copy it again, or correct its name.") from error
    return members
