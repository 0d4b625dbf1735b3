"""The media index: a table with a row for each part of each record, and the tokens of their texts.

Lengths follow from the table alone, so packing never opens a picture or a sound.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import islice
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from megatron_ernie.data.arrays import Array, Folder, append
from megatron_ernie.data.cache import Advance, Job, Manifest, Report, provide
from megatron_ernie.data.draws import digest, draw
from megatron_ernie.data.indexing.catalog import Catalog, Described, Item
from megatron_ernie.data.indexing.shard import token_type
from megatron_ernie.errors import UserError
from megatron_ernie.sequence.document import Drawn
from megatron_ernie.sequence.shapes import MODALITIES, audio_frames, latent_frames
from megatron_ernie.tokenizers.chat import Turn, chat_fingerprint, encode_chat

if TYPE_CHECKING:
    from megatron_ernie.sequence.shapes import MediaKind
    from megatron_ernie.tokenizers.bundle import Tokenizers

TEXT, IMAGE, VIDEO, AUDIO = range(len(MODALITIES))
INTERLEAVED = TEXT
"""The group of a record that is not a pair. A pair's group is the kind of its file, which is its first part."""
CHAT, REPLY = len(MODALITIES), len(MODALITIES) + 1
"""A chat or a task is in the group CHAT. Those of its rows that are trained say REPLY instead."""

PARTS, CAPTIONS, ENCODED = "parts", "captions", "encoded"
BATCH_RECORDS = 4096


@lru_cache
def part_type(variants: int) -> np.dtype:
    of_record = [("draw", "<u8"), ("held", "<u8"), ("speaker", "<u8"), ("record", "<i4"), ("count", "<i4")]
    return np.dtype(
        [
            *of_record,
            ("group", "u1"),
            ("kind", "u1"),
            ("place", "<i4"),  # Among the record's `count` parts.
            ("item", "<u8"),  # The draw of a file's bytes.
            ("start", "<i8"),  # A text's first token, or the first value of a file's variants among the encoded arrays.
            ("grid", "<i4", 2),  # Of the latent.
            ("frame", "<i4"),  # The positions of one generated frame, with the block that closes it.
            ("sizes", "<i4", (variants,)),  # Tokens, latent frames or frames of codes.
            ("damaged", "?", (variants,)),  # In a prepared shard: the file could not be decoded.
        ]
    )


@dataclass(frozen=True, eq=False)
class MediaShard:
    folder: Folder
    key: str
    """Names the table, wherever it lies."""
    content: int
    """As a catalog's."""
    variants: int
    dtype: str
    """Of the tokens."""
    groups: Sequence[int]
    longest: int
    """No record takes more positions than this."""
    catalog: Catalog | None = None
    """Where the files are. A prepared shard has none, and holds their encoded arrays."""

    @cached_property
    def parts(self) -> Array:
        return self.folder.array(PARTS, part_type(self.variants))

    def record(self, row: int) -> np.ndarray:
        """The parts of the record that begins at `row`."""
        parts = self.parts[row : row + 2]  # All that a pair has.
        if (count := int(parts["count"][0])) != len(parts):
            parts = self.parts[row : row + count]
        # Copied as bytes, since numpy copies a table field by field.
        return np.frombuffer(parts.tobytes(), parts.dtype)

    def tokens(self, start: int, size: int) -> np.ndarray:
        return self.folder.array(CAPTIONS, self.dtype)[start : start + size]


def index_media(
    catalogs: Sequence[tuple[Catalog, int]], tokenizers: "Tokenizers", cache: Path, report: Report
) -> list[MediaShard]:
    """The table of each catalog, with that many variants. Those that the cache lacks are built."""
    shapes = {kind: tokenizer.shape.model_dump() for kind, tokenizer in tokenizers.media().items()}
    chat, jobs = chat_fingerprint(tokenizers.text), []
    for catalog, variants in catalogs:
        key = digest(catalog.key, tokenizers.text.fingerprint, shapes, variants, catalog.has_chats and chat)
        fill = partial(_fill, catalog, Tabulator(tokenizers, variants))
        jobs.append(Job(cache / "media" / key, catalog.size, fill))
    return [
        MediaShard(folder, folder.path.name, catalog.content, **folder.manifest["table"], catalog=catalog)
        for (catalog, _), folder in zip(catalogs, provide(jobs, report), strict=True)
    ]


def _fill(catalog: Catalog, tabulator: "Tabulator", draft: Path, advance: Advance) -> Manifest:
    for records, _ in tabulator.write(draft, catalog.records()):
        advance(len(records))
    return {"table": tabulator.summary()}


def tokenizer_kind(kind: int) -> "MediaKind":
    return "audio" if kind == AUDIO else "vision"


def variant_seeds(item: Item, speaker: int, variants: int) -> list[int | None]:
    """The first variant is plain. A speaker's clips share their seeds, so that a reference voice has the same speed."""
    about = speaker if speaker and item.header.modality == "audio" else item.draw
    return [None, *(draw(about, variant) for variant in range(1, variants))]


def encoded_form(part: np.void, variant: int, tokenizers: "Tokenizers") -> tuple[tuple[int, ...], str]:
    """The shape and type of what the part's tokenizer gives. Both types take two bytes."""
    size = int(part["sizes"][variant])
    if part["kind"] == AUDIO:
        assert tokenizers.audio
        return (size, tokenizers.audio.shape.levels), "<i2"
    assert tokenizers.vision
    shape = tokenizers.vision.shape
    return (size, *part["grid"].tolist(), shape.features + sum(shape.bits)), "<f2"


