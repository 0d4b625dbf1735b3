"""Encoded media: read from prepared shards, or decoded and encoded when a batch needs them."""

import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from megatron_ernie.data.indexing.catalog import Item, file_draw
from megatron_ernie.data.indexing.media import (
    ENCODED,
    MediaShard,
    encoded_form,
    tokenizer_kind,
    values_of,
    variant_seeds,
)
from megatron_ernie.errors import DamagedRecordError, UserError

if TYPE_CHECKING:
    from megatron_ernie.sequence.shapes import MediaKind
    from megatron_ernie.tokenizers.bundle import Tokenizers
    from megatron_ernie.tokenizers.encoder import Encoder

log = logging.getLogger(__name__)

Encoders = Mapping["MediaKind", "Encoder"]

DECODING_THREADS = 8
_ENTRY_BYTES = 400
"""About what Python spends on keeping an array, which is more than a spoken word's codes take."""


class Wanted(NamedTuple):
    """One variant of one file."""

    shard: MediaShard
    part: np.void
    variant: int

    @property
    def key(self) -> tuple[int, int, int]:
        return int(self.part["item"]), int(self.part["speaker"]), self.variant

    def file(self) -> tuple[Item, np.void, int]:
        """As `MediaEncoder.encode` takes it. A prepared shard has none."""
        assert self.shard.catalog
        items = self.shard.catalog.record(int(self.part["record"])).items
        return next(item for item in items if item.draw == self.key[0]), self.part, self.variant


class MediaEncoder:
    """Files in, arrays out. `encoders` stand in for the local tokenizers."""

    def __init__(self, tokenizers: "Tokenizers", encoders: Encoders | None = None, mirror: bool = False) -> None:
        self.tokenizers, self._mirror = tokenizers, mirror
        self._encoders: dict[MediaKind, Encoder] = {**tokenizers.media(), **(encoders or {})}
        for kind, local in tokenizers.media().items():
            if self._encoders[kind] is not local and self._encoders[kind].fingerprint() != local.fingerprint():
                raise UserError(f"the {kind} service has another tokenizer than this run. Serve the run's own.")

    def encode(self, files: Sequence[tuple[Item, np.void, int]]) -> list[np.ndarray | None]:
        """For each file, its row in the index and a variant. A damaged one gives None. Each encoder is called once."""
        with ThreadPoolExecutor(min(DECODING_THREADS, os.cpu_count() or 1)) as pool:
            decoded = {number: each for number, each in enumerate(pool.map(self._decode, files)) if each is not None}
        results: list[np.ndarray | None] = [None] * len(files)
        for kind, encoder in self._encoders.items():
            if numbers := [number for number in decoded if tokenizer_kind(files[number][1]["kind"]) == kind]:
                for number, array in zip(numbers, encoder.encode([decoded[each] for each in numbers]), strict=True):
                    results[number] = self._conform(array, *files[number])
        return results

    def _decode(self, wanted: tuple[Item, np.void, int]) -> np.ndarray | None:
        from megatron_ernie.media.pixels import pixels_for
        from megatron_ernie.media.sound import read_sound

        item, part, variant = wanted
        seed = variant_seeds(item, int(part["speaker"]), variant + 1)[variant]
        try:
            if item.header.modality == "audio":
                return read_sound(item.file, item.header, seed)
            assert self.tokenizers.vision
            flip = self._mirror and item.header.modality == "image"
            return pixels_for(item.file, item.header, self.tokenizers.vision.shape, seed, flip)
        except DamagedRecordError as error:
            _give_up(item, error)
            return None

    def _conform(self, array: np.ndarray, item: Item, part: np.void, variant: int) -> np.ndarray | None:
        shape, dtype = encoded_form(part, variant, self.tokenizers)
        if array.shape != shape:
            _give_up(item, item.file.damaged("it holds more or less than its header says"))
            return None
        # Always a copy: a view would keep all that was encoded with it in memory.
        return np.array(array, dtype, order="C")


def _give_up(item: Item, error: DamagedRecordError) -> None:
    """Only what follows from the indexed bytes is damage, as only that is the same on every rank and at every time."""
    try:
        is_same = file_draw(item.file) == item.draw
    except DamagedRecordError:
        is_same = False
    if not is_same:
        raise UserError(
            f"{item.file} is not what it was when it was indexed. Check its storage, restore it, and start again."
        ) from error
    _name_once(str(error))


@lru_cache(maxsize=1024)
def _name_once(message: str) -> None:
    # Most ranks print nothing below this level, and this one may be alone in meeting the file.
    log.error("%s Its record is skipped.", message)


class Store:
    """Keeps what was encoded last, up to `capacity` bytes. Any thread may fetch."""

    def __init__(self, encoder: MediaEncoder, capacity: int) -> None:
        self.tokenizers, self._encoder, self._room = encoder.tokenizers, encoder, capacity
        self._kept: OrderedDict[tuple[int, int, int], np.ndarray | None] = OrderedDict()
        self._lock = threading.Lock()

    def fetch(self, wanted: Sequence[Wanted]) -> list[np.ndarray | None]:
        """A damaged file gives None."""
        raw = {each.key: each for each in wanted if each.shard.catalog}
        with self._lock:
            found = {key: self._kept[key] for key in raw if key in self._kept}
        if missing := [key for key in raw if key not in found]:
            found.update(zip(missing, self._encoder.encode([raw[key].file() for key in missing]), strict=True))
        self._keep(found)
        return [found[each.key] if each.shard.catalog else self._read(*each) for each in wanted]

    def _read(self, shard: MediaShard, part: np.void, variant: int) -> np.ndarray | None:
        if part["damaged"][variant]:
            return None
        shape, dtype = encoded_form(part, variant, self.tokenizers)
        start = int(part["start"]) + values_of(part, variant, self.tokenizers)
        # A copy, since a view would keep the file open.
        return shard.folder.array(ENCODED, "<i2")[start : start + prod(shape)].view(dtype).reshape(shape).copy()

    def _keep(self, arrays: Mapping[tuple[int, int, int], np.ndarray | None]) -> None:
        with self._lock:
            for key, array in arrays.items():
                if key not in self._kept:
                    self._kept[key] = array
                    self._room -= _cost(array)
                self._kept.move_to_end(key)
            while self._room < 0:
                self._room += _cost(self._kept.popitem(last=False)[1])


def _cost(array: np.ndarray | None) -> int:
    return _ENTRY_BYTES + (0 if array is None else array.nbytes)
