"""Continuous batching: which requests run in a step, and how much of each."""

from collections import deque

from megatron_ernie.inference.cache import Cache
from megatron_ernie.inference.lane import Span
from megatron_ernie.inference.stream import Stream


class Scheduler:
    """First come, first served. A request starts with all the pages that it may need, so none is ever evicted."""

    def __init__(self, cache: Cache, max_batch: int, prefill_rows: int) -> None:
        self.cache, self.max_batch, self.prefill_rows = cache, max_batch, prefill_rows
        self.waiting: deque[Stream] = deque()
        self.running: list[Stream] = []

    def next_step(self) -> list[tuple[Stream, Span]]:
        """A row for each request that needs only one, then about `prefill_rows` rows of prompts and scales."""
        while self.waiting and len(self.running) < self.max_batch:
            if self.waiting[0].page_count > len(self.cache.free):
                break
            for lane in self.waiting[0].lanes:
                lane.start(self.cache.take(lane.page_count))
            self.running.append(self.waiting.popleft())
        work, room = [], self.prefill_rows
        for stream in self.running:
            if stream.unread == 1:
                work.append((stream, stream.spans(1)[0]))
            elif room > 0:
                for span in stream.spans(room):
                    work.append((stream, span))
                    room -= len(span.tokens)
        return sorted(work, key=lambda each: not each[1].decodes)

    def retire(self, numbers: set[int]) -> None:
        """Let go of these requests, if they run."""
        for stream in self.running:
            if stream.number in numbers:
                for lane in stream.lanes:
                    self.cache.give_back(lane.pages)
        self.running = [stream for stream in self.running if stream.number not in numbers]

    def cancel(self, numbers: set[int]) -> None:
        self.retire(numbers)
        self.waiting = deque(stream for stream in self.waiting if stream.number not in numbers)
