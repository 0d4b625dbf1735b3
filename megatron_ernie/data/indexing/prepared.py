"""A prepared folder: data that is already tokenized and encoded, in shards that are memory-mapped where they lie.

    prepared.json   the version, the tokenizers' fingerprints, and each shard's files and sizes
    tokenizers/     a copy of those tokenizers
    shards/NAME/    the text's tokens in each dropout variant, the media index, and each variant's encoded arrays

`preparing.py` writes one. The manifest holds no paths and links are refused, so nothing in it leads outside it.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError

from megatron_ernie.data.cache import Advance, Job, Manifest, provide
from megatron_ernie.data.draws import DRAWS, digest
from megatron_ernie.data.indexing.index import Index, in_batches, load_index
from megatron_ernie.data.indexing.parts import AUDIO, IMAGE, VIDEO, MediaShard
from megatron_ernie.data.indexing.shard import Shard, ShardWriter, documents_of, load_shards, open_shard
from megatron_ernie.data.reading.decoding import reading
from megatron_ernie.data.reading.files import find_matches, map_file
from megatron_ernie.data.reading.formats import MANIFEST, PREPARATION, SOURCES
from megatron_ernie.errors import UserError
from megatron_ernie.files import read_json
from megatron_ernie.sequence.shapes import MEDIA_KINDS, MODALITIES, Modality
from megatron_ernie.settings import Settings
from megatron_ernie.tokenizers.chat import chat_fingerprint

if TYPE_CHECKING:
    from megatron_ernie.tokenizers.bundle import Tokenizers
    from megatron_ernie.tokenizers.text import TextTokenizer

VERSION = 1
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
    version: int
    tokenizers: dict[Literal["text", "vision", "audio", "chat"], str]
    """The fingerprints of those that the shards needed."""
    shards: tuple[ShardEntry, ...]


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
        stored = read_json(folder / MANIFEST)
        if stored.get("version") != VERSION:
            raise UserError(f"{folder} was prepared by another version of megatron-ernie. Prepare it again.")
        try:
            contents = Contents.model_validate(stored)
        except ValidationError as error:
            flaw = error.errors()[0]
            raise self._damaged(f"{'.'.join(map(str, flaw['loc']))} in {MANIFEST}: {flaw['msg']}") from error
        self.fingerprints, self._shards = contents.tokenizers, contents.shards
        self._root = (folder / SHARDS).absolute()
        self._check_files()
        self.modalities = {modality for shard in self._shards for modality in shard.modalities}
        self.draw_ranges = [shard.draw_range for shard in self._shards]

    def count(self) -> dict[str, int]:
        """Its documents, the tokens of those that are only text (ends included), and its files of each modality."""
        counts = Counter(documents=0, tokens=0)
        for entry in self._shards:
            (text,) = load_shards(self._root / entry.name, entry.shards[1:2], entry.bytes)
            counts.update(documents=text.documents, tokens=text.positions)
        for parts in (shard.parts() for shard in self._media()):
            counts.update(documents=int((parts["place"] == 0).sum()))
            counts.update({MODALITIES[kind]: int((parts["kind"] == kind).sum()) for kind in (IMAGE, VIDEO, AUDIO)})
        return dict(counts)

    def check_mirroring(self, wanted: bool) -> None:
        if any(entry.mirror_images == (not wanted) for entry in self._shards):
            raise UserError(
                f"{self.folder} was prepared with data.mirror_images={str(not wanted).lower()}. Set the same, or "
                "prepare the data again."
            )

    def index_text(
        self, tokenizer: "TextTokenizer", variants: int, cutoff: int, cache: Path, report: Callable[[float], None]
    ) -> list[Index]:
        """Without a `cutoff` it reads nothing. With one, the cache gets tables of what is trained and what is not."""
        self._check_tokenizer("text", tokenizer.fingerprint)
        indexes, jobs, variants = [], {}, variants if cutoff < DRAWS else 1
        for entry in self._shards:
            if entry.shards[1][2]:
                folder = self._root / entry.name
                valid, *train = load_shards(folder, entry.shards[: 1 + variants], entry.bytes)
                indexes.append(Index(digest(entry.content, cutoff, tokenizer.fingerprint, len(train)), train, valid))
                if cutoff:
                    job = Job(train[0].positions, partial(_hold_out, folder, train, tokenizer, cutoff))
                    jobs[cache / "indexes" / indexes[-1].key] = job
        if not cutoff:
            return indexes
        provide(jobs, report)
        return [load_index(cache / "indexes" / key, [shard.tokens for shard in train]) for key, train, _ in indexes]

    def index_media(self, tokenizers: "Tokenizers") -> list[MediaShard]:
        media = tokenizers.media()
        for kind in MEDIA_KINDS:
            if kind in self.fingerprints:
                self._check_tokenizer(kind, media[kind].fingerprint() if kind in media else None)
        if self.fingerprints.get("chat") not in (None, chat_fingerprint(tokenizers.text)):
            raise UserError(f"{self.folder} was prepared with another chat template. Prepare it with this model's.")
        return self._media()

    def _media(self) -> list[MediaShard]:
        return [MediaShard(self._root / entry.name, **dict(entry.media)) for entry in self._shards if entry.media]

    def _check_tokenizer(self, kind: Literal["text", "vision", "audio"], fingerprint: str | None) -> None:
        if self.fingerprints.get(kind) != fingerprint:
            raise UserError(
                f"{self.folder} was prepared with another {kind} tokenizer than this model has. Name "
                f"{self.tokenizers / kind} in tokenizers.{kind}, or prepare the data again with the model's."
            )

    def _check_files(self) -> None:
        with reading(self.folder):
            for path in (self._root, self.tokenizers, *self.tokenizers.rglob("*")):
                self._refuse_link(path)
            for shard in self._shards:
                self._refuse_link(folder := self._root / shard.name)
                with os.scandir(folder) as files:
                    sizes = {file.name: self._refuse_link(file).stat().st_size for file in files}
                for name in (*shard.bytes, *(f"{name}.table" for name, _, _ in shard.shards)):
                    if sizes.get(name, -1) != shard.bytes.get(name):
                        raise self._damaged(f"{folder / name} is missing, or not of the size that it was written with")

    def _refuse_link(self, path: Path | os.DirEntry[str]) -> Path | os.DirEntry[str]:
        if path.is_symlink():
            raise UserError(f"{os.fspath(path)} is a link, which a prepared folder may not hold. Copy it with `cp -L`.")
        return path

    def _damaged(self, cause: str) -> UserError:
        return UserError(f"the prepared folder {self.folder} is damaged ({cause}). Copy or prepare it again.")


def texts_in(shard: Shard, tokenizer: "TextTokenizer", chosen: np.ndarray | slice = slice(None)) -> Iterator[str]:
    starts, lengths = (column[chosen].tolist() for column in documents_of(shard))
    ids = open_shard(shard)[0]
    return (tokenizer.decode(ids[start : start + length]) for start, length in zip(starts, lengths, strict=True))


def _hold_out(
    folder: Path, variants: list[Shard], tokenizer: "TextTokenizer", cutoff: int, draft: Path, advance: Advance
) -> Manifest:
    held_out, first = map_file(folder / TEXT_DRAWS, "<u8") < cutoff, variants[0]
    valid = ShardWriter(draft, "valid", first.dtype)
    if tokenizer.dropout:
        # Validation has no dropout. A tokenizer that has any loses nothing, so the text can be had back.
        for texts, _ in in_batches((text, 0) for text in texts_in(first, tokenizer, held_out)):
            valid.add_tokens(*tokenizer.encode(texts))
    else:
        starts, lengths = (column[held_out] for column in documents_of(first))
        pieces = [open_shard(first)[0][start : start + length] for start, length in zip(starts, lengths, strict=True)]
        valid.add_tokens(np.concatenate([np.empty(0, first.dtype), *pieces]), lengths)
    train = [ShardWriter(draft, f"train{variant}", first.dtype) for variant in range(len(variants))]
    for writer, shard in zip(train, variants, strict=True):
        writer.add_rows(*(column[~held_out] for column in documents_of(shard)))
    advance(first.positions)
    return {"shards": [writer.finish() for writer in (valid, *train)]}
