"""One pass over each file, which finds its flaws before any long work begins and names it by its content."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_ernie.data.cache import locked, publishing, read_manifest, write_manifest
from megatron_ernie.data.draws import DRAWS, digest, draws, text_draw
from megatron_ernie.data.reading.decoding import reading
from megatron_ernie.data.reading.formats import Format, format_of
from megatron_ernie.data.reading.megatron import MegatronPair
from megatron_ernie.data.reading.readers import read_documents

# Some file systems keep times to 2 seconds, so a file this young could change again and keep its times.
SETTLING_SECONDS = 2.0


class Survey(NamedTuple):
    content: str
    """A digest of the documents. For text, it is the same in any format and however the file was saved."""
    size: int
    """In characters, or for a Megatron pair in tokens."""
    draw_range: tuple[int, int]
    """The least and greatest of the documents' draws. `data.valid_fraction` holds out those with low ones."""
    id_range: tuple[int, int] | None = None
    """The least and greatest token id of a Megatron pair."""


class DataFile(NamedTuple):
    path: Path
    survey: Survey


def survey_files(paths: Sequence[Path], text_key: str, record: Path, report: Callable[[float], None]) -> list[DataFile]:
    """Surveys the files, except those that the cache entry `record` knows and that are untouched since.

    `report` hears about how many of the files are done, fractions included.
    """
    files: list[DataFile] = []
    settled = {}
    with locked(record):
        known = read_manifest(record)
        for path in paths:
            stamp, age = _stamp(path, text_key)
            if stamp in known:
                survey = Survey(*known[stamp])
            elif format_of(path) is Format.MEGATRON:
                survey = _survey_megatron(MegatronPair(path))
            else:
                survey = _survey_text(path, text_key, lambda share: report(len(files) + share))
            if age > SETTLING_SECONDS:
                settled[stamp] = survey
            files.append(DataFile(path, survey))
            report(len(files))
        if settled.keys() != known.keys():
            with publishing(record) as draft:
                write_manifest(draft, settled)
    return files


def megatron_draws(content: str, starts: np.ndarray) -> np.ndarray:
    """The draws of the documents that begin at the tokens `starts` of a pair."""
    return draws(int(content[:16], 16), starts)


def _stamp(path: Path, text_key: str) -> tuple[str, float]:
    """What changes whenever the file does, and the seconds since it last did."""
    with reading(path):
        parts = [path, MegatronPair(path).bin] if format_of(path) is Format.MEGATRON else [path]
        stats = [part.stat() for part in parts]
    stamp = digest(str(path.absolute()), text_key, list(map(marks, stats)))
    return stamp, time.time() - max(stat.st_ctime for stat in stats)


def marks(stat: os.stat_result) -> tuple[int, int, int, int]:
    # Tools such as `cp -p` and `rsync` restore the modification time, but nothing can restore the change time.
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _survey_text(path: Path, text_key: str, report: Callable[[float], None]) -> Survey:
    tally, size = TextTally(), path.stat().st_size
    for number, text in enumerate(read_documents(path, text_key), 1):
        tally.add(text)
        if number % 4096 == 0:
            report(min(tally.survey().size / size, 1))
    return tally.survey()


class TextTally:
    """Makes the survey of a text file from its documents."""

    def __init__(self) -> None:
        self._content, self._size, self._lowest, self._highest = hashlib.sha256(), 0, DRAWS, 0

    def add(self, text: str) -> int:
        """Counts a document, and returns its draw."""
        draw = text_draw(text)
        self._content.update(draw.to_bytes(8))
        self._size += len(text)
        self._lowest, self._highest = min(self._lowest, draw), max(self._highest, draw)
        return draw

    def survey(self) -> Survey:
        return Survey(self._content.hexdigest(), self._size, (self._lowest, self._highest))


def _survey_megatron(pair: MegatronPair) -> Survey:
    hasher, size, extremes = hashlib.sha256(pair.dtype.str.encode()), 0, set()
    for starts, _ in pair.documents():
        hasher.update(starts.tobytes())
    for ids in pair.tokens():
        hasher.update(ids.data)
        size += len(ids)
        extremes |= {int(ids.min()), int(ids.max())}
    content = hasher.hexdigest()
    draw_range = _range(megatron_draws(content, starts) for starts, _ in pair.documents())
    return Survey(content, size, draw_range, (min(extremes), max(extremes)))


def _range(chunks: Iterable[np.ndarray]) -> tuple[int, int]:
    extremes = [int(extreme) for chunk in chunks if len(chunk) for extreme in (chunk.min(), chunk.max())]
    return min(extremes), max(extremes)
