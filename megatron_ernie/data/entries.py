"""The entries of `data.train` and `data.valid`: their files, the first pass over them, and what is held out."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple

from megatron_ernie.data.cache import cache_folder
from megatron_ernie.data.damage import Damage
from megatron_ernie.data.draws import DRAWS
from megatron_ernie.data.holdings import Found, Holdings, Progress, distinct, find, stage
from megatron_ernie.data.indexing.catalog import Catalog, open_catalogs
from megatron_ernie.data.indexing.prepared import Prepared
from megatron_ernie.data.indexing.survey import DataFile, survey_files
from megatron_ernie.data.reading.formats import Format, format_of
from megatron_ernie.data.reading.megatron import MegatronPair
from megatron_ernie.data.reading.readers import read_documents
from megatron_ernie.data.reading.records import read_records
from megatron_ernie.data.settings import DataSettings, Direction, SourceSettings
from megatron_ernie.errors import UserError

log = logging.getLogger(__name__)

_FILES_TO_TRY = 16


class Entry(NamedTuple):
    """Becomes a `Source`."""

    number: int
    path: str
    name: str | None
    weight: Fraction | None
    direction: Direction
    held: Holdings


class Entries:
    def __init__(self, settings: DataSettings) -> None:
        self._settings, self._cache = settings, cache_folder(settings.cache_dir)
        keys = {entry.path: f"data.{key}" for key in ("valid", "train") for entry in getattr(settings, key)}
        patterns = dict.fromkeys(entry.path for entry in (*settings.train, *settings.valid))
        self._found = {pattern: self._find(pattern, keys[pattern]) for pattern in patterns}
        self.texts = distinct(found.texts for found in self._found.values())
        folders = distinct(found.prepared for found in self._found.values())
        self.prepared = {folder.resolve(): Prepared(folder) for folder in folders}
        self._files: dict[Path, DataFile] | None = None
        self._catalogs: dict[tuple[Path, ...], list[Catalog]] = {}
        self._report = stage(None, "Reading")

    def survey(self, progress: Progress | None = None) -> dict[Path, DataFile]:
        """The first pass. It names the damaged records, and stops at too many of them."""
        if self._files is None:
            self._report, settings = stage(progress, "Reading"), self._settings
            lists = [found.texts for found in self._found.values()]
            self._files = survey_files(lists, settings.text_key, self._cache, self._report)
            for entry in (*self.train(), *self.valid()):
                entry.held.damage.check(entry.name or entry.path, settings.max_damaged)
            train, valid = self.everything(), self.everything(valid=True)
            train.damage.warn("data.train")
            valid.damage.warn("data.valid")
            _warn_of_overlap(train, valid)
        return self._files

    def train(self, apart: bool = False) -> list[Entry]:
        """Without weights or names all text is one source, and a file counts once, unless entries must stay `apart`."""
        settings = self._settings.train
        if not apart and not any(entry.weight or entry.name for entry in settings):
            return self._pooled(settings, "data.train")
        weights: dict[tuple[str, str | None, Direction], Fraction] = {}
        for entry in settings:
            key = entry.path, entry.name, entry.direction
            weights[key] = weights.get(key, 0) + Fraction(str(entry.weight or 0))
        return [
            Entry(number, path, name, weight or None, direction, self._hold(self._found[path]))
            for number, ((path, name, direction), weight) in enumerate(weights.items())
        ]

    def valid(self) -> list[Entry]:
        return self._pooled(self._settings.valid, "data.valid")

    def everything(self, valid: bool = False) -> Holdings:
        """All of `data.train`, or of `data.valid`."""
        entries = self.valid() if valid else self.train()
        files = {file.path.resolve(): file for entry in entries for file in entry.held.files}
        catalogs = dict.fromkeys(catalog for entry in entries for catalog in entry.held.catalogs)
        prepared = dict.fromkeys(folder for entry in entries for folder in entry.held.prepared)
        return Holdings(list(files.values()), list(catalogs), list(prepared))

    def cutoff(self) -> int:
        """Training documents whose draw is below this are held out: `valid_fraction` of them, and at least one."""
        fraction = self._settings.valid_fraction
        if not fraction:
            return 0
        entries = self.train()
        lowest = min(low for entry in entries for low, _ in entry.held.draw_ranges)
        cutoff = max(int(fraction * DRAWS), lowest + 1)
        for entry in entries:
            if all(high < cutoff for _, high in entry.held.draw_ranges):
                raise UserError(
                    f"data.valid_fraction={fraction} holds out whole documents, and leaves none of {entry.path} to "
                    "train on (a .txt file is one document). Add documents, lower it, or name data.valid instead."
                )
        return cutoff

    def _find(self, pattern: str, key: str) -> Found:
        """Reads a few files up to their first sound record, so that a wrong key or format is refused at once."""
        found = find(pattern, key, self._cache, self._settings.text_key)
        for path in found.texts[:_FILES_TO_TRY]:
            if format_of(path) is Format.MEGATRON:
                MegatronPair(path)
            else:
                texts = Damage().sift(path, partial(read_documents, path, self._settings.text_key))
                any(not text.isspace() for text in texts)
        for path in found.records[:_FILES_TO_TRY]:
            any(Damage().sift(path, partial(read_records, path)))
        return found

    def _pooled(self, settings: Sequence[SourceSettings], key: str) -> list[Entry]:
        """One entry for all files of text, then what else each has that no earlier one has in the same direction."""
        texts = Found(distinct(self._found[entry.path].texts for entry in settings), [], [])
        first = next((number for number, entry in enumerate(settings) if self._found[entry.path].texts), 0)
        entries = [Entry(first, key, None, None, "both", self._hold(texts))]
        seen: dict[Direction, set[Path]] = defaultdict(set)
        for number, entry in enumerate(settings):
            _, *kinds = self._found[entry.path]
            earlier = seen[entry.direction]
            records, prepared = ([path for path in paths if path.resolve() not in earlier] for paths in kinds)
            earlier.update(path.resolve() for path in (*records, *prepared))
            held = self._hold(Found([], records, prepared))
            entries.append(Entry(number, entry.path, None, None, entry.direction, held))
        return [entry for entry in entries if any(entry.held)]

    def _hold(self, found: Found) -> Holdings:
        files, records = self.survey(), tuple(found.records)
        if records not in self._catalogs:
            self._catalogs[records] = open_catalogs(records, self._cache, self._report)
        prepared = [self.prepared[folder.resolve()] for folder in found.prepared]
        return Holdings([files[path] for path in found.texts], self._catalogs[records], prepared)


def _warn_of_overlap(train: Holdings, valid: Holdings) -> None:
    contents = {*(file.survey.content for file in train.files), *(each.content for each in train.catalogs)}
    firsts = (each.record(0) for each in valid.catalogs if each.size and each.content in contents)
    both = [
        *(file.path for file in valid.files if file.survey.size and file.survey.content in contents),
        *(record.items[0].file.path if record.items else repr(record.parts[0])[:60] for record in firsts),
        *(each.folder for each in valid.prepared if each in train.prepared),
    ]
    if both:
        log.warning("%s is in both data.train and data.valid, so the validation loss will be too low.", both[0])
