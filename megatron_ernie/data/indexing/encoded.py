"""Encoded media: read from prepared shards, or decoded and encoded when a batch needs them."""

import os
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from megatron_ernie.data.indexing.catalog import Item
from megatron_ernie.data.indexing.parts import (
    ENCODED,
    MediaShard,
    encoded_form,
    tokenizer_kind,
    values_of,
    variant_seeds,
)
from megatron_ernie.data.indexing.shard import mapped
from megatron_ernie.errors import UserError

if TYPE_CHECKING:
    from megatron_ernie.sequence.shapes import MediaKind
    from megatron_ernie.tokenizers.bundle import Tokenizers
    from megatron_ernie.tokenizers.encoder import Encoder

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


class MediaEncoder:
    """Files in, arrays out. `encoders` stand in for the local tokenizers."""

    def __init__(self, tokenizers: "Tokenizers", encoders: Encoders | None = None, mirror: bool = False) -> None:
        self.tokenizers, self._mirror = tokenizers, mirror
        self._encoders: dict[MediaKind, Encoder] = {**tokenizers.media(), **(encoders or {})}
        for kind, local in tokenizers.media().items():
            if self._encoders[kind] is not local and self._encoders[kind].fingerprint() != local.fingerprint():
                raise UserError(f"the {kind} service has another tokenizer than this run. Serve the run's own.")

    def encode(self, files: Sequence[tuple[Item, np.void, int]]) -> list[np.ndarray]:
        """For each file, its row in the index and a variant. Each encoder is called once."""
        with ThreadPoolExecutor(min(DECODING_THREADS, os.cpu_count() or 1)) as pool:
            decoded = list(pool.map(self._decode, files))
        arrays: dict[int, np.ndarray] = {}
        for kind, encoder in self._encoders.items():
            if numbers := [n for n, (_, part, _) in enumerate(files) if tokenizer_kind(part["kind"]) == kind]:
                arrays.update(zip(numbers, encoder.encode([decoded[number] for number in numbers]), strict=True))
        results = []
        for number, (item, part, variant) in enumerate(files):
            shape, dtype = encoded_form(part, variant, self.tokenizers)
            if arrays[number].shape != shape:
                raise UserError(f"{item.file} is not what it was when it was indexed. Start again once it is complete.")
            # Always a copy: a view would keep all that was encoded with it in memory.
            results.append(np.array(arrays[number], dtype, order="C"))
        return results

    def _decode(self, wanted: tuple[Item, np.void, int]) -> np.ndarray:
        from megatron_ernie.media.pixels import pixels_for
        from megatron_ernie.media.sound import read_sound

        item, part, variant = wanted
        seed = variant_seeds(item, int(part["speaker"]), variant + 1)[variant]
        if item.header.modality == "audio":
            return read_sound(item.file, item.header, seed)
        assert self.tokenizers.vision
        flip = self._mirror and item.header.modality == "image"
        return pixels_for(item.file, item.header, self.tokenizers.vision.shape, seed, flip)


class Store:
    """Keeps what was encoded last, up to `capacity` bytes. Any thread may fetch."""

    def __init__(self, encoder: MediaEncoder, capacity: int) -> None:
        self.tokenizers, self._encoder, self._room = encoder.tokenizers, encoder, capacity
        self._kept: OrderedDict[tuple[int, int, int], np.ndarray] = OrderedDict()
        self._lock = threading.Lock()

    def fetch(self, wanted: Sequence[Wanted]) -> list[np.ndarray]:
        keys = [each.key for each in wanted]
        with self._lock:
            found = {key: self._kept[key] for key in keys if key in self._kept}
        missing = {}
        for key, each in zip(keys, wanted, strict=True):
            if not each.shard.catalog:
                found[key] = self._read(each)
            elif key not in found:
                items = {item.draw: item for item in each.shard.catalog.record(each.part["record"]).items}
                missing[key] = items[int(each.part["item"])], each.part, each.variant
        if missing:
            found.update(zip(missing, self._encoder.encode(list(missing.values())), strict=True))
        self._keep({key: found[key] for key, each in zip(keys, wanted, strict=True) if each.shard.catalog})
        return [found[key] for key in keys]

    def _read(self, wanted: Wanted) -> np.ndarray:
        shard, part, variant = wanted
        shape, dtype = encoded_form(part, variant, self.tokenizers)
        start = int(part["start"]) + values_of(part, variant, self.tokenizers)
        # A copy, since a view would keep the file open.
        return mapped(shard, ENCODED, "<i2")[start : start + prod(shape)].view(dtype).reshape(shape).copy()

    def _keep(self, arrays: Mapping[tuple[int, int, int], np.ndarray]) -> None:
        with self._lock:
            for key, array in arrays.items():
                if key not in self._kept:
                    self._kept[key] = array
                    self._room -= array.nbytes + _ENTRY_BYTES
                self._kept.move_to_end(key)
            while self._room < 0:
                self._room += self._kept.popitem(last=False)[1].nbytes + _ENTRY_BYTES
