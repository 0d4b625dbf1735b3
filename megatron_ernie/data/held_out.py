"""The texts and tasks that a model is evaluated on."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_ernie.data.cache import cache_folder
from megatron_ernie.data.corpus import Progress, distinct, files_named, stage
from megatron_ernie.data.draws import DRAWS, digest
from megatron_ernie.data.files import Format, format_of, map_file
from megatron_ernie.data.index import Indexer, bundle_files
from megatron_ernie.data.megatron import MegatronPair
from megatron_ernie.data.readers import read_documents
from megatron_ernie.data.shard import Shard
from megatron_ernie.data.survey import survey_files
from megatron_ernie.data.tasks import holds_tasks, read_tasks

if TYPE_CHECKING:
    from megatron_ernie.tokenizers.text import TextTokenizer


class HeldOut:
    """Making it reads every file, so that a flaw is reported before any model is loaded."""

    def __init__(
        self, patterns: Sequence[str], text_key: str, cache_dir: Path | None, progress: Progress | None = None
    ) -> None:
        self._text_key, self._cache, self._progress = text_key, cache_folder(cache_dir), progress
        paths = distinct(files_named(pattern, "--data", self._cache, text_key) for pattern in patterns)
        self.tasks = {path: list(read_tasks(path)) for path in paths if holds_tasks(path, text_key)}

        texts, report = [path for path in paths if path not in self.tasks], stage(progress, "Reading")
        record = self._cache / "surveys" / digest([str(path.absolute()) for path in texts], text_key)
        self.texts = survey_files(texts, text_key, record, lambda done: report(done / len(texts))) if texts else []

    def index(self, tokenizer: "TextTokenizer") -> list[Shard]:
        """The texts' tokens, exactly as a run has them when it names the same files in `data.valid`."""
        indexer = Indexer(self._cache / "indexes", tokenizer, self._text_key, variants=1)
        indexes = indexer.index(bundle_files(self.texts, DRAWS), stage(self._progress, "Indexing"))
        return [index.valid for index in indexes]

    def count_bytes(self, tokenizer: "TextTokenizer") -> int:
        """The size of the texts in UTF-8. That of a Megatron pair is the size of what its ids decode to."""
        size = 0
        for path, _ in self.texts:
            if format_of(path) is Format.MEGATRON:
                pair = MegatronPair(path)
                ids = map_file(pair.bin, pair.dtype.str)
                spans = (span for chunk in pair.documents() for span in zip(*chunk, strict=True))
                size += sum(len(tokenizer.decode(ids[start : start + length]).encode()) for start, length in spans)
            else:
                size += sum(len(text.encode()) for text in read_documents(path, self._text_key))
        return size
