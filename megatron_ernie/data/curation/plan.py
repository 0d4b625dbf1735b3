"""What there is to do: the input's spans, the chunks in which workers take them, and the folders that they go to."""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from megatron_ernie.data.cache import cache_folder
from megatron_ernie.data.curation.settings import PrepareConfig
from megatron_ernie.data.curation.spans import Span, cut, group_by_size
from megatron_ernie.data.draws import digest
from megatron_ernie.data.holdings import Found, find
from megatron_ernie.data.indexing.sources import source_paths
from megatron_ernie.data.reading.decoding import reading
from megatron_ernie.data.reading.files import find_files
from megatron_ernie.data.reading.formats import RECORD_FORMATS, Format, format_of
from megatron_ernie.data.reading.links import distinct, identity
from megatron_ernie.data.reading.records import files_behind
from megatron_ernie.data.settings import SourceSettings
from megatron_ernie.errors import UserError
from megatron_ernie.files import user_path

MOST_SPANS = 2**24


class Input(NamedTuple):
    whole: Span
    stamp: str
    """Changes with the size or the time of any file behind it."""


class Part(NamedTuple):
    """A prepared folder to write."""

    folder: str
    """Within `prepare.out`, or empty for that itself."""
    files: tuple[Path, ...]


class Inputs:
    """The files that a config names, in its order, and how they are divided among prepared folders."""

    def __init__(self, config: PrepareConfig) -> None:
        data = config.data
        found = [_find(entry.path, config) for entry in data.train]
        # Each file goes by one name, however many entries lead to it.
        names = {identity(path): path for each in reversed(found) for path in (*each.texts, *each.records)}
        found = [Found(*([names[identity(path)] for path in paths] for paths in each)) for each in found]
        self.files = {
            path: _describe(path, config.data.text_key) for each in found for path in (*each.texts, *each.records)
        }
        patterns = config.prepare.decontamination.benchmarks
        benchmarks = distinct(find_files(pattern, "prepare.decontamination.benchmarks") for pattern in patterns)
        self.benchmarks = {path: _describe(path) for path in benchmarks}
        self.parts, self.sources = _divide(data.train, found)


@dataclass(frozen=True)
class Plan:
    spans: list[Span]
    """In the order of the config, which decides which copy is the first."""
    chunks: list[range]
    """Numbers of spans."""
    names: list[str]
    """Of each chunk. A name changes with whatever the chunk's scan depends on."""
    chunk_bytes: int

    def chunk_of(self, span: int) -> int:
        return bisect_right(self.chunks, span, key=lambda chunk: chunk.start) - 1


def make_plan(inputs: Inputs, config: PrepareConfig, listings: Path) -> Plan:
    """It follows from the config and the files alone, and so not from the number of workers."""
    total, prepare = sum(each.whole.size for each in inputs.files.values()), config.prepare
    most = prepare.chunk_bytes or 2 ** min(max(total.bit_length() - 8, 22), 30)
    spans: list[Span] = []
    for number, file in enumerate(inputs.files.values()):
        spans += cut(file.whole, config.data.text_key, most, listings / f"listing-{number}")
    if len(spans) > MOST_SPANS:
        raise UserError(
            f"data.train has over {MOST_SPANS:,} files or chunks. Join files, or raise prepare.chunk_bytes."
        )
    groups = group_by_size(range(len(spans)), lambda number: spans[number].size, most)
    chunks = [range(group[0], group[-1] + 1) for group in groups]
    steps = prepare.model_dump(mode="json", include={"heuristics", "media_size", "decontamination", "duplicates"})
    rules = digest(steps, config.data.text_key, [each.stamp for each in inputs.benchmarks.values()])
    marks = [(inputs.files[span.path].stamp, str(span.within)) for span in spans]
    return Plan(spans, chunks, [digest(rules, marks[chunk.start : chunk.stop]) for chunk in chunks], most)


def _find(pattern: str, config: PrepareConfig) -> Found:
    out = config.prepare.out
    if out.resolve().is_relative_to(user_path(pattern).resolve()):
        raise UserError(f"prepare.out={out} lies in {pattern}, and would be read as data. Choose a folder outside it.")
    first, *_ = source_paths([pattern], "data.train")
    found = find(first, "data.train", cache_folder(config.data.cache_dir), config.data.text_key)
    if ids := [*found.prepared, *(path for path in found.texts if format_of(path) is Format.MEGATRON)]:
        raise UserError(
            f"data.train: {ids[0]} is tokenized already. Train on it as it is, or name the files it came from."
        )
    return found


def _describe(path: Path, text_key: str | None = None) -> Input:
    format, size, hasher = format_of(path, text_key), 0, hashlib.sha256()
    assert format
    with reading(path):
        for file in files_behind(path) if format in RECORD_FORMATS else [path]:
            stat = file.stat()
            hasher.update(repr((str(file), stat.st_size, stat.st_mtime_ns)).encode())
            size += stat.st_size
    return Input(Span(path, format, size), hasher.hexdigest()[:32])


def _divide(entries: Sequence[SourceSettings], found: Sequence[Found]) -> tuple[list[Part], list[SourceSettings]]:
    """The folders, and entries that name them so as to make the same sources as `entries` do, with the same numbers."""
    is_pooled = not any(entry.weight or entry.name for entry in entries)
    folders: dict[tuple[Path, ...], str] = {}
    sources: list[SourceSettings] = []
    seen = set()
    first = next((number for number, each in enumerate(found) if each.texts), 0)
    for number, (entry, (texts, records, _)) in enumerate(zip(entries, found, strict=True)):
        if is_pooled:
            texts = distinct(each.texts for each in found) if number == first else []
            records = [path for path in records if (path, entry.direction) not in seen]
            seen |= {(path, entry.direction) for path in records}
        if not texts and not records:
            sources.append(sources[0])  # It counts once, and keeps the later entries' numbers, which seed them.
            continue
        label = "text" if is_pooled and texts and not records else entry.name or Path(entry.path).name.partition(".")[0]
        folder = folders.setdefault(
            (*texts, *records), f"{number}-{re.sub(r'[^A-Za-z0-9]+', '-', label)[:40]}".strip("-")
        )
        # A stage's weights may call an entry by its path, which is about to change.
        name = entry.name or (None if is_pooled else entry.path)
        sources.append(entry.model_copy(update={"path": folder, "name": name}))
    if is_pooled and set(sources) == {SourceSettings(path=sources[0].path)}:
        return [Part("", files) for files in folders], []
    return [Part(folder, files) for files, folder in folders.items()], sources
