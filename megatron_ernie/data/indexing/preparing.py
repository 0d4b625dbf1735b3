"""Writes a prepared folder: any number of shards, each alone and by any process, and then the manifest.

The folder gives the very batches that the raw files give if it has the same records, in any order, and the same texts
in the same order: file by file, by the `content` of their surveys. Where shards begin and end makes no difference.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from megatron_ernie.data.arrays import BLOCK, append
from megatron_ernie.data.cache import Manifest, read_manifest, seal
from megatron_ernie.data.draws import digest, text_draw
from megatron_ernie.data.indexing.catalog import Described, Item, RecordTally, describe
from megatron_ernie.data.indexing.encoded import MediaEncoder
from megatron_ernie.data.indexing.media import ENCODED, TEXT, Tabulator, encoded_form, tokenizer_kind
from megatron_ernie.data.indexing.prepared import PREPARED, SHARDS, TEXT_DRAWS, TOKENIZERS, Contents
from megatron_ernie.data.indexing.shard import token_type
from megatron_ernie.data.indexing.survey import TextTally
from megatron_ernie.data.indexing.text import TextWriter, in_batches
from megatron_ernie.data.reading.formats import MANIFEST
from megatron_ernie.data.reading.records import Record
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.errors import UserError
from megatron_ernie.files import publishing, sync, writing
from megatron_ernie.sequence.shapes import MODALITIES
from megatron_ernie.tokenizers.chat import chat_fingerprint

if TYPE_CHECKING:
    from megatron_ernie.tokenizers.bundle import Tokenizers

BATCH_FILES = 64
BATCH_FRAMES = 2**12
"""An encoder is called with this many files or frames, whichever comes first."""
_NO_ROOM = "Name a writable folder with enough room."


def write_shard(
    folder: Path,
    name: str,
    documents: Iterable[str | Record],
    tokenizers: "Tokenizers",
    settings: DataSettings,
) -> None:
    """The shard appears whole or not at all. `name` has letters, digits, - and _, and one process writes it at a time.

    Texts stream through, and records wait in memory. Of `settings` only the variants count: what is held out, the
    weights and the directions are chosen when training.
    """
    records: list[Described] = []
    texts, media = TextTally(), RecordTally()
    with writing(folder, _NO_ROOM), publishing(folder / SHARDS / name) as draft:
        writer = TextWriter(draft, tokenizers.text, settings.dropout_variants if tokenizers.text.dropout else 1)
        for batch, text_draws in in_batches((text, texts.add(text)) for text in _texts(documents, records)):
            writer.add(batch, text_draws)
            append(draft / TEXT_DRAWS, text_draws.astype("<u8"))
        for record in records:
            media.add(record)
        survey, summary = texts.survey(), media.summary()
        lows, highs = zip(survey.draw_range, summary["draw_range"], strict=True)
        modalities = sorted({*summary["modalities"], *["text"] * bool(survey.size)})
        entry: Manifest = {"name": name, "content": survey.content, "draw_range": (min(lows), max(highs))}
        entry |= writer.finish() | {"modalities": modalities, "media": None}
        entry["tokenizers"] = _fingerprints(tokenizers, modalities, summary["has_chats"])
        if records:
            encoder = MediaEncoder(tokenizers, mirror=settings.mirror_images)
            table = _write_media(draft, records, encoder, settings.media_variants)
            key = digest(summary["key"], entry["tokenizers"], settings.media_variants)
            entry["media"] = table | {"key": key, "content": summary["content"]}
            if "image" in modalities and settings.media_variants > 1:
                entry["mirror_images"] = settings.mirror_images
        seal(draft, entry)


def estimate_bytes(documents: Iterable[str | Record], tokenizers: "Tokenizers", settings: DataSettings) -> int:
    """What they take in a shard. This tokenizes each text once and decodes no media. Of much data, give a sample."""
    records: list[Described] = []
    text, size = tokenizers.text, 0
    variants, width = settings.dropout_variants if text.dropout else 1, np.dtype(token_type(text.vocab_size)).itemsize
    for texts, seeds in in_batches((each, text_draw(each)) for each in _texts(documents, records)):
        ids, _ = text.encode(texts, seeds.tolist() if text.dropout else None)
        size += variants * (width * len(ids) + 16 * len(texts)) + seeds.nbytes
    tabulator = Tabulator(tokenizers, settings.media_variants)
    size += sum(parts.nbytes + tokens.nbytes for _, parts, tokens in tabulator.batches(records))
    size += 2 * tabulator.values
    return size + 8 * size // BLOCK


def write_manifest(folder: Path, names: Sequence[str], tokenizers: "Tokenizers") -> None:
    """Makes the folder usable, with those shards in that order and a copy of the tokenizers."""
    own, needed, entries = _fingerprints(tokenizers, MODALITIES, True), {"text"}, []
    for name in names:
        entry = read_manifest(folder / SHARDS / name)
        used = entry.pop("tokenizers", {})
        if not entry or not used.items() <= own.items():
            raise UserError(
                f"{folder / SHARDS / name} is incomplete, or was written with other tokenizers. Delete it and prepare "
                "the data again."
            )
        needed |= used.keys()
        entries.append(entry)
    fingerprints = {kind: own[kind] for kind in own if kind in needed}
    contents = Contents.model_validate({"tokenizers": fingerprints, "shards": entries})
    with writing(folder, _NO_ROOM):
        tokenizers.save(folder / TOKENIZERS)
        sync(*(folder / TOKENIZERS).rglob("*"))
        PREPARED.write(folder / MANIFEST, contents)


def _texts(documents: Iterable[str | Record], records: list[Described]) -> Iterator[str]:
    """Gives the texts, and puts the others in `records`."""
    for document in documents:
        if not isinstance(document, str):
            records.append(describe(document))
        elif document:
            yield document


def _fingerprints(tokenizers: "Tokenizers", modalities: Iterable[str], has_chats: bool) -> dict[str, str]:
    kinds = {tokenizer_kind(number) for number, name in enumerate(MODALITIES) if number and name in modalities}
    media = {kind: tokenizer.fingerprint() for kind, tokenizer in tokenizers.media().items() if kind in kinds}
    chat = {"chat": chat_fingerprint(tokenizers.text)} if has_chats else {}
    return {"text": tokenizers.text.fingerprint, **media, **chat}  # type: ignore[dict-item]


def _write_media(draft: Path, records: Sequence[Described], encoder: MediaEncoder, variants: int) -> Manifest:
    tabulator = Tabulator(encoder.tokenizers, variants)
    with (draft / ENCODED).open("wb") as file:
        for batch, rows in tabulator.write(draft, records):
            items = [item for record in batch for item in record.items]
            for files in _calls(items, [row for row in rows if row["kind"] != TEXT], variants):
                for (_, row, variant), array in zip(files, encoder.encode(files), strict=True):
                    # A damaged file keeps its place, so that the stream skips it just where it would the raw one.
                    row["damaged"][variant] = array is None
                    form = encoded_form(row, variant, encoder.tokenizers)
                    file.write((np.zeros(*form) if array is None else array).data)
    return tabulator.summary()


def _calls(items: Sequence[Item], rows: Sequence[np.void], variants: int) -> Iterator[list[tuple[Item, np.void, int]]]:
    """Every variant of every file, in order."""
    files, frames = [], 0
    for item, row in zip(items, rows, strict=True):
        for variant in range(variants):
            files.append((item, row, variant))
            frames += int(row["sizes"][variant])
            if len(files) >= BATCH_FILES or frames >= BATCH_FRAMES:
                yield files
                files, frames = [], 0
    yield files
