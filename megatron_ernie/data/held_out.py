"""The texts, media and tasks that a model is evaluated on."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_ernie.data.cache import cache_folder
from megatron_ernie.data.damage import check_stream
from megatron_ernie.data.draws import DRAWS
from megatron_ernie.data.entries import Entries
from megatron_ernie.data.holdings import Found, Progress, find, stage
from megatron_ernie.data.indexing.catalog import Item
from megatron_ernie.data.indexing.encoded import MediaEncoder
from megatron_ernie.data.indexing.prepared import Prepared
from megatron_ernie.data.indexing.sources import source_paths
from megatron_ernie.data.indexing.text import TextIndexer
from megatron_ernie.data.reading.links import distinct
from megatron_ernie.data.reading.readers import read_documents
from megatron_ernie.data.reading.tasks import holds_tasks, read_tasks
from megatron_ernie.data.settings import MAX_DAMAGED, DataSettings, Direction, SourceSettings
from megatron_ernie.errors import ignore, skipping
from megatron_ernie.media.file import MediaFile

if TYPE_CHECKING:
    from megatron_ernie.data.streaming.stream import ValidStream
    from megatron_ernie.sequence.batch import Batch
    from megatron_ernie.tokenizers.bundle import Tokenizers
    from megatron_ernie.tokenizers.text import TextTokenizer

_KEY = "--data"


class HeldOut:
    """Making it reads every file, so that a flaw is reported before any model is loaded."""

    def __init__(
        self,
        patterns: Sequence[str],
        text_key: str,
        cache_dir: Path | None,
        progress: Progress | None = None,
        direction: Direction = "both",
        max_damaged: float = MAX_DAMAGED,
    ) -> None:
        found = [find(path, _KEY, cache_folder(cache_dir), text_key) for path in source_paths(patterns, _KEY)]
        texts, records, folders = map(distinct, zip(*found, strict=True))
        self.tasks = {path: list(read_tasks(path)) for path in records if holds_tasks(path, text_key)}
        # The rest is the one entry of data.valid, in a corpus that has nothing to train on.
        rest = Found(texts, [path for path in records if path not in self.tasks], folders)
        entry = SourceSettings(path=_KEY, direction=direction)
        self._settings = DataSettings.model_construct(
            train=(), valid=(entry,), text_key=text_key, cache_dir=cache_dir, max_damaged=max_damaged
        )
        prepared, self._progress = {folder.resolve(): Prepared(folder) for folder in folders}, progress
        self._entries = Entries(self._settings, {_KEY: rest}, prepared, stage(progress, "Reading"), _KEY)
        self._held = held = self._entries.all_valid
        self.damaged = held.damage.damaged
        """The records that were skipped so far."""
        self.modalities = held.modalities
        """Of all but the tasks. Captions count as text."""
        self.is_plain_text = self.modalities == {"text"} and not any(each.has_chats for each in held.catalogs)
        self.is_plain_text &= not any("chat" in each.fingerprints for each in held.prepared)

    def stream(self, tokenizers: "Tokenizers", seq_len: int, frame_window: int = 4) -> "ValidStream | None":
        """What a run validates on when it names the same files in `data.valid`. Tasks are no part of it."""
        from megatron_ernie.data.assemble import Assembler

        assembler = Assembler(self._settings, MediaEncoder(tokenizers), frame_window, self._progress)
        return assembler.assemble(self._entries).valid_stream(seq_len, 0)

    def counting(self, batches: Iterable["Batch"]) -> Iterator["Batch"]:
        """The batches of its stream, up to where too many of their records prove damaged."""
        records = damaged = 0
        for batch in batches:
            if batch.tally:
                records, damaged = records + batch.tally.records, damaged + batch.tally.damaged
                self.damaged += batch.tally.damaged
                check_stream(_KEY, records, damaged, self._settings.max_damaged)
            yield batch

    def transcripts(self, limit: int | None = None) -> list[tuple[MediaFile, str]]:
        """A fair sample of the sounds that have a caption and can be decoded. Prepared data has none."""
        pairs = (record.parts for catalog in self._held.catalogs for record in catalog.records() if record.paired)
        sounds = [
            (item, text)
            for item, text in pairs
            if isinstance(item, Item) and isinstance(text, str) and text and item.header.modality == "audio"
        ]
        sounds.sort(key=lambda sound: (sound[0].draw, sound[1]))
        return list(islice(((item.file, text) for item, text in sounds if _decodes(item)), limit))

    def text_size(self, tokenizer: "TextTokenizer") -> tuple[int, int]:
        """The positions of the texts, and their bytes in UTF-8. Those of stored ids are of what they decode to."""
        raw = [file for file in self._held.files if not file.survey.id_range]
        pairs = [file for file in self._held.files if file.survey.id_range]
        indexer, report = TextIndexer(tokenizer, self._settings), stage(self._progress, "Indexing")
        tokenized, stored = indexer.index([(raw, [], DRAWS), (pairs, self._held.prepared, DRAWS)], report)
        texts = chain(
            (text for file in raw for text in read_documents(file.path, self._settings.text_key, ignore)),
            (tokenizer.decode(ids) for index in stored for ids in index.valid.ids()),
        )
        return sum(index.valid.positions for index in (*tokenized, *stored)), sum(len(text.encode()) for text in texts)


def _decodes(sound: Item) -> bool:
    """The loss, which comes first, names those that do not."""
    from megatron_ernie.media.sound import read_sound

    with skipping(ignore):
        return read_sound(sound.file, sound.header) is not None
    return False
