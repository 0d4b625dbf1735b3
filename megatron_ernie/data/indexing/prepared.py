"""A prepared folder: data that is already tokenized and encoded, in shards that are memory-mapped where they lie.

    prepared.json   the tokenizers' fingerprints, and each shard's files and sizes
    tokenizers/     a copy of those tokenizers
    shards/NAME/    a folder of arrays: the text in each dropout variant, the media index, and the encoded media

`preparing.py` writes one. The manifest holds no paths, and links may only lead into its store (see `links.py`).
"""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveInt

from megatron_ernie.data.arrays import Array, Folder
from megatron_ernie.data.indexing.media import AUDIO, IMAGE, VIDEO, MediaShard
from megatron_ernie.data.indexing.shard import Shard
from megatron_ernie.data.reading.decoding import reading
from megatron_ernie.data.reading.files import find_matches
from megatron_ernie.data.reading.formats import MANIFEST, PREPARATION, SOURCES
from megatron_ernie.data.reading.links import stores_of
from megatron_ernie.errors import UserError
from megatron_ernie.formats import Format
from megatron_ernie.sequence.shapes import MEDIA_KINDS, MODALITIES, Modality
from megatron_ernie.settings import Settings
from megatron_ernie.tokenizers.chat import chat_fingerprint

if TYPE_CHECKING:
    from megatron_ernie.tokenizers.bundle import Tokenizers

PREPARED = Format("prepared folder", version=1, remedy="Copy or prepare it again.")
TOKENIZERS, SHARDS, TEXT_DRAWS = "tokenizers", "shards", "draws"

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
TokenType = Literal["<u2", "<i4"]


class MediaEntry(Settings):
    """The fields of a `MediaShard`."""

    key: str
    content: int
    variants: PositiveInt
    dtype: TokenType
    groups: tuple[Literal[0, 1, 2, 3, 4], ...]
    longest: PositiveInt


class ShardEntry(Settings):
    name: Name
    content: str
    """A digest of its texts."""
    draw_range: tuple[int, int]
    modalities: tuple[Modality, ...]
    shards: Annotated[tuple[tuple[Name, TokenType, NonNegativeInt], ...], Field(min_length=2)]
    """As a `TextWriter` gives them. The first, for validation, is empty."""
    media: MediaEntry | None
    mirror_images: bool | None = None
    """As it was prepared. None where it has no augmented image."""
    bytes: dict[str, NonNegativeInt]


class Contents(Settings):
    tokenizers: dict[Literal["text", "vision", "audio", "chat"], str]
    """The fingerprints of those that the shards needed."""
    shards: tuple[ShardEntry, ...]


class PreparedText(NamedTuple):
    """The texts of one shard."""

    content: str
    draws: Array
    valid: Shard
    """Empty."""
    train: list[Shard]


def find_prepared(pattern: str) -> list[Path]:
    """The prepared folders that `pattern` names. There are none where it names other data."""
    matches = find_matches(pattern)
    folders = [match for match in matches if os.path.isfile(match / MANIFEST)]  # noqa: PTH113 (never raises)
    if folders and len(folders) < len(matches):
        other = next(match for match in matches if match not in folders)
        raise UserError(f"{pattern} matches prepared folders and also {other}. Give each kind an entry of its own.")
    if len(matches) == 1 and not folders and _is_unfinished(matches[0]):
        raise UserError(f"{pattern} is only partly prepared: it has no {MANIFEST}. Run `ernie data prepare` again.")
    return folders


def _is_unfinished(folder: Path) -> bool:
    is_begun = any(folder.glob(PREPARATION)) or any(folder.glob(f"{SHARDS}/*/valid.table"))
    return is_begun and not any(folder.glob(SOURCES))


