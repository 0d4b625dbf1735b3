"""The generation engine. Requests join and leave between any two steps."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from megatron_ernie.checkpoint.stored import StoredModel
from megatron_ernie.errors import UserError
from megatron_ernie.inference.cache import PAGE, Cache, count_pages, page_bytes
from megatron_ernie.inference.lane import Span
from megatron_ernie.inference.memory import cache_budget
from megatron_ernie.inference.picture import PictureStream
from megatron_ernie.inference.prompt import Reader
from megatron_ernie.inference.request import Generation, Limits, Request
from megatron_ernie.inference.rows import CachedRows
from megatron_ernie.inference.runner import Runner, can_replay, own_precision
from megatron_ernie.inference.sampling import Draw, sample
from megatron_ernie.inference.scheduler import Scheduler
from megatron_ernie.inference.speech import SpeechStream
from megatron_ernie.inference.stream import Stream
from megatron_ernie.inference.text import TextStream
from megatron_ernie.model.backbone import Backbone
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.sequence.shapes import Modality

S = TypeVar("S", bound=Stream)
Work = list[tuple[S, Span, int]]
"""For each span in a step, its request and the row at which it begins."""

STREAMS: dict[Modality, Callable[[Request, Reader], Stream]] = {
    "text": TextStream,
    "image": PictureStream,
    "video": PictureStream,
    "audio": SpeechStream,
}


class Engine:
    """On several ranks, all make the same calls and get the same results.

    Each TP group is a replica with its own cache and its share of the requests. Replicas step together, because under
    EP they hold each other's experts.
    """

    def __init__(self, backbone: Backbone, stored: StoredModel, mesh: Mesh, limits: Limits, graphs: bool) -> None:
        self.backbone, self.stored, self.mesh = backbone, stored, mesh
        lanes = limits.max_batch * (2 if stored.settings.vision else 1)
        tokens = limits.cache_tokens or lanes * count_pages(stored.max_length) * PAGE
        pages = min(count_pages(tokens), cache_budget(backbone, mesh.device) // page_bytes(backbone))
        self.cache = Cache(backbone, mesh.world.share(min(mesh.world.gather(pages), default=0)))
        self.scheduler = Scheduler(self.cache, limits.max_batch, limits.prefill_rows)
        self.graphs = graphs and can_replay(mesh)
        self.runner = Runner(backbone, self.cache, self.graphs)
        self.numbers = itertools.count()
        self.unfinished: set[int] = set()

    def add(self, request: Request, reader: Reader | None = None) -> int:
        """Queue a request, or refuse it. Returns the number under which `step` will report it.

        Requests that share a `reader` share the work of reading their files.
        """
        if request.speculate and not self.backbone.mtp:
            raise UserError("the model has no MTP head (model.mtp_depth=0) to draft with. Generate without speculate.")
        stream = STREAMS[request.to](request, reader or Reader(self.stored))
        if stream.page_count > self.cache.capacity:
            remedy = "Set guidance to 1" if len(stream.lanes) > 1 else "Ask for less"
            raise UserError(
                f"the prompt and its answer take up to {sum(lane.positions for lane in stream.lanes):,} positions, and "
                f"the KV cache has room for {self.cache.capacity * PAGE:,}. {remedy}, shorten the prompt, or raise tp."
            )
        stream.number = next(self.numbers)
        self.unfinished.add(stream.number)
        if stream.number % self.mesh.dp.size == self.mesh.dp.index:
            self.scheduler.waiting.append(stream)
        return stream.number

    def cancel(self, numbers: Iterable[int]) -> None:
        if dropped := self.unfinished.intersection(numbers):
            self.scheduler.cancel(dropped)
            self.unfinished -= dropped

    def weights_changed(self) -> None:
        """Call this after writing into the backbone's weights. Requests under way go on with the cache they have."""
        self.backbone.weights_changed()
        if self.backbone.fp8:  # A graph has recorded where the FP8 copies of the old weights lay.
            self.runner = Runner(self.backbone, self.cache, self.graphs)

    def step(self) -> dict[int, Generation]:
        """Run the model once. Returns the requests that ended."""
        with torch.inference_mode(), own_precision(self.mesh.device):
            self._run(self.scheduler.next_step())
        ended = {stream.number: stream.result() for stream in self.scheduler.running if stream.finish_reason}
        self.scheduler.retire(set(ended))
        if self.mesh.dp.size > 1:
            world = self.mesh.world
            ended = world.share({number: result for part in world.gather(ended) for number, result in part.items()})
        self.unfinished.difference_update(ended)
        return ended

    def _run(self, scheduled: list[tuple[Stream, Span]]) -> None:
        spans = [span for _, span in scheduled]
        firsts = itertools.accumulate((len(span.tokens) for span in spans), initial=0)
        work: dict[type[Stream], Work[Any]] = defaultdict(list)
        for (stream, span), first in zip(scheduled, firsts, strict=False):
            work[type(stream)].append((stream, span, first))
        speaking = {
            first + len(span.tokens) - 1: stream
            for stream, span, first in work[SpeechStream]
            if span.end == len(span.lane.tokens)
        }
        rows, hidden = self.runner.forward(spans, {row: each.draw(len(each.frames)) for row, each in speaking.items()})
        for _, span, _ in work[SpeechStream] + work[PictureStream]:
            span.lane.cached = span.end
        if speaking:
            for stream, codes in zip(speaking.values(), self.runner.codes(rows, list(speaking)), strict=True):
                stream.advance(codes)
        self._paint([each for each in work[PictureStream] if not each[0].unread], hidden)
        self._write(work[TextStream], rows, hidden)

    def _paint(self, work: Work[PictureStream], hidden: Tensor) -> None:
        """Sample the scale that ends each of these spans. The spans of one request are neighbours."""
        if not work:
            return
        assert self.backbone.bit_heads
        ends = [(stream.area, first + len(span.tokens)) for stream, span, first in work]
        states = self.runner.states(hidden, np.concatenate([np.arange(end - area, end) for area, end in ends]))
        logits = self.backbone.bit_heads.logits(states, self.stored.vision_level).cpu().numpy()
        for stream in dict.fromkeys(stream for stream, _, _ in work):
            count = len(stream.lanes) * stream.area
            stream.advance(logits[:count].reshape(len(stream.lanes), stream.area, -1))
            logits = logits[count:]

    def _write(self, work: Work[TextStream], rows: CachedRows, hidden: Tensor) -> None:
        experts = self.runner.experts(rows) if any(stream.request.experts for stream, _, _ in work) else None
        # A row is sampled if the token after it is unknown: the last of a prompt, a new token, or a draft.
        unknown = [range(len(stream.tokens), span.end + 1) for stream, span, _ in work]
        draws = {
            first + position - 1 - span.start: stream.draw(position)
            for (stream, span, first), positions in zip(work, unknown, strict=True)
            for position in positions
        }
        samples = iter(self._sample(hidden, draws))
        for (stream, span, first), positions in zip(work, unknown, strict=True):
            stream.advance(span, [next(samples) for _ in positions], None if experts is None else experts[first:])
        if any(stream.request.speculate for stream, _, _ in work):
            self._draft(work, rows, hidden)

    def _draft(self, work: Work[TextStream], rows: CachedRows, hidden: Tensor) -> None:
        """Guess each request's next token but one. The MTP block reads every row, since it has a cache of its own."""
        following, draws, drafting = [0] * len(rows.slots), {}, []
        for stream, span, first in work:
            known = stream.tokens[span.start + 1 : span.end + 1]
            following[first : first + len(known)] = known
            if stream.wants_draft:
                draws[first + len(known) - 1] = stream.draw(len(stream.tokens))
                drafting.append(stream)
        state = self.runner.look_ahead(rows, hidden, following)
        for stream, (token, _) in zip(drafting, self._sample(state, draws), strict=True):
            stream.draft = token

    def _sample(self, hidden: Tensor, draws: dict[int, Draw]) -> list[tuple[int, float]]:
        """A token and its log-probability for each row that `draws` names."""
        if not draws:
            return []
        logits = self.runner.logits(self.runner.states(hidden, list(draws)))
        return sample(logits, list(draws.values()), self.stored.tokenizer.vocab_size)
