"""What is really in data files, found by reading and decoding all of them as training would."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ernie.data.cache import cache_folder
from megatron_ernie.data.indexing.prepared import Prepared, find_prepared
from megatron_ernie.data.indexing.sources import source_paths
from megatron_ernie.data.reading import builtin
from megatron_ernie.data.reading.files import list_files
from megatron_ernie.data.reading.formats import RECORD_FORMATS, Format, format_of
from megatron_ernie.data.reading.megatron import MegatronPair
from megatron_ernie.data.reading.readers import read_documents
from megatron_ernie.data.reading.records import Record, read_records
from megatron_ernie.errors import UserError
from megatron_ernie.media.file import MediaFile
from megatron_ernie.media.pixels import read_shots
from megatron_ernie.media.probe import probe
from megatron_ernie.media.sound import stream_sound
from megatron_ernie.media.view import View
from megatron_ernie.sequence.shapes import SAMPLE_RATE

Finding = dict[str, Any]
Complain = Callable[[UserError], None]

_THREADS = min(os.cpu_count() or 1, 8)
"""A picture at the limit takes a gigabyte while it is decoded."""
_SIDE = 128
"""A picture's mean is taken at this size, at most."""


def inspect_files(pattern: str, text_key: str, complain: Complain) -> Iterator[Finding]:
    """One finding for each usable file that `pattern` names. `complain` hears of every flaw."""
    with _carrying_on(complain):
        if prepared := [folder for each in source_paths([pattern], "PATH") for folder in find_prepared(each)]:
            for folder in prepared:
                with _carrying_on(complain):
                    yield {"path": str(folder), "format": "prepared"} | Prepared(folder).count()
            return
        is_builtin = pattern in builtin.NAMES
        for path in (
            builtin.builtin_files(pattern, cache_folder(None), text_key) if is_builtin else list_files(pattern, "PATH")
        ):
            with _carrying_on(complain):
                yield from _inspect(path, text_key, complain)


def _inspect(path: Path, text_key: str, complain: Complain) -> Iterator[Finding]:
    format = format_of(path, text_key)
    assert format is not None
    if format is Format.MEDIA:
        for record, (finding,) in _decoded(path, complain):
            file, *caption = record.parts
            about = {"caption": next(iter(caption), None), "speaker": record.speaker}
            yield {"path": str(file), "documents": 1} | finding | about
        return
    if format in RECORD_FORMATS:
        counts = _count_records(path, complain)
    elif format is Format.MEGATRON:
        counts = {"documents": sum(len(starts) for starts, _ in MegatronPair(path).documents())}
    else:
        counts = {"documents": sum(1 for _ in read_documents(path, text_key, complain))}
    yield {"path": str(path), "format": format.value} | counts


def _count_records(path: Path, complain: Complain) -> dict[str, int]:
    """The records that can be used, and the media in them."""
    counts = dict.fromkeys(("documents", "image", "video", "audio", "uncaptioned"), 0)
    for record, findings in _decoded(path, complain):
        for name in "documents", *(finding["format"] for finding in findings):
            counts[name] += 1
        counts["uncaptioned"] += record.paired and len(record.parts) == 1
    return counts


def _decoded(path: Path, complain: Complain) -> Iterator[tuple[Record, list[Finding]]]:
    """The records that can be used, in order, with a finding for each of their files. All cores decode."""

    def decode(files: list[MediaFile]) -> list[Finding]:
        return [_decode_whole(file) for file in files]

    records = read_records(path, complain)
    with ThreadPoolExecutor(_THREADS) as pool:
        while batch := list(islice(records, 8 * _THREADS)):
            media = ([part for part in record.parts if isinstance(part, MediaFile)] for record in batch)
            works = [pool.submit(decode, files) if files else None for files in media]
            for record, work in zip(batch, works, strict=True):
                with _carrying_on(complain):
                    yield record, work.result() if work else []


def _decode_whole(file: MediaFile) -> Finding:
    """The mean is that of all red, green and blue values, or of the samples' magnitudes."""
    header = probe(file)
    finding: Finding = {"format": header.modality, "width": None, "height": None, "frames": None}
    if header.modality == "audio":
        total, samples = np.sum([(np.abs(chunk).sum(), len(chunk)) for chunk in stream_sound(file, header)], axis=0)
        return finding | {"seconds": round(samples / SAMPLE_RATE, 4), "mean": round(total / samples, 4)}
    size = min(header.width, _SIDE), min(header.height, _SIDE)
    view = View((0, 0, 1, 1), size, min(1, 2 * max(size[0] / header.width, size[1] / header.height)))
    means = [np.asarray(shot.render()).mean() / 255 for shot in read_shots(file, header, view)]
    finding |= {"width": header.width, "height": header.height, "frames": len(means)}
    return finding | {"seconds": round(header.seconds, 4), "mean": round(float(np.mean(means)), 4)}


@contextmanager
def _carrying_on(complain: Complain) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        complain(error)
