"""From the entries of a config to the `IndexedCorpus` that streams them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from megatron_ernie.data.cache import INDEX, cache_folder
from megatron_ernie.data.draws import DRAWS, digest
from megatron_ernie.data.entries import Entries, Entry
from megatron_ernie.data.holdings import Progress, stage
from megatron_ernie.data.indexing.encoded import MediaEncoder, Store
from megatron_ernie.data.indexing.media import CHAT, MediaShard, index_media
from megatron_ernie.data.indexing.text import Index, TextIndexer
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.data.streaming.classes import Selection
from megatron_ernie.data.streaming.documents import Composer
from megatron_ernie.data.streaming.indexed import IndexedCorpus
from megatron_ernie.data.streaming.mixture import Source, select
from megatron_ernie.data.streaming.text_tape import whole_numbers
from megatron_ernie.tokenizers.chat import chat_fingerprint

if TYPE_CHECKING:
    from megatron_ernie.tokenizers.bundle import Tokenizers


class _Indexed(NamedTuple):
    entry: Entry
    cutoff: int
    """Its documents whose draw is below this are for validation."""
    texts: list[Index]
    media: list[MediaShard]

    def source(self) -> Source:
        """What is trained. A Megatron pair has the same shard in all dropout variants."""
        count = max((len(index.train) for index in self.texts), default=0)
        variants = [[index.train[variant % len(index.train)] for index in self.texts] for variant in range(count)]
        return Source(*self.entry[:4], variants, select(self.media, self.entry.direction, (self.cutoff, DRAWS)))


@dataclass(frozen=True)
class Assembler:
    settings: DataSettings
    encoder: MediaEncoder
    frame_window: int
    progress: Progress | None

    def assemble(self, entries: Entries) -> IndexedCorpus:
        """Validation is on `data.valid`, or else on what the cutoff holds out."""
        cutoff, tokenizers = entries.cutoff, self.encoder.tokenizers
        indexed = self._index([(each, cutoff) for each in entries.train] + [(each, DRAWS) for each in entries.valid])
        train, valid = indexed[: len(entries.train)], indexed[len(entries.train) :]
        sources, selections = [each.source() for each in train], _valid_selections(indexed)
        held_out = {index.key: index for each in train for index in each.texts}
        valid_texts = [index for each in valid for index in each.texts]

        shares = whole_numbers([source.weight for source in sources if source.weight]) or [1]
        keys = [[index.key for index in each.texts] for each in train]
        media_keys = _media_keys([source.selections for source in sources], tokenizers, self.settings.media_variants)
        valid_media_keys = _media_keys([selections] if valid else [], tokenizers, 1)
        return IndexedCorpus(
            sources=sources,
            by_entry=cache(lambda: [each.source() for each in self._index([(own, cutoff) for own in entries.apart()])]),
            valid=[index.valid for index in (*held_out.values(), *valid_texts)],
            valid_selections=selections,
            composer=Composer(Store(self.encoder, int(self.settings.cache_gib * 2**30)), self.frame_window),
            settings=self.settings,
            fingerprint=digest(INDEX.version, shares, keys, *media_keys),
            valid_fingerprint=digest([index.key for index in valid_texts], *valid_media_keys),
            damaged=entries.all_train.damage.damaged,
        )

    def _index(self, entries: Sequence[tuple[Entry, int]]) -> list[_Indexed]:
        """All entries at once, so that ranks can share the work of many small ones."""
        settings, tokenizers, report = self.settings, self.encoder.tokenizers, stage(self.progress, "Indexing")
        catalogs, prepared = [], []
        for entry, cutoff in entries:
            variants = settings.media_variants if cutoff < DRAWS else 1
            mirror = settings.mirror_images if variants > 1 else None
            catalogs += [(catalog, variants) for catalog in entry.held.catalogs]
            prepared.append([shard for folder in entry.held.prepared for shard in folder.media(tokenizers, mirror)])
        # Media first: a tokenizer that they lack should not be found out after hours of text.
        raw = iter(index_media(catalogs, tokenizers, cache_folder(settings.cache_dir), report))
        groups = [(entry.held.files, entry.held.prepared, cutoff) for entry, cutoff in entries]
        texts = TextIndexer(tokenizers.text, settings).index(groups, report)
        return [
            _Indexed(entry, cutoff, own, [*islice(raw, len(entry.held.catalogs)), *shards])
            for (entry, cutoff), own, shards in zip(entries, texts, prepared, strict=True)
        ]


def _valid_selections(indexed: Sequence[_Indexed]) -> list[Selection]:
    """A class that several entries have counts once."""
    selections = {
        (each.name, *(shard.key for shard in each.shards)): each
        for entry, cutoff, _, media in indexed
        if cutoff
        for each in select(media, entry.direction, (0, cutoff), valid=True)
    }
    return list(selections.values())


def _media_keys(sources: Sequence[Sequence[Selection]], tokenizers: "Tokenizers", variants: int) -> list[object]:
    """What media add to a fingerprint."""
    if not any(sources):
        return []
    contents = [[(sum(shard.content for shard in shards), *rest) for shards, *rest in each] for each in sources]
    fingerprints = [tokenizers.text.fingerprint, *(each.fingerprint() for each in tokenizers.media().values())]
    if any(selection.group == CHAT for each in sources for selection in each):
        fingerprints.append(chat_fingerprint(tokenizers.text))
    return [contents, variants, fingerprints]
