"""The first pass over text, which finds its flaws before any long work begins and names each file by its content."""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_ernie.data.cache import Advance, Job, Manifest, Report, provide
from megatron_ernie.data.damage import Damage
from megatron_ernie.data.draws import DRAWS, digest, draws, text_draw
from megatron_ernie.data.indexing.stamps import stamp_groups
from megatron_ernie.data.reading.formats import Format, format_of
from megatron_ernie.data.reading.megatron import MegatronPair
from megatron_ernie.data.reading.readers import read_documents

_REPORTED_CHARACTERS = 2**22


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
    damage: Damage


class TextTally:
    """Makes the survey of some documents."""

    def __init__(self) -> None:
        self._content, self.size, self._lowest, self._highest = hashlib.sha256(), 0, DRAWS, 0

    def add(self, text: str) -> int:
        """Counts a document, and returns its draw."""
        draw = text_draw(text)
        self._content.update(draw.to_bytes(8))
        self.size += len(text)
        self._lowest, self._highest = min(self._lowest, draw), max(self._highest, draw)
        return draw

    def survey(self) -> Survey:
        return Survey(self._content.hexdigest(), self.size, (self._lowest, self._highest))


def survey_files(lists: Sequence[Sequence[Path]], text_key: str, cache: Path, report: Report) -> dict[Path, DataFile]:
    """All files of the lists. Only those are read that the cache does not know, or that were touched since."""
    groups = [group for paths in lists for group in stamp_groups(paths, _files_behind)]
    jobs = [
        Job(cache / "surveys" / digest(stamp, text_key), size, partial(_fill, paths, text_key))
        for paths, stamp, size in groups
    ]
    return {
        path: DataFile(path, Survey(*survey), Damage(**damage))
        for group, folder in zip(groups, provide(jobs, report), strict=True)
        for path, (survey, damage) in zip(group.paths, folder.manifest["files"], strict=True)
    }


def megatron_draws(content: str, starts: np.ndarray) -> np.ndarray:
    """The draws of the documents that begin at the tokens `starts` of a pair."""
    return draws(int(content[:16], 16), starts)


def _files_behind(path: Path) -> list[Path]:
    return [path, MegatronPair(path).bin] if path.suffix.lower() == ".idx" else [path]


def _fill(paths: Sequence[Path], text_key: str, _: Path, advance: Advance) -> Manifest:
    files = []
    for path in paths:
        damage = Damage()
        if format_of(path) is Format.MEGATRON:
            survey = _survey_megatron(MegatronPair(path), damage, advance)
        else:
            survey = _survey_text(path, text_key, damage, advance)
        files.append((survey, vars(damage)))
    return {"files": files}


def _survey_text(path: Path, text_key: str, damage: Damage, advance: Advance) -> Survey:
    tally, size, reported = TextTally(), path.stat().st_size, 0
    for text in damage.sift(path, partial(read_documents, path, text_key)):
        tally.add(text)
        if min(tally.size, size) >= reported + _REPORTED_CHARACTERS:
            reported += _REPORTED_CHARACTERS
            advance(_REPORTED_CHARACTERS)
    advance(size - reported)
    return tally.survey()


def _survey_megatron(pair: MegatronPair, damage: Damage, advance: Advance) -> Survey:
    hasher, size, ids, own = hashlib.sha256(pair.dtype.str.encode()), 0, [], []
    for starts, _ in pair.documents():
        hasher.update(starts.tobytes())
        damage.sound += len(starts)
    for chunk in pair.tokens():
        hasher.update(chunk.data)
        size += len(chunk)
        ids += _extremes(chunk)
        advance(chunk.nbytes)
    for starts, _ in pair.documents():
        own += _extremes(megatron_draws(hasher.hexdigest(), starts))
    return Survey(hasher.hexdigest(), size, (min(own), max(own)), (min(ids), max(ids)))


def _extremes(values: np.ndarray) -> list[int]:
    return [int(values.min()), int(values.max())] if len(values) else []
