"""One thread runs the tokenizer, each time on the requests that gathered while it was busy."""

import logging
import threading
from dataclasses import dataclass, field

import numpy as np

from megatron_ernie.tokenizers.encoder import Encoder
from megatron_ernie.tokenizers.service.wire import size_of

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Request:
    items: list[np.ndarray]
    results: list[np.ndarray] | None = None
    failure: str = "the request was cancelled"
    """Why there are no results."""
    over: threading.Event = field(default_factory=threading.Event)
    """Set when it has been worked on, or by a caller who stops waiting."""


class Batcher:
    def __init__(self, encoder: Encoder, max_items: int, max_bytes: int) -> None:
        self.encoder, self.max_items, self.max_bytes = encoder, max_items, max_bytes
        self._waiting: list[Request] = []
        self._running: list[Request] = []
        self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._work, name="tokenizer", daemon=True).start()

    @property
    def stalled(self) -> bool:
        """Whether the running batch has outlasted one of its callers."""
        return any(request.over.is_set() and request.results is None for request in self._running)

    def run(self, request: Request) -> None:
        """Returns when the request is over."""
        with self._changed:
            self._waiting.append(request)
            self._changed.notify()
        request.over.wait()
        with self._changed:
            if request in self._waiting:
                self._waiting.remove(request)

    def close(self) -> None:
        """Does not wait for a running batch, which may never end."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _work(self) -> None:
        while batch := self._gather():
            self._running = batch
            self._encode(batch)
            self._running = []
            for request in batch:
                request.over.set()

    def _gather(self) -> list[Request]:
        """The oldest requests that fit in a batch, or none once closed. A lone request never waits for company."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            batch: list[Request] = []
            count = size = 0
            for request in self._waiting:
                count, size = count + len(request.items), size + size_of(request.items)
                if batch and (count > self.max_items or size > self.max_bytes):
                    break
                batch.append(request)
            del self._waiting[: len(batch)]
            return batch

    def _encode(self, batch: list[Request]) -> None:
        """If a batch fails, its requests run one by one, so that a failure reaches only the one that caused it."""
        try:
            results = iter(self.encoder.encode([item for request in batch for item in request.items]))
            for request in batch:
                request.results = [next(results) for _ in request.items]
            return
        except Exception as error:
            log.warning("the tokenizer failed on a batch of %d requests", len(batch), exc_info=True)
            failure = f"its tokenizer failed with {type(error).__name__}: {error!s:.200}"
        if len(batch) == 1:
            batch[0].failure = failure
        else:  # Outside the handler, whose traceback holds on to the batch's memory.
            for request in batch:
                self._encode([request])
