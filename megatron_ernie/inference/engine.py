"""The generation engine. Requests join and leave between any two steps."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from megatron_ernie.checkpoint.stored import StoredModel
from megatron_ernie.errors import UserError
from megatron_ernie.inference.cache import PAGE, Cache, count_pages, page_bytes
from megatron_ernie.inference.memory import cache_budget
from megatron_ernie.inference.request import Generation, Limits, Request
from megatron_ernie.inference.rows import CachedRows, Span
from megatron_ernie.inference.runner import Runner, whole_logits
from megatron_ernie.inference.sampling import Draw, sample
from megatron_ernie.inference.scheduler import Scheduler
from megatron_ernie.inference.stream import Stream
from megatron_ernie.model.backbone import Backbone
from megatron_ernie.parallel.mesh import Mesh

Work = list[tuple[Stream, Span, int]]
"""For each request in a step, its span and the row at which that begins."""


class Engine:
    """On several ranks, all make the same calls and get the same results.

    Each TP group is a replica with its own cache and its share of the requests. Replicas step together, because under
    EP they hold each other's experts.
    """

    def __init__(self, backbone: Backbone, stored: StoredModel, mesh: Mesh, limits: Limits, cuda_graphs: bool) -> None:
        self.backbone, self.stored, self.mesh = backbone, stored, mesh
        tokens = limits.cache_tokens or limits.max_batch * count_pages(stored.max_length) * PAGE
        pages = min(count_pages(tokens), cache_budget(backbone, mesh.device) // page_bytes(backbone))
        self.cache = Cache(backbone, mesh.world.share(min(mesh.world.gather(pages), default=0)))
        self.scheduler = Scheduler(self.cache, limits.max_batch, limits.prefill_rows)
        # EP reads its token counts on the host, which a graph cannot.
        self.runner = Runner(backbone, self.cache, cuda_graphs and mesh.device.type == "cuda" and mesh.layout.ep == 1)
        self.numbers = itertools.count()
        self.unfinished: set[int] = set()

    def add(self, request: Request) -> int:
        """Queue a request, or refuse it. Returns the number under which `step` will report it."""
        if request.speculate and not self.backbone.mtp:
            raise UserError("the model has no MTP head (model.mtp_depth=0) to draft with. Generate without speculate.")
        stream = Stream(next(self.numbers), request, self.stored)
        if count_pages(stream.positions) > self.cache.capacity:
            raise UserError(
                f"the prompt and max_tokens take {stream.positions:,} positions, and the KV cache has room for "
                f"{self.cache.capacity * PAGE:,}. Lower max_tokens, shorten the prompt, or raise tp."
            )
        self.unfinished.add(stream.number)
        if stream.number % self.mesh.dp.size == self.mesh.dp.index:
            self.scheduler.waiting.append(stream)
        return stream.number

    def cancel(self, numbers: Iterable[int]) -> None:
        if dropped := self.unfinished.intersection(numbers):
            self.scheduler.cancel(dropped)
            self.unfinished -= dropped

    def step(self) -> dict[int, Generation]:
        """Run the model once. Returns the requests that ended."""
        with torch.inference_mode():
            self._run(self.scheduler.next_step())
        ended = {stream.number: stream.result() for stream in self.scheduler.running if stream.finish_reason}
        self.scheduler.retire(set(ended))
        if self.mesh.dp.size > 1:
            world = self.mesh.world
            ended = world.share({number: result for part in world.gather(ended) for number, result in part.items()})
        self.unfinished -= ended.keys()
        return ended

    def _run(self, scheduled: list[tuple[Stream, Span]]) -> None:
        spans = [span for _, span in scheduled]
        firsts = itertools.accumulate((len(span.tokens) for span in spans), initial=0)
        work = [(stream, span, first) for (stream, span), first in zip(scheduled, firsts, strict=False)]
        rows, hidden = self.runner.forward(spans)
        experts = self.runner.experts(rows) if any(stream.request.experts for stream, _ in scheduled) else None

        # A row is sampled if the token after it is unknown: the last of a prompt, a new token, or a draft.
        unknown = [range(len(stream.tokens), span.end + 1) for stream, span in scheduled]
        draws = {
            first + position - 1 - span.start: stream.draw(position)
            for (stream, span, first), positions in zip(work, unknown, strict=True)
            for position in positions
        }
        samples = iter(self._sample(hidden, draws))
        for (stream, span, first), positions in zip(work, unknown, strict=True):
            stream.advance(span, [next(samples) for _ in positions], None if experts is None else experts[first:])
        if any(stream.request.speculate for stream, _ in scheduled):
            self._draft(work, rows, hidden)

    def _draft(self, work: Work, rows: CachedRows, hidden: Tensor) -> None:
        """Guess each request's next token but one. The MTP block reads every row, since it has a cache of its own."""
        following, draws, drafting = [], {}, []
        for stream, span, first in work:
            known = stream.tokens[span.start + 1 : span.end + 1]
            following += known + [0] * (len(span.tokens) - len(known))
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
        logits = whole_logits(self.backbone, self.mesh.tp.all_gather(hidden)()[list(draws)])
        return sample(logits, list(draws.values()), self.stored.tokenizer.vocab_size)
