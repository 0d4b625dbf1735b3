"""The entries of `data.train` and `data.valid` after the first pass: what each holds, and what is held out."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from megatron_ernie.data.cache import Report, cache_folder
from megatron_ernie.data.draws import DRAWS
from megatron_ernie.data.holdings import Found, Holdings
from megatron_ernie.data.indexing.catalog import Catalog, open_catalogs
from megatron_ernie.data.indexing.prepared import Prepared
from megatron_ernie.data.indexing.survey import survey_files
from megatron_ernie.data.reading.links import distinct, identity
from megatron_ernie.data.settings import DataSettings, Direction, SourceSettings
from megatron_ernie.errors import UserError

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    """Becomes a `Source`."""

    number: int
    path: str
    name: str | None
    weight: Fraction | None
    direction: Direction
    held: Holdings


class Entries:
    """Making it is the first pass, which names the damaged records and refuses too many of them.

    `found` has what each entry's path stands for, and `prepared` the folders among that by their real paths.
    """

    def __init__(
        self,
        settings: DataSettings,
        found: Mapping[str, Found],
        prepared: Mapping[Path, Prepared],
        report: Report,
        valid_key: str = "data.valid",
    ) -> None:
        self._settings, self._found, self._prepared, self._report = settings, found, prepared, report
        self._cache = cache_folder(settings.cache_dir)
        self._files = survey_files([each.texts for each in found.values()], settings.text_key, self._cache, report)
        self._catalogs: dict[tuple[Path, ...], list[Catalog]] = {}
        is_plain = not any(entry.weight or entry.name for entry in settings.train)
        self.train = self._pooled(settings.train, "data.train") if is_plain else self.apart()
        """Without weights or names all text is one source, and a file counts once."""
        self.valid = self._pooled(settings.valid, valid_key)
        for entry in (*self.train, *self.valid):
            entry.held.damage.check(entry.name or entry.path, settings.max_damaged)
        self.all_train, self.all_valid = _union(self.train), _union(self.valid)
        self.all_train.damage.warn("data.train")
        self.all_valid.damage.warn(valid_key)
        _warn_of_overlap(self.all_train, self.all_valid)

    def apart(self) -> list[Entry]:
        """Those of `data.train`, each with its own text. One that is listed twice has the sum of its weights."""
        weights: dict[tuple[str, str | None, Direction], Fraction] = {}
        for entry in self._settings.train:
            key = entry.path, entry.name, entry.direction
            weights[key] = weights.get(key, 0) + Fraction(str(entry.weight or 0))
        return [
            Entry(number, path, name, weight or None, direction, self._hold(self._found[path]))
            for number, ((path, name, direction), weight) in enumerate(weights.items())
        ]

    @cached_property
    def cutoff(self) -> int:
        """Training documents whose draw is below this are held out: `valid_fraction` of them, and at least one."""
        fraction = self._settings.valid_fraction
        if not fraction:
            return 0
        lowest = min(low for low, _ in self.all_train.draw_ranges)
        cutoff = max(int(fraction * DRAWS), lowest + 1)
        for entry in self.train:
            if all(high < cutoff for _, high in entry.held.draw_ranges):
                raise UserError(
                    f"data.valid_fraction={fraction} holds out whole documents, and leaves none of {entry.path} to "
                    "train on (a .txt file is one document). Add documents, lower it, or name data.valid instead."
                )
        return cutoff

    def _pooled(self, settings: Sequence[SourceSettings], key: str) -> list[Entry]:
        """One entry for all files of text, then what else each has that no earlier one has in the same direction."""
        texts = Found(distinct(self._found[entry.path].texts for entry in settings), [], [])
        first = next((number for number, entry in enumerate(settings) if self._found[entry.path].texts), 0)
        entries = [Entry(first, key, None, None, "both", self._hold(texts))]
        seen: dict[Direction, set[Path]] = defaultdict(set)
        for number, entry in enumerate(settings):
            _, *kinds = self._found[entry.path]
            earlier = seen[entry.direction]
            records, prepared = ([path for path in paths if identity(path) not in earlier] for paths in kinds)
            earlier.update(map(identity, (*records, *prepared)))
            held = self._hold(Found([], records, prepared))
            entries.append(Entry(number, entry.path, None, None, entry.direction, held))
        return [entry for entry in entries if any(entry.held)]

    def _hold(self, found: Found) -> Holdings:
        records = tuple(found.records)
        if records not in self._catalogs:
            self._catalogs[records] = open_catalogs(records, self._cache, self._report)
        prepared = [self._prepared[folder.resolve()] for folder in found.prepared]
        return Holdings([self._files[path] for path in found.texts], self._catalogs[records], prepared)


def _union(entries: Sequence[Entry]) -> Holdings:
    if len(entries) == 1:
        return entries[0].held
    files = {identity(file.path): file for entry in entries for file in entry.held.files}
    catalogs = dict.fromkeys(catalog for entry in entries for catalog in entry.held.catalogs)
    prepared = dict.fromkeys(folder for entry in entries for folder in entry.held.prepared)
    return Holdings(list(files.values()), list(catalogs), list(prepared))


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