class Prepared:
    """Opening it checks the size of every file, and maps none."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.tokenizers = folder, folder / TOKENIZERS
        contents = PREPARED.read(folder / MANIFEST).parse(Contents)
        self.fingerprints, root = contents.tokenizers, (folder / SHARDS).absolute()
        self._shards = [(entry, Folder(root / entry.name, entry.bytes, _fails_checksum)) for entry in contents.shards]
        self.modalities = {modality for shard in contents.shards for modality in shard.modalities}
        self.draw_ranges = [shard.draw_range for shard in contents.shards]
        with reading(folder):
            for path in (root, self.tokenizers, *self.tokenizers.rglob("*")):
                refuse_link(path)
            for _, shard in self._shards:
                _check_sizes(shard)

    def count(self) -> dict[str, int]:
        """Its documents, the tokens of those that are only text (ends included), and its files of each modality.

        This reads and checks all of it.
        """
        counts = Counter(documents=0, tokens=0)
        for entry, folder in self._shards:
            folder.verify()
            text = Shard.open(folder, *entry.shards[1])
            counts.update(documents=text.documents, tokens=text.positions)
        for parts in (shard.parts[:] for shard in self._media()):
            counts.update(documents=int((parts["place"] == 0).sum()))
            counts.update({MODALITIES[kind]: int((parts["kind"] == kind).sum()) for kind in (IMAGE, VIDEO, AUDIO)})
        return dict(counts)

    def texts(self, fingerprint: str, variants: int) -> Iterator[PreparedText]:
        """With at most that many dropout variants, for the text tokenizer of that fingerprint."""
        self._check_tokenizer("text", fingerprint)
        for entry, folder in self._shards:
            valid, *train = (Shard.open(folder, *each) for each in entry.shards[: 1 + variants])
            if train[0].positions:
                yield PreparedText(entry.content, folder.array(TEXT_DRAWS, "<u8"), valid, train)

    def media(self, tokenizers: "Tokenizers", mirror_images: bool | None) -> list[MediaShard]:
        """Refuses what would not give the same as raw files. `mirror_images` is None where nothing is augmented."""
        media = tokenizers.media()
        for kind in MEDIA_KINDS:
            if kind in self.fingerprints:
                self._check_tokenizer(kind, media[kind].fingerprint() if kind in media else None)
        if self.fingerprints.get("chat") not in (None, chat_fingerprint(tokenizers.text)):
            raise UserError(f"{self.folder} was prepared with another chat template. Prepare it with this model's.")
        if mirror_images is not None and any(entry.mirror_images == (not mirror_images) for entry, _ in self._shards):
            raise UserError(
                f"{self.folder} was prepared with data.mirror_images={str(not mirror_images).lower()}. Set the same, "
                "or prepare the data again."
            )
        return self._media()

    def _media(self) -> list[MediaShard]:
        return [MediaShard(folder, **dict(entry.media)) for entry, folder in self._shards if entry.media]

    def _check_tokenizer(self, kind: Literal["text", "vision", "audio"], fingerprint: str | None) -> None:
        if self.fingerprints.get(kind) != fingerprint:
            raise UserError(
                f"{self.folder} was prepared with another {kind} tokenizer than this model has. Name "
                f"{self.tokenizers / kind} in tokenizers.{kind}, or prepare the data again with the model's."
            )


def refuse_link(path: Path | os.DirEntry[str]) -> None:
    if path.is_symlink() and not os.path.realpath(path).startswith(stores_of(Path(path).parent)):
        raise UserError(f"{os.fspath(path)} is a link, which a prepared folder may not hold. Copy it with `cp -L`.")


def _check_sizes(shard: Folder) -> None:
    """Its names must be among those that the folder lists, so none is a path."""
    refuse_link(shard.path)
    sizes = {}
    with PREPARED.reading(shard.path), os.scandir(shard.path) as files:
        for file in files:
            refuse_link(file)
            sizes[file.name] = file.stat().st_size
    for name, size in shard.sizes.items():
        if sizes.get(name) != size:
            raise PREPARED.damaged(shard.path / name, "is missing, or not of the size that it was written with")


def _fails_checksum(file: Path) -> UserError:
    return PREPARED.damaged(file, "fails its checksum")