def values_of(part: np.void, variants: int, tokenizers: "Tokenizers") -> int:
    """How many numbers the first `variants` of a file's encoded arrays hold."""
    return sum(part["sizes"][:variants].tolist()) * prod(encoded_form(part, 0, tokenizers)[0][1:])


class Tabulator:
    """Makes the rows of a table, a few records at a time. Texts have no BPE dropout, as a typed prompt has none."""

    def __init__(self, tokenizers: "Tokenizers", variants: int) -> None:
        self._tokenizers, self._variants = tokenizers, variants
        self._dtype = token_type(tokenizers.text.vocab_size)
        self._records = self._tokens = self._longest = 0
        self._groups: set[int] = set()
        self.values = 0
        """How many numbers the encoded arrays of all the files so far hold."""

    def batches(self, records: Iterable[Described]) -> Iterator[tuple[list[Described], np.ndarray, np.ndarray]]:
        """Some records, their rows and their tokens."""
        records = iter(records)
        while batch := list(islice(records, BATCH_RECORDS)):
            yield batch, *self._tabulate(batch)

    def write(self, draft: Path, records: Iterable[Described]) -> Iterator[tuple[list[Described], np.ndarray]]:
        """Gives each batch of records, with its rows, which may still be changed before they are written."""
        for batch, parts, tokens in self.batches(records):
            yield batch, parts
            append(draft / PARTS, parts)
            append(draft / CAPTIONS, tokens)

    def summary(self) -> Manifest:
        """What `MediaShard` needs to know of the table."""
        groups = sorted(self._groups)
        return {"variants": self._variants, "dtype": self._dtype, "groups": groups, "longest": self._longest}

    def _tabulate(self, records: Sequence[Described]) -> tuple[np.ndarray, np.ndarray]:
        texts = [part for record in records if not record.turns for part in record.parts if isinstance(part, str)]
        tokens, sizes = self._tokenizers.text.encode(texts)
        ids = iter(np.split(tokens, sizes.cumsum()))
        laid = [self._lay_out(record, ids) for record in records]
        pieces = [part for each in laid for _, part in each if not isinstance(part, Item)]
        rows = [row for record, each in zip(records, laid, strict=True) for row in self._rows(record, each)]
        parts = np.array(rows, part_type(self._variants))
        for row in np.flatnonzero(parts["kind"] != TEXT):
            parts["start"][row] = self.values
            self.values += values_of(parts[row], self._variants, self._tokenizers)
        most = parts["sizes"].max(axis=1).astype(np.int64) * np.maximum(parts["frame"], 1) + 1
        self._longest = max(self._longest, int(np.add.reduceat(most, np.flatnonzero(parts["place"] == 0)).max()) + 1)
        return parts, np.concatenate([tokens[:0], *pieces]).astype(self._dtype)

    def _lay_out(self, record: Described, texts: Iterator[np.ndarray]) -> list[tuple[int, np.ndarray | Item]]:
        """The group and the content of each row. A chat has a row for each piece, with all of the piece's tokens."""
        if record.turns:
            parts = iter(record.parts)
            turns = [Turn(role, tuple(islice(parts, count))) for role, count in record.turns]
            chat = encode_chat(self._tokenizers.text, turns)
            return [(REPLY if each.trained else CHAT, each[0]) for each in chat]
        group = MODALITIES.index(record.items[0].header.modality) if record.paired else INTERLEAVED
        return [(group, next(texts) if isinstance(part, str) else part) for part in record.parts]

    def _rows(self, record: Described, parts: Sequence[tuple[int, np.ndarray | Item]]) -> Iterator[tuple]:
        shared = (record.draw, record.held, record.speaker, self._records, len(parts))
        self._records += 1
        for place, (group, part) in enumerate(parts):
            self._groups.add(min(group, CHAT))
            if isinstance(part, Item):
                measures = _measure(part, record, self._tokenizers, self._variants)
                yield *shared, group, MODALITIES.index(part.header.modality), place, part.draw, 0, *measures, False
            else:
                yield *shared, group, TEXT, place, 0, self._tokens, (0, 0), 0, len(part), False
                self._tokens += len(part)


def _measure(
    item: Item, record: Described, tokenizers: "Tokenizers", variants: int
) -> tuple[tuple[int, int], int, list[int]]:
    """The grid, the positions of a generated frame, and each variant's frames."""
    from megatron_ernie.media.sound import count_samples

    header = item.header
    if header.modality == "audio" and tokenizers.audio:
        seeds = variant_seeds(item, record.speaker, variants)
        return (0, 0), 0, [audio_frames(count_samples(header, seed)) for seed in seeds]
    if header.modality != "audio" and tokenizers.vision:
        shape = tokenizers.vision.shape
        grid = shape.latent_grid(header.height, header.width)
        frames = latent_frames(shape.clip_frames(header.seconds)) if header.modality == "video" else 1
        return grid, Drawn.count(1, shape.grids(grid), closed=True), [frames] * variants
    kind = tokenizer_kind(MODALITIES.index(header.modality))
    raise UserError(f"{item.file} needs the {kind} tokenizer, which this model lacks. Leave the file out.")
