"""Continuous batching: which requests run in a step, and how much of each."""

from collections import deque

from megatron_ernie.inference.cache import Cache, count_pages
from megatron_ernie.inference.rows import Span
from megatron_ernie.inference.stream import Stream


class Scheduler:
    """First come, first served. A request starts with all the pages that it may need, so none is ever evicted."""

    def __init__(self, cache: Cache, max_batch: int, prefill_rows: int) -> None:
        self.cache, self.max_batch, self.prefill_rows = cache, max_batch, prefill_rows
        self.waiting: deque[Stream] = deque()
        self.running: list[Stream] = []

    def next_step(self) -> list[tuple[Stream, Span]]:
        """A token for each request that is past its prompt, then up to `prefill_rows` rows of prompts."""
        while self.waiting and len(self.running) < self.max_batch:
            if (pages := count_pages(self.waiting[0].positions)) > len(self.cache.free):
                break
            self.waiting[0].pages = self.cache.take(pages)
            self.running.append(self.waiting.popleft())
        work, room = [], self.prefill_rows
        for stream in self.running:
            if stream.unread == 1:
                work.append((stream, stream.span(1)))
            elif count := min(stream.unread, room):
                work.append((stream, stream.span(count)))
                room -= count
        return sorted(work, key=lambda each: not each[1].decodes)

    def retire(self, numbers: set[int]) -> None:
        """Let go of these requests, if they run."""
        for stream in self.running:
            if stream.number in numbers:
                self.cache.give_back(stream.pages)
        self.running = [stream for stream in self.running if stream.number not in numbers]

    def cancel(self, numbers: set[int]) -> None:
        self.retire(numbers)
        self.waiting = deque(stream for stream in self.waiting if stream.number not in numbers)
