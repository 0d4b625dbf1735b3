"""What a path in the config holds (texts, records of media, prepared folders), and the indexes of all three."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from megatron_ernie.data.cache import Advance, Job, Manifest, provide, read_manifest
from megatron_ernie.data.draws import DRAWS, digest
from megatron_ernie.data.indexing.catalog import Catalog
from megatron_ernie.data.indexing.index import Index, Indexer, bundle_files
from megatron_ernie.data.indexing.parts import MediaShard, Tabulator
from megatron_ernie.data.indexing.prepared import Prepared, find_prepared
from megatron_ernie.data.indexing.survey import DataFile
from megatron_ernie.data.reading import builtin
from megatron_ernie.data.reading.files import find_files
from megatron_ernie.data.reading.formats import RECORD_FORMATS, format_of
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.sequence.shapes import Modality
from megatron_ernie.tokenizers.chat import chat_fingerprint

if TYPE_CHECKING:
    from megatron_ernie.tokenizers.bundle import Tokenizers
    from megatron_ernie.tokenizers.text import TextTokenizer

Progress = Callable[[str, float], None]
"""Hears the name of the work in hand, and the share of it that is done."""


class Found(NamedTuple):
    """Before anything is read."""

    texts: list[Path]
    records: list[Path]
    prepared: list[Path]


class Holdings(NamedTuple):
    """After the first pass."""

    files: Sequence[DataFile] = ()
    catalogs: Sequence[Catalog] = ()
    prepared: Sequence[Prepared] = ()

    @property
    def modalities(self) -> set[Modality]:
        found: set[Modality] = {"text"} if self.files else set()
        return found.union(*(each.modalities for each in self.catalogs), *(each.modalities for each in self.prepared))

    @property
    def draw_ranges(self) -> list[tuple[int, int]]:
        """The least and greatest of the draws that hold documents out, for each file, catalog and shard."""
        raw = [*(file.survey.draw_range for file in self.files), *(each.draw_range for each in self.catalogs)]
        return raw + [each for folder in self.prepared for each in folder.draw_ranges]


def find(pattern: str, key: str, cache: Path, text_key: str) -> Found:
    """What `pattern`, from the setting `key`, stands for. Built-in data is written to `cache`."""
    if prepared := find_prepared(pattern):
        return Found([], [], prepared)
    found = Found([], [], [])
    is_builtin = pattern in builtin.NAMES
    for path in builtin.builtin_files(pattern, cache, text_key) if is_builtin else find_files(pattern, key):
        (found.records if format_of(path, text_key) in RECORD_FORMATS else found.texts).append(path)
    return found


def distinct(entries: Iterable[list[Path]]) -> list[Path]:
    """The files of all the entries. One that several of them name counts once."""
    return list({path.resolve(): path for paths in entries for path in paths}.values())


def stage(progress: Progress | None, name: str) -> Callable[[float], None]:
    return lambda share: progress(f"{name} data", share) if progress else None


@dataclass(frozen=True)
class Indexing:
    """Its methods take holdings, each with the cutoff below which a document's draw makes it one for validation."""

    settings: DataSettings
    cache: Path
    progress: Progress | None

    def text(self, groups: Sequence[tuple[Holdings, int]], tokenizer: "TextTokenizer") -> list[list[Index]]:
        variants, report = self.settings.dropout_variants if tokenizer.dropout else 1, stage(self.progress, "Indexing")
        prepared: list[list[Index]] = [[] for _ in groups]
        for own, (held, cutoff) in zip(prepared, groups, strict=True):
            for folder in held.prepared:
                own += folder.index_text(tokenizer, variants, cutoff, self.cache, report)
        bundles = [bundle_files(held.files, cutoff) for held, cutoff in groups]
        indexer = Indexer(self.cache / "indexes", tokenizer, self.settings.text_key, variants)
        indexes = iter(indexer.index([bundle for group in bundles for bundle in group], report))
        return [[*islice(indexes, len(group)), *rest] for group, rest in zip(bundles, prepared, strict=True)]

    def media(self, groups: Sequence[tuple[Holdings, int]], tokenizers: "Tokenizers") -> list[list[MediaShard]]:
        prepared = [[shard for each in held.prepared for shard in each.index_media(tokenizers)] for held, _ in groups]
        shapes = {kind: tokenizer.shape.model_dump() for kind, tokenizer in tokenizers.media().items()}
        jobs, entries, chat = {}, [], [chat_fingerprint(tokenizers.text)]
        for held, cutoff in groups:
            variants = self.settings.media_variants if cutoff < DRAWS else 1
            for folder in held.prepared if variants > 1 else ():
                folder.check_mirroring(self.settings.mirror_images)
            about = tokenizers.text.fingerprint, shapes, variants
            keys = [digest(each.key, about, *chat * each.has_chats) for each in held.catalogs]
            entries.append([(self.cache / "media" / key, each) for key, each in zip(keys, held.catalogs, strict=True)])
            for entry, catalog in entries[-1]:
                jobs[entry] = Job(catalog.size, partial(_tabulate, catalog, Tabulator(tokenizers, variants)))
        provide(jobs, stage(self.progress, "Indexing"))
        return [[*(_load(*each) for each in raw), *rest] for raw, rest in zip(entries, prepared, strict=True)]


def _tabulate(catalog: Catalog, tabulator: Tabulator, draft: Path, advance: Advance) -> Manifest:
    for records, _ in tabulator.write(draft, catalog.records()):
        advance(len(records))
    return {"table": tabulator.summary()}


def _load(entry: Path, catalog: Catalog) -> MediaShard:
    return MediaShard(entry, entry.name, catalog.content, **read_manifest(entry)["table"], catalog=catalog)
