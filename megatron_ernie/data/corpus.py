"""The data that a config names. Nothing here imports torch before `Corpus.index`, so mistakes are reported at once."""

import heapq
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import islice
from math import lcm
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING

from megatron_ernie.data import builtin
from megatron_ernie.data.cache import VERSION, cache_folder
from megatron_ernie.data.draws import DRAWS, digest, text_draw
from megatron_ernie.data.files import Format, find_files, format_of
from megatron_ernie.data.index import Index, Indexer, bundle_files
from megatron_ernie.data.megatron import MegatronPair
from megatron_ernie.data.readers import read_documents
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.data.shard import Shard
from megatron_ernie.data.survey import DataFile, survey_files
from megatron_ernie.errors import UserError

if TYPE_CHECKING:
    from megatron_ernie.data.stream import IndexedCorpus
    from megatron_ernie.tokenizers.text import TextTokenizer

log = logging.getLogger(__name__)

Progress = Callable[[str, float], None]
"""Hears the name of the work in hand, and the share of it that is done."""

_FILES_TO_TRY = 16
_EXCERPT_CHARACTERS = 2**14


class Corpus:
    """Finds the files and tries the first few of each entry. The rest are checked by the first full pass."""

    def __init__(self, settings: DataSettings) -> None:
        self._settings = settings
        self._cache = cache_folder(settings.cache_dir)
        self._train = {source.path: self._find(source.path, "data.train") for source in settings.train}
        self._valid = {source.path: self._find(source.path, "data.valid") for source in settings.valid}
        self._surveyed: dict[Path, DataFile] = {}

        train, valid = distinct(self._train.values()), distinct(self._valid.values())
        self.needs_named_tokenizer = next((path for path in train + valid if format_of(path) is Format.MEGATRON), None)
        """The first Megatron file, if any. Its ids mean nothing to a tokenizer that is trained now."""
        if any(source.weight for source in settings.valid):
            log.warning("The weights in data.valid have no effect: validation counts every position once.")

    def sample_texts(self, max_characters: int, seed: int, progress: Progress | None = None) -> Iterator[str]:
        """A random sample of the training text, with each source at its weight. Long documents come in excerpts."""
        self._survey(progress)
        sources, random, cutoff = self._sources(), Random(seed), self._cutoff()
        whole = sum(share for _, share in sources.values())
        for files, share in sources.values():
            texts = (
                text
                for file in sorted(files, key=lambda file: file.survey.content)
                if file.survey.id_range is None
                for text in read_documents(file.path, self._settings.text_key)
                if not cutoff or text_draw(text) >= cutoff
            )
            yield from _sample(texts, max_characters * share // whole, random)

    def index(self, tokenizer: "TextTokenizer", progress: Progress | None = None) -> "IndexedCorpus":
        """Tokenizes whatever the cache does not hold yet."""
        from megatron_ernie.data.stream import IndexedCorpus, Source

        self._survey(progress)
        sources, cutoff = self._sources(), self._cutoff()
        groups = [bundle_files(files, cutoff) for files, _ in sources.values()]
        groups.append(bundle_files(self._files(self._valid.values()), DRAWS))
        variants = self._settings.dropout_variants if tokenizer.dropout else 1
        indexer = Indexer(self._cache / "indexes", tokenizer, self._settings.text_key, variants)
        indexes = iter(indexer.index([bundle for group in groups for bundle in group], stage(progress, "Indexing")))
        *train, valid = (list(islice(indexes, len(group))) for group in groups)

        shares = [share for _, share in sources.values()]
        held_out = {index.key: index.valid for group in train for index in group}
        return IndexedCorpus(
            sources=[Source(_variants(group), share) for group, share in zip(train, shares, strict=True)],
            valid=[*held_out.values(), *(index.valid for index in valid)],
            start_id=tokenizer.start_id,
            end_id=tokenizer.end_id,
            fingerprint=digest(VERSION, shares, [[index.key for index in group] for group in train]),
            valid_fingerprint=digest([index.key for index in valid]),
        )

    def _find(self, pattern: str, key: str) -> list[Path]:
        paths = files_named(pattern, key, self._cache, self._settings.text_key)
        for path in paths[:_FILES_TO_TRY]:
            if format_of(path) is Format.MEGATRON:
                MegatronPair(path)
            else:
                next(text for text in read_documents(path, self._settings.text_key) if not text.isspace())
        return paths

    def _survey(self, progress: Progress | None) -> None:
        if self._surveyed:
            return
        entries, text_key = self._train | self._valid, self._settings.text_key
        report, total = stage(progress, "Reading"), sum(map(len, entries.values()))
        files: list[DataFile] = []
        for pattern, paths in entries.items():
            record = self._cache / "surveys" / digest(str(Path(pattern).absolute()), text_key)
            files.extend(survey_files(paths, text_key, record, lambda done: report((len(files) + done) / total)))
        self._surveyed = {file.path: file for file in files}
        trained = {file.survey.content for file in self._files(self._train.values())}
        if both := next((file for file in self._files(self._valid.values()) if file.survey.content in trained), None):
            log.warning("%s is in both data.train and data.valid, so the validation loss will be too low.", both.path)

    def _files(self, entries: Iterable[list[Path]]) -> list[DataFile]:
        return [self._surveyed[path] for path in distinct(entries)]

    def _sources(self) -> dict[str, tuple[list[DataFile], int]]:
        """Each source's files and share. Without weights all files are one source, so each counts by its size."""
        entries = self._settings.train
        if entries[0].weight is None:
            return {"data.train": (self._files(self._train.values()), 1)}
        weights = dict.fromkeys(self._train, Fraction())
        for entry in entries:
            weights[entry.path] += Fraction(str(entry.weight))
        whole = sum(weights.values())
        scale = lcm(*((weight / whole).denominator for weight in weights.values())) / whole
        return {path: (self._files([self._train[path]]), int(weight * scale)) for path, weight in weights.items()}

    def _cutoff(self) -> int:
        """Training documents whose draw is below this are held out: `valid_fraction` of them, and at least one."""
        fraction = self._settings.valid_fraction
        if not fraction:
            return 0
        sources = self._sources()
        lowest = min(file.survey.draw_range[0] for files, _ in sources.values() for file in files)
        cutoff = max(int(fraction * DRAWS), lowest + 1)
        for name, (files, _) in sources.items():
            if all(file.survey.draw_range[1] < cutoff for file in files):
                raise UserError(
                    f"data.valid_fraction={fraction} holds out whole documents, and leaves none of {name} to train "
                    "on (a .txt file is one document). Add documents, lower it, or name data.valid instead."
                )
        return cutoff


def files_named(pattern: str, key: str, cache: Path, text_key: str) -> list[Path]:
    """The files that `pattern`, from the setting `key`, stands for. The built-in corpus is written to `cache`."""
    return builtin.builtin_files(pattern, cache, text_key) if pattern in builtin.NAMES else find_files(pattern, key)


def stage(progress: Progress | None, name: str) -> Callable[[float], None]:
    return lambda share: progress(f"{name} data", share) if progress else None


def distinct(entries: Iterable[list[Path]]) -> list[Path]:
    """The files of all the entries. One that several of them name counts once."""
    return list({path.resolve(): path for paths in entries for path in paths}.values())


def _variants(indexes: Sequence[Index]) -> list[list[Shard]]:
    """A source's shards for each dropout variant. A Megatron pair has the same shard in all."""
    variants = max(len(index.train) for index in indexes)
    return [[index.train[variant % len(index.train)] for index in indexes] for variant in range(variants)]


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
