"""From the entries of a config to the `IndexedCorpus` that streams them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING

from megatron_ernie.data.cache import VERSION
from megatron_ernie.data.draws import DRAWS, digest
from megatron_ernie.data.entries import Entry
from megatron_ernie.data.holdings import Indexing
from megatron_ernie.data.indexing.encoded import MediaEncoder, Store
from megatron_ernie.data.indexing.index import Index
from megatron_ernie.data.indexing.parts import CHAT, MediaShard
from megatron_ernie.data.indexing.shard import Shard
from megatron_ernie.data.streaming.classes import Selection
from megatron_ernie.data.streaming.documents import Composer
from megatron_ernie.data.streaming.indexed import IndexedCorpus
from megatron_ernie.data.streaming.mixture import Source, select
from megatron_ernie.data.streaming.packing import whole_numbers
from megatron_ernie.tokenizers.chat import chat_fingerprint

if TYPE_CHECKING:
    from megatron_ernie.tokenizers.bundle import Tokenizers


def assemble(
    training: Callable[[bool], list[Entry]],
    named: Sequence[Entry],
    cutoff: int,
    indexing: Indexing,
    encoder: MediaEncoder,
    frame_window: int,
) -> IndexedCorpus:
    """`training` is as `Entries.train`. Validation is on the `named` entries, or else on what `cutoff` holds out."""
    settings, tokenizers, train = indexing.settings, encoder.tokenizers, training(False)
    texts, media = _index([(each, cutoff) for each in train] + [(each, DRAWS) for each in named], indexing, tokenizers)
    sources, count = _sources(train, texts, media, cutoff), len(train)

    @cache
    def by_entry() -> list[Source]:
        apart = training(True)
        return _sources(apart, *_index([(each, cutoff) for each in apart], indexing, tokenizers), cutoff)

    held_out = {index.key: index.valid for group in texts[:count] for index in group}
    valid = [index for group in texts[count:] for index in group]
    selections = _valid_selections(named, media[count:], DRAWS) if named else _valid_selections(train, media, cutoff)
    shares = whole_numbers([source.weight for source in sources if source.weight]) or [1]
    keys = [[index.key for index in group] for group in texts[:count]]
    media_keys = _media_keys([source.selections for source in sources], tokenizers, settings.media_variants)
    valid_media_keys = _media_keys([selections] if named else [], tokenizers, 1)
    return IndexedCorpus(
        sources=sources,
        by_entry=by_entry,
        valid=[*held_out.values(), *(index.valid for index in valid)],
        valid_selections=selections,
        composer=Composer(Store(encoder, int(settings.cache_gib * 2**30)), frame_window),
        settings=settings,
        cache=indexing.cache,
        fingerprint=digest(VERSION, shares, keys, *media_keys),
        valid_fingerprint=digest([index.key for index in valid], *valid_media_keys),
    )


def _index(
    entries: Sequence[tuple[Entry, int]], indexing: Indexing, tokenizers: "Tokenizers"
) -> tuple[list[list[Index]], list[list[MediaShard]]]:
    groups = [(entry.held, cutoff) for entry, cutoff in entries]
    # Media first: a tokenizer that they lack should not be found out after hours of text.
    media = indexing.media(groups, tokenizers)
    return indexing.text(groups, tokenizers.text), media


def _sources(
    entries: Sequence[Entry], texts: Sequence[list[Index]], media: Sequence[list[MediaShard]], cutoff: int
) -> list[Source]:
    return [
        Source(*entry[:4], _variants(indexes), select(shards, entry.direction, (cutoff, DRAWS)))
        for entry, indexes, shards in zip(entries, texts, media, strict=False)
    ]


def _valid_selections(entries: Sequence[Entry], media: Sequence[list[MediaShard]], cutoff: int) -> list[Selection]:
    """A class that several entries have counts once."""
    selections = {
        (each.name, *(shard.key for shard in each.shards)): each
        for entry, shards in zip(entries, media, strict=True)
        for each in select(shards, entry.direction, (0, cutoff), valid=True)
    }
    return list(selections.values()) if cutoff else []


def _variants(indexes: Sequence[Index]) -> list[list[Shard]]:
    """A source's shards for each dropout variant. A Megatron pair has the same shard in all."""
    variants = max((len(index.train) for index in indexes), default=0)
    return [[index.train[variant % len(index.train)] for index in indexes] for variant in range(variants)]


def _media_keys(sources: Sequence[Sequence[Selection]], tokenizers: "Tokenizers", variants: int) -> list[object]:
    """What media add to a fingerprint."""
    if not any(sources):
        return []
    contents = [[(sum(shard.content for shard in shards), *rest) for shards, *rest in each] for each in sources]
    fingerprints = [tokenizers.text.fingerprint, *(each.fingerprint() for each in tokenizers.media().values())]
    if any(selection.group == CHAT for each in sources for selection in each):
        fingerprints.append(chat_fingerprint(tokenizers.text))
    return [contents, variants, fingerprints]
