"""Decontamination: finding the texts that quote a benchmark."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ernie.data.curation.letters import hash_runs, letters_of
from megatron_ernie.data.curation.pieces import Content, content_of
from megatron_ernie.data.curation.settings import DecontaminationSettings
from megatron_ernie.data.reading.formats import Format, format_of
from megatron_ernie.data.reading.lines import read_objects
from megatron_ernie.data.reading.readers import open_parquet, read_documents
from megatron_ernie.errors import UserError

log = logging.getLogger(__name__)

_KEY = "prepare.decontamination"
_QUESTIONS = ("prompt", "question", "problem")
_BEGINNING = -1
"""The owner of the first letters of a short item, which alone remove nothing."""
_ARRAYS = ("hashes", "owners", "sieve", "places")


def index_benchmarks(paths: Sequence[Path], text_key: str, settings: DecontaminationSettings, folder: Path) -> Content:
    """Write what `Benchmarks(folder)` reads."""
    places: list[str] = []
    hashes: list[np.ndarray] = []
    owners, lengths = [], set()
    for path in paths:
        known, passed_over = len(places), 0
        for where, question, others in _items(path, text_key):
            letters = letters_of(question)
            texts = letters, *map(letters_of, others)
            found = [block for text in texts for block in hash_runs(text, settings.overlap)]
            if settings.shortest <= len(letters) < settings.overlap:
                lengths.add(len(letters))
                found += hash_runs(letters, len(letters))
                hashes += hash_runs(letters[: settings.shortest], settings.shortest)
                owners.append(np.array([_BEGINNING], np.int32))
            passed_over += len(letters) < min(settings.shortest, settings.overlap)
            if found:
                hashes += found
                owners.append(np.full(sum(map(len, found)), len(places), np.int32))
                places.append(where)
        remedy = f"Lower {_KEY}.shortest to look for them."
        if len(places) == known:
            raise UserError(f"{_KEY}.benchmarks: no item of {path} has {settings.shortest} letters. {remedy}")
        if passed_over:
            log.warning("%s: %d items have under %d letters. %s", path, passed_over, settings.shortest, remedy)
    _save(folder, np.concatenate(hashes), np.concatenate(owners), places)
    return {"short_lengths": sorted(lengths)}


class Benchmarks:
    """The hash of every run of letters in the benchmarks, mapped from disk so that a node's workers share one copy."""

    def __init__(self, folder: Path, settings: DecontaminationSettings) -> None:
        self._settings = settings
        arrays = (np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in _ARRAYS)
        self._hashes, self._owners, self._sieve, self._places = arrays
        self._short_lengths = content_of(folder)["short_lengths"]

    def quoted_in(self, letters: np.ndarray) -> str | None:
        """The place of an item that the text quotes, if any."""
        lengths = [self._settings.overlap]
        # Short items come in many lengths, which are tried only on a text that holds the beginning of one.
        if self._short_lengths and next(self._matches(letters, self._settings.shortest), None) is not None:
            lengths += self._short_lengths
        owners = (owner for length in lengths for owner in self._matches(letters, length) if owner != _BEGINNING)
        return next((self._places[owner].decode(errors="replace") for owner in owners), None)

    def _matches(self, letters: np.ndarray, length: int) -> Iterator[int]:
        for hashes in hash_runs(letters, length):
            likely = hashes[self._sieve.take(_slots(hashes, len(self._sieve)))]
            rows = self._hashes.searchsorted(likely)
            yield from self._owners[rows[self._hashes.take(rows, mode="clip") == likely]].tolist()


def _save(folder: Path, hashes: np.ndarray, owners: np.ndarray, places: list[str]) -> None:
    order = np.lexsort((owners == _BEGINNING, hashes))
    # Most runs of a clean text miss this table, at far less cost than a search.
    sieve = np.zeros(2 ** min(len(hashes).bit_length() + 4, 30), bool)
    sieve[_slots(hashes, len(sieve))] = True
    arrays = hashes[order], owners[order], sieve, np.array([place.encode(errors="replace") for place in places])
    for name, array in zip(_ARRAYS, arrays, strict=True):
        np.save(folder / f"{name}.npy", array)


def _slots(hashes: np.ndarray, size: int) -> np.ndarray:
    return (hashes >> (65 - size.bit_length())).view(np.int64)


def _items(path: Path, text_key: str) -> Iterator[tuple[str, str, list[str]]]:
    """Each item's place, its text or question, and its other strings, such as a solution or choices."""
    for where, item in _objects(path, text_key):
        if isinstance(item.get(text_key), str):
            yield where, item[text_key], []
        elif strings := list(_strings(item)):
            named = (item[key] for key in _QUESTIONS if isinstance(item.get(key), str))
            question = next(named, max(strings, key=len))
            yield where, question, [text for text in strings if text != question]


def _objects(path: Path, text_key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    format = format_of(path)
    if format is Format.JSON_LINES:
        yield from read_objects(path, [text_key])
    elif format is Format.PARQUET:
        with open_parquet(path) as file:
            rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    elif format is Format.TEXT:
        yield from ((str(path), {text_key: text}) for text in read_documents(path, text_key))
    else:
        raise UserError(f"{_KEY}.benchmarks: {path} is not text. Name .jsonl, .jsonl.gz, .parquet or .txt files.")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
