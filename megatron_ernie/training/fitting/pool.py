"""Decoded media files by global sample number, for training tokenizers and the refiner."""

import hashlib
import logging
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import numpy as np

from megatron_ernie.data.draws import digest, draw, shuffled
from megatron_ernie.data.indexing.encoded import DECODING_THREADS
from megatron_ernie.errors import DamagedRecordError, UserError
from megatron_ernie.media.file import Header, MediaFile

log = logging.getLogger(__name__)

Data = TypeVar("Data", bound=np.ndarray | tuple[np.ndarray, ...])
File = tuple[MediaFile, Header]
Files = Sequence[File]

BATCHES_AHEAD = 2
DAMAGED_IN_A_ROW = 16
"""So many places of one file may fail before the rest are passed over, and so many files before the search ends."""
FINGERPRINTED_FILES, FINGERPRINTED_BYTES = 4096, 2**16


def arrays_of(data: np.ndarray | tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    return data if isinstance(data, tuple) else (data,)


class Pool(Generic[Data]):
    """An endless, seeded order of `files`: each once an epoch, and each epoch in the next of `variants` augmentations.

        pool = Pool(files, lambda file, header, variant: pixels_for(file, header, shape, variant), seed, variants=8)
        pool[1234]

    `decode` gives an array or a tuple of arrays, in any thread. Its variant is a 64-bit seed, or None if there are no
    variants. Results are kept until `cache_bytes` are full, so nobody may change them. A file that turns out to be
    damaged is named in a warning, and the next one takes its place. A failure of the storage is an error.
    """

    def __init__(
        self,
        files: Files,
        decode: Callable[[MediaFile, Header, int | None], Data],
        seed: int = 0,
        variants: int = 0,
        cache_bytes: int = 2**30,
    ) -> None:
        self.files, self.decode, self.seed, self.variants = files, decode, seed, variants
        # Nothing is evicted: an epoch touches every file once, so the newest entry is the last to be needed again.
        self._cache: dict[tuple[int, int], Data] = {}
        self._room, self._lock = cache_bytes, threading.Lock()
        self._damaged: set[MediaFile] = set()
        self._replaced: set[tuple[int, int]] = set()

    def __len__(self) -> int:
        """The samples of one epoch."""
        return len(self.files)

    def __getitem__(self, sample: int) -> Data:
        return self._load(*self._locate(sample))

    def batches(self, batches: Iterable[Sequence[int]]) -> Generator[list[Data], None, None]:
        """The items of each list of sample numbers. Those that are not cached are decoded ahead, in threads."""
        waiting: deque[list[Data | Future[Data]]] = deque()
        threads = ThreadPoolExecutor(min(DECODING_THREADS, os.cpu_count() or 1))

        def finish() -> list[Data]:
            return [each.result() if isinstance(each, Future) else each for each in waiting.popleft()]

        try:
            for samples in batches:
                keys = map(self._locate, samples)
                waiting.append(
                    [self._cache[key] if key in self._cache else threads.submit(self._load, *key) for key in keys]
                )
                if len(waiting) > BATCHES_AHEAD:
                    yield finish()
            while waiting:
                yield finish()
        finally:
            threads.shutdown(cancel_futures=True)

    def count_replaced(self, samples: Iterable[int]) -> int:
        """How many of the `samples`, which have been loaded, got another file than their own."""
        return sum(self._locate(sample) in self._replaced for sample in samples) if self._replaced else 0

    def fingerprint(self) -> str:
        """A hash of the number of files, and of the sizes and beginnings of all or of an even sample. Not of paths."""
        marks = []
        for index in range(0, len(self), len(self) // FINGERPRINTED_FILES + 1):
            file, _ = self.files[index]
            try:
                size = file.path.stat().st_size if file.size is None else file.size
                with file.path.open("rb") as opened:
                    opened.seek(file.offset)
                    marks.append((size, hashlib.sha256(opened.read(min(size, FINGERPRINTED_BYTES))).hexdigest()))
            except OSError as error:
                raise UserError(f"{file} cannot be read: {error.strerror}.") from error
        return digest(len(self), marks)

    def _locate(self, sample: int) -> tuple[int, int]:
        """The numbers of the file and of its variant."""
        epoch, place = divmod(sample, len(self))
        return shuffled(place, len(self), draw(self.seed, "pool", epoch)), epoch % max(self.variants, 1)

    def _load(self, first: int, variant: int) -> Data:
        failures = Counter[MediaFile]()  # A long recording has many places in a row.
        for index in (each % len(self) for each in range(first, first + len(self))):
            if failures[file := self.files[index][0]] == DAMAGED_IN_A_ROW:
                continue
            try:
                return self._decoded(index, variant)
            except DamagedRecordError as error:
                failure = error
                failures[file] += 1
                with self._lock:
                    self._replaced.add((first, variant))
                    if file not in self._damaged:
                        self._damaged.add(file)
                        log.warning("%s Another file takes its place.", error)
            if len(failures) == DAMAGED_IN_A_ROW:
                break
        raise UserError(f"{failure} No other file that was tried can be read either.") from failure

    def _decoded(self, index: int, variant: int) -> Data:
        if (data := self._cache.get((index, variant))) is None:
            file, header = self.files[index]
            data = self.decode(file, header, draw(self.seed, "variant", index, variant) if self.variants else None)
            size = sum(array.nbytes for array in arrays_of(data))
            with self._lock:
                if size <= self._room and (index, variant) not in self._cache:
                    self._cache[index, variant], self._room = data, self._room - size
        return data
