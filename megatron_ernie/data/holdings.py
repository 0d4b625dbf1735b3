"""What a path in the config holds: texts, records of media, and prepared folders."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_ernie.data.cache import Report
from megatron_ernie.data.damage import Damage
from megatron_ernie.data.indexing.catalog import Catalog
from megatron_ernie.data.indexing.prepared import Prepared, find_prepared
from megatron_ernie.data.indexing.survey import DataFile
from megatron_ernie.data.reading import builtin
from megatron_ernie.data.reading.files import find_files
from megatron_ernie.data.reading.formats import RECORD_FORMATS, format_of
from megatron_ernie.sequence.shapes import Modality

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
        found: set[Modality] = {"text"} if any(file.survey.size for file in self.files) else set()
        return found.union(*(each.modalities for each in self.catalogs), *(each.modalities for each in self.prepared))

    @property
    def damage(self) -> Damage:
        return Damage.total([*(file.damage for file in self.files), *(each.damage for each in self.catalogs)])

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


def stage(progress: Progress | None, name: str) -> Report:
    return lambda share: progress(f"{name} data", share) if progress else None
