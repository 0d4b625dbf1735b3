"""WebDataset shards: plain tars, whose media are read in place."""

import logging
import os
import posixpath
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from megatron_ernie.data.reading.captions import Caption, CaptionFiles
from megatron_ernie.data.reading.formats import METADATA
from megatron_ernie.errors import OnDamage, UserError, skipping
from megatron_ernie.media.file import MediaFile, modality_of

log = logging.getLogger(__name__)

UNPACK = "Media are read in place, so unpack it, to a plain .tar (with gunzip, say) or to a folder."
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")


def read_tar(path: Path, on_damage: OnDamage) -> Iterator[tuple[MediaFile, Caption]]:
    """The media in the tar's order, each with its caption. That may lie anywhere, as `tar` leaves it."""
    with path.open("rb") as file:
        members = _members(path, file)
        captions = CaptionFiles(members, shard=True)

        def load(name: str, most: int) -> tuple[str, bytes]:
            member = members[name]
            return str(member), os.pread(file.fileno(), min(most, member.size or 0), member.offset)

        media, unused = list(filter(modality_of, members)), dict.fromkeys(members)
        for name in media:
            for used in (name, *captions.of(name).values()):
                unused.pop(used, None)
        if any(posixpath.basename(name).lower() == METADATA for name in unused):
            raise UserError(f"{path} holds a {METADATA}, which is only read in a folder. Unpack the tar.")
        if unused and media:
            first = next(iter(unused))
            log.warning(
                "%s: left out %d that are neither media nor their captions, such as %s.", path, len(unused), first
            )
        for name in media:
            with skipping(on_damage):
                yield members[name], captions.read(name, load)


def _members(path: Path, file: BinaryIO) -> dict[str, MediaFile]:
    """The visible files. Of two with one name, the later counts, as when a tar is unpacked."""
    if file.read(8).startswith(_COMPRESSED):
        raise UserError(f"{path} is compressed. {UNPACK}")
    file.seek(0)
    members: dict[str, MediaFile] = {}
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
            for entry in tar:
                name = posixpath.normpath(entry.name)
                if entry.isdir() or any(part[:1] == "." and part != ".." for part in name.split("/")):
                    continue
                if entry.isreg() and not entry.issparse():
                    members[name] = MediaFile(path, entry.offset_data, entry.size, name)
                elif entry.islnk() and (same := members.get(posixpath.normpath(entry.linkname))):
                    members[name] = MediaFile(path, same.offset, same.size, name)
                else:
                    raise UserError(f"{name} in {path} is a link or a sparse file. Pack it again with `tar -chf`.")
            # tarfile takes a header that is missing or damaged for the end.
            if os.pread(file.fileno(), tarfile.BLOCKSIZE, tar.offset) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"it breaks off after {len(members)} files")
    except (tarfile.TarError, ValueError) as error:
        raise UserError(f"{path} is not a whole tar file ({error}). Copy it again, or correct its name.") from error
    return members
