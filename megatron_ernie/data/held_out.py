"""The texts, media and tasks that a model is evaluated on."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_ernie.data.cache import cache_folder
from megatron_ernie.data.draws import DRAWS, digest
from megatron_ernie.data.entries import Entry
from megatron_ernie.data.holdings import Holdings, Indexing, Progress, distinct, find, stage
from megatron_ernie.data.indexing.catalog import Item, open_catalogs
from megatron_ernie.data.indexing.encoded import MediaEncoder
from megatron_ernie.data.indexing.prepared import Prepared, texts_in
from megatron_ernie.data.indexing.shard import Shard
from megatron_ernie.data.indexing.sources import source_paths
from megatron_ernie.data.indexing.survey import survey_files
from megatron_ernie.data.reading.files import map_file
from megatron_ernie.data.reading.formats import Format, format_of
from megatron_ernie.data.reading.megatron import MegatronPair
from megatron_ernie.data.reading.readers import read_documents
from megatron_ernie.data.reading.tasks import holds_tasks, read_tasks
from megatron_ernie.data.settings import DataSettings, Direction
from megatron_ernie.media.file import MediaFile

if TYPE_CHECKING:
    from megatron_ernie.data.streaming.stream import ValidStream
    from megatron_ernie.tokenizers.bundle import Tokenizers
    from megatron_ernie.tokenizers.text import TextTokenizer


class HeldOut:
    """Making it reads every file, so that a flaw is reported before any model is loaded."""

    def __init__(
        self,
        patterns: Sequence[str],
        text_key: str,
        cache_dir: Path | None,
        progress: Progress | None = None,
        direction: Direction = "both",
    ) -> None:
        self._text_key, self._direction, cache = text_key, direction, cache_folder(cache_dir)
        found = [find(pattern, "--data", cache, text_key) for pattern in source_paths(patterns, "--data")]
        texts, records = distinct(each.texts for each in found), distinct(each.records for each in found)
        self.tasks = {path: list(read_tasks(path)) for path in records if holds_tasks(path, text_key)}

        report = stage(progress, "Reading")
        record = cache / "surveys" / digest([str(path.absolute()) for path in texts], text_key)
        self.texts = survey_files(texts, text_key, record, lambda done: report(done / len(texts))) if texts else []
        catalogs = open_catalogs([path for path in records if path not in self.tasks], cache, report)
        self.prepared = list(map(Prepared, distinct(each.prepared for each in found)))
        self._held = Holdings(self.texts, catalogs, self.prepared)
        self.modalities = self._held.modalities
        """Of all but the tasks. Captions count as text."""
        self.is_plain_text = self.modalities == {"text"} and not any(each.has_chats for each in catalogs)
        self.is_plain_text &= not any("chat" in each.fingerprints for each in self.prepared)
        settings = DataSettings.model_validate({"train": patterns, "text_key": text_key})
        self._indexing = Indexing(settings, cache, progress)

    def index(self, tokenizer: "TextTokenizer") -> list[Shard]:
        """The tokens of the documents that are only text."""
        return [index.valid for index in self._indexing.text([(self._held, DRAWS)], tokenizer)[0]]

    def stream(self, tokenizers: "Tokenizers", seq_len: int, frame_window: int = 4) -> "ValidStream | None":
        """What a run validates on when it names the same files in `data.valid`. Tasks are no part of it."""
        from megatron_ernie.data.assemble import assemble

        entry = Entry(0, "--data", None, None, self._direction, self._held)
        indexed = assemble(lambda _: [], [entry], 0, self._indexing, MediaEncoder(tokenizers), frame_window)
        return indexed.valid_stream(seq_len, 0)

    def transcripts(self) -> list[tuple[MediaFile, str]]:
        """Each sound that has a caption, in an order of which any prefix is a fair sample. Prepared data has none."""
        pairs = (record.parts for catalog in self._held.catalogs for record in catalog.records() if record.paired)
        sounds = [
            (item.draw, text, item.file)
            for item, text in pairs
            if isinstance(item, Item) and isinstance(text, str) and text and item.header.modality == "audio"
        ]
        return [(file, text) for _, text, file in sorted(sounds, key=lambda sound: sound[:2])]

    def count_bytes(self, tokenizer: "TextTokenizer") -> int:
        """The size of the texts in UTF-8. That of stored ids is the size of what they decode to."""
        (prepared,) = self._indexing.text([(Holdings(prepared=self.prepared), DRAWS)], tokenizer)
        size = sum(len(text.encode()) for index in prepared for text in texts_in(index.valid, tokenizer))
        for path, _ in self.texts:
            if format_of(path) is Format.MEGATRON:
                pair = MegatronPair(path)
                ids = map_file(pair.bin, pair.dtype.str)
                spans = (span for chunk in pair.documents() for span in zip(*chunk, strict=True))
                size += sum(len(tokenizer.decode(ids[start : start + length]).encode()) for start, length in spans)
            else:
                size += sum(len(text.encode()) for text in read_documents(path, self._text_key))
        return size
