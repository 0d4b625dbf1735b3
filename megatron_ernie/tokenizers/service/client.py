"""A tokenizer that runs elsewhere."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import grpc
import numpy as np
from grpc import StatusCode

from megatron_ernie.errors import UserError
from megatron_ernie.sequence.shapes import MediaKind
from megatron_ernie.tokenizers.encoder import Encoder
from megatron_ernie.tokenizers.service import wire
from megatron_ernie.tokenizers.service.replicas import Replica, Replicas, explain
from megatron_ernie.tokenizers.service.settings import ServicesSettings

REQUESTS_PER_REPLICA = 4
"""In flight at once, so that a replica's next batch arrives while it works."""


class RemoteEncoder(Encoder):
    """The replicas in `settings` that serve the tokenizer with this `fingerprint`. Use it in a `with` block."""

    def __init__(self, kind: MediaKind, fingerprint: str, settings: ServicesSettings) -> None:
        self._replicas = Replicas(kind, fingerprint, settings)
        self._senders = ThreadPoolExecutor(REQUESTS_PER_REPLICA * len(self._replicas.all), f"{kind}-service")

    def __enter__(self) -> Self:
        try:
            self._replicas.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._replicas.close()
        self._senders.shutdown(cancel_futures=True)

    def fingerprint(self) -> str:
        return self._replicas.fingerprint

    def encode(self, items: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [result for part in self._senders.map(self._send, list(self._split(items))) for result in part]

    def _split(self, items: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Requests of about equal size, at least one for each replica if there are enough items."""
        known = [each.description for each in self._replicas.all if each.description]
        max_items = min(each.max_items for each in known)
        share = min(*(each.max_bytes for each in known), wire.size_of(items) // len(known))
        most = max(each.max_bytes for each in known)
        part: list[np.ndarray] = []
        room = share
        for item in items:
            if (size := wire.size_of([item])) > most:
                raise self._replicas.too_large(size, most)
            if part and (size > room or len(part) == max_items):
                yield part
                part, room = [], share
            part.append(item)
            room -= size
        if part:
            yield part

    def _send(self, items: list[np.ndarray]) -> list[np.ndarray]:
        """Encoding has no side effect, so a request is simply sent again until some replica answers it."""
        replicas, message = self._replicas, wire.pack(items)
        failures: Counter[Replica] = Counter()
        while True:
            with replicas.lease(len(items), len(message), failures) as replica:
                try:
                    answer = replica.encode(message, timeout=replicas.settings.timeout, metadata=replicas.metadata)
                except grpc.RpcError as error:
                    if error.code() == StatusCode.INVALID_ARGUMENT:
                        raise UserError(
                            f"the service at {replica.address} refused a request: {explain(error).rstrip('.')}."
                        ) from error
                    busy = error.code() == StatusCode.RESOURCE_EXHAUSTED
                    failures[replica] += not busy
                    replicas.set_aside(replica, explain(error), busy)
                else:
                    replica.strikes = 0
                    return wire.unpack(answer, len(items))
