"""The data that a config names. Nothing here imports torch before `Corpus.index`, so mistakes are reported at once."""

import heapq
import logging
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING

from megatron_ernie.data.cache import cache_folder
from megatron_ernie.data.damage import Damage
from megatron_ernie.data.draws import DRAWS, text_draw
from megatron_ernie.data.entries import Entries
from megatron_ernie.data.holdings import Found, Holdings, Progress, find, stage
from megatron_ernie.data.indexing.encoded import Encoders, MediaEncoder
from megatron_ernie.data.indexing.prepared import Prepared
from megatron_ernie.data.indexing.sources import with_prepared_sources
from megatron_ernie.data.reading.formats import Format, format_of
from megatron_ernie.data.reading.megatron import MegatronPair
from megatron_ernie.data.reading.readers import read_documents
from megatron_ernie.data.reading.records import read_records
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.errors import ignore
from megatron_ernie.media.file import Header, MediaFile
from megatron_ernie.sequence.shapes import Modality

__all__ = ["Corpus", "Progress"]

if TYPE_CHECKING:
    from megatron_ernie.data.streaming.indexed import IndexedCorpus
    from megatron_ernie.tokenizers.bundle import Tokenizers

log = logging.getLogger(__name__)

MOST_MEDIA = 2**20
"""`Corpus.media` gives no more files than this."""

_FILES_TO_TRY = 16
_EXCERPT_CHARACTERS = 2**14


class Corpus:
    """Finds the files and tries the first few of each entry. The rest are checked by the first full pass."""

    def __init__(self, settings: DataSettings) -> None:
        self._settings = settings = with_prepared_sources(settings)
        keys = {entry.path: f"data.{key}" for key in ("valid", "train") for entry in getattr(settings, key)}
        patterns = dict.fromkeys(entry.path for entry in (*settings.train, *settings.valid))
        self._found = {pattern: _find(pattern, keys[pattern], settings) for pattern in patterns}
        folders = {folder.resolve(): folder for found in self._found.values() for folder in found.prepared}
        self._prepared = {real: Prepared(folder) for real, folder in folders.items()}
        self._entries: Entries | None = None
        pairs = (path for found in self._found.values() for path in found.texts if path.suffix.lower() == ".idx")
        self.needs_named_tokenizer = next(pairs, None)
        """The first Megatron file, if any. Its ids mean nothing to a tokenizer that is trained now."""
        if any(source.weight for source in settings.valid):
            log.warning("The weights in data.valid have no effect: validation counts every position once.")

    def prepared_tokenizer(self, kind: str) -> Path | None:
        """That of the first prepared folder that was encoded with one, or else of the first that carries one."""
        folders = sorted(self._prepared.values(), key=lambda each: kind not in each.fingerprints)
        return next((each.tokenizers / kind for each in folders if (each.tokenizers / kind).is_dir()), None)

    def survey(self, progress: Progress | None = None) -> Entries:
        """The first pass over all files. It is made once, by whatever needs it first."""
        if self._entries is None:
            self._entries = Entries(self._settings, self._found, self._prepared, stage(progress, "Reading"))
        return self._entries

    @property
    def modalities(self) -> set[Modality]:
        """Those in `data.train`."""
        return self.survey().all_train.modalities

    def media(self, modality: Modality, valid: bool = False) -> list[tuple[MediaFile, Header]]:
        """Each file once, in an order that follows from the content. Prepared folders have no files to give."""
        entries = self.survey()
        held, cutoff = (entries.all_valid, DRAWS) if valid and entries.valid else (entries.all_train, entries.cutoff)
        if not valid and (folder := next((each.folder for each in held.prepared if modality in each.modalities), None)):
            log.warning(
                "%s is prepared data, so it has no %s files to learn from. Name the raw ones.", folder, modality
            )
        records = (record for catalog in held.catalogs for record in catalog.records())
        items = (item for record in records if (record.held < cutoff) == valid for item in record.items)
        sample = heapq.nsmallest(MOST_MEDIA, (i for i in items if i.header.modality == modality), lambda i: i.draw)
        return list({item.draw: (item.file, item.header) for item in sample}.values())

    def sample_texts(self, max_characters: int, seed: int, progress: Progress | None = None) -> Iterator[str]:
        """A random sample of the training text and captions, each source at its weight, long ones in excerpts."""
        entries = self.survey(progress)
        groups = [(entries.all_train, Fraction(1))]
        if self._settings.train[0].weight is not None:
            groups = [(entry.held, entry.weight) for entry in entries.train if entry.weight]
        random, cutoff, whole = Random(seed), entries.cutoff, sum(weight for _, weight in groups)
        for held, weight in groups:
            yield from _sample(self._texts(held, cutoff), max_characters * weight // whole, random)

    def index(
        self,
        tokenizers: "Tokenizers",
        progress: Progress | None = None,
        encoders: Encoders | None = None,
        frame_window: int = 4,
    ) -> "IndexedCorpus":
        """Tokenizes whatever text the cache does not hold yet. Media are encoded later, by `encoders` if given."""
        from megatron_ernie.data.assemble import Assembler

        entries, encoder = self.survey(progress), MediaEncoder(tokenizers, encoders, self._settings.mirror_images)
        return Assembler(self._settings, encoder, frame_window, progress).assemble(entries)

    def _texts(self, held: Holdings, cutoff: int) -> Iterator[str]:
        for file in sorted(held.files, key=lambda file: file.survey.content):
            if file.survey.id_range is None:
                texts = read_documents(file.path, self._settings.text_key, ignore)
                yield from (text for text in texts if not cutoff or text_draw(text) >= cutoff)
        for catalog in sorted(held.catalogs, key=lambda catalog: catalog.key):
            records = (record for record in catalog.records() if record.held >= cutoff)
            yield from (part for record in records for part in record.parts if isinstance(part, str))


def _find(pattern: str, key: str, settings: DataSettings) -> Found:
    """Reads a few files up to their first sound record, so that a wrong key or format is refused at once."""
    found = find(pattern, key, cache_folder(settings.cache_dir), settings.text_key)
    for path in found.texts[:_FILES_TO_TRY]:
        if format_of(path) is Format.MEGATRON:
            MegatronPair(path)
        else:
            any(not text.isspace() for text in Damage().sift(path, partial(read_documents, path, settings.text_key)))
    for path in found.records[:_FILES_TO_TRY]:
        any(Damage().sift(path, partial(read_records, path)))
    return found


def _sample(texts: Iterable[str], characters: int, random: Random) -> Iterator[str]:
    """Gives every excerpt a random rank, and keeps the best that add up to `characters`."""
    best: list[tuple[float, str]] = []
    size, floor = 0, 0.0
    for text in texts:
        for start in range(0, len(text), _EXCERPT_CHARACTERS):
            if (rank := random.random()) >= floor:
                excerpt = text[start : start + _EXCERPT_CHARACTERS]
                heapq.heappush(best, (rank, excerpt))
                size += len(excerpt)
                while best and size - len(best[0][1]) >= characters:
                    floor, worst = heapq.heappop(best)
                    size -= len(worst)
    for _, excerpt in sorted(best, reverse=True):
        yield excerpt[:characters]
        characters -= len(excerpt)
