"""A micro-batch as one rank sees it."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ernie_kernels import ColumnMask, flashmask_attention, rotary_table
from megatron_ernie.memory.keeper import PLAIN, Keeper
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.model.subnet import WHOLE, Subnet
from megatron_ernie.parallel.context import Share, balanced_owners, chunk_size, fetch_chunks
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.sequence.batch import Batch, Media, to_device
from megatron_ernie.sequence.document import NO_CODE


class Rows:
    """The micro-batch's sequences end to end, padded to split evenly, and cut down to this rank's part.

    `batch` holds the rows of this CP rank, which all of its TP ranks see inside attention and dense layers.
    `own` holds this TP rank's share of them, which is all that it sees between layers and in the experts.
    """

    choices: list[Tensor] | None = None
    """If it is a list, each MoE layer adds the experts [own rows, k] that it chose."""
    scales: Mapping[str, Tensor] | None = None
    """If they are given, backward will be that of the sum of `losses`, each times its term's scale or 0."""
    subnet = WHOLE
    keeper = PLAIN

    def __init__(
        self, batch: Batch, settings: ModelSettings, mesh: Mesh, subnet: Subnet = WHOLE, keeper: Keeper = PLAIN
    ) -> None:
        self.settings, self.subnet, self.keeper, self.route = settings, subnet, keeper, None
        self.losses: dict[str, Tensor] = {}
        """The sums over own rows that the heads have added, by term."""
        cp, tp, length = mesh.cp, mesh.tp, batch.tokens.numel()
        chunk = chunk_size(length, cp.size) if cp.size > 1 else 1
        self.batch = batch.join(multiple=cp.size * math.lcm(chunk, tp.size))
        self.intervals = self.batch.intervals
        if cp.size > 1:
            intervals = self.intervals[0].cpu().numpy()
            share = Share.of(intervals, balanced_owners(intervals, chunk, cp.size), cp.index)
            self.batch = self.batch.take(torch.from_numpy(share.rows))
            self.intervals = torch.from_numpy(share.intervals)[None].to(mesh.device)
            self.route = share.route(cp, mesh.device)
        self.count = self.batch.tokens.numel() // tp.size
        self.own = self.batch.take(slice(tp.index * self.count, (tp.index + 1) * self.count))

    @cached_property
    def mask(self) -> ColumnMask:
        return ColumnMask(self.intervals, queries=self.batch.tokens.numel())

    @cached_property
    def rotary(self) -> Tensor:
        settings = self.settings
        return rotary_table(self.batch.positions, settings.head_dim, settings.rope_base, settings.rope_scaling)

    @cached_property
    def media(self) -> dict[str, Media]:
        """That of own rows, with their numbers on the device."""
        device = self.own.tokens.device
        return {kind: Media(to_device(each.rows, device), each.values) for kind, each in self.own.media.items()}

    def text_rows(self) -> Tensor | None:
        """[TP ranks, count], on the host: each rank's own rows that hold no media, or None if no row does.

        All ranks get as many, so one with fewer gets some rows of media too, whose targets have no weight.
        """
        if not self.batch.media:
            return None
        is_media = torch.zeros(self.batch.tokens.numel(), dtype=torch.int8)
        for media in self.batch.media.values():
            is_media[media.rows] = 1
        by_rank = is_media.view(-1, self.count)
        return by_rank.argsort(stable=True)[:, : max(1, self.count - int(by_rank.sum(1).min()))]

    def note_choice(self, expert_ids: Tensor) -> None:
        self.keeper.note_choice(expert_ids)
        if self.choices is not None:
            self.choices.append(expert_ids)

    def add_loss(self, term: str, value: Tensor) -> None:
        self.losses[term] = self.losses[term] + value if term in self.losses else value

    def choose_codes(self, level: int, logits: Tensor) -> Tensor:
        """The codes of one level that follow the rows which speak, negative where the sound ends.

        In training they are the true ones, and `logits` are scored against them.
        """
        codes = self.media["spoken"].values["codes"][:, level]
        classes = codes if level else torch.where(codes < 0, logits.shape[1] - 1, codes)
        self.add_loss("audio", F.cross_entropy(logits, classes, ignore_index=NO_CODE, reduction="sum"))
        return codes

    def attention(self, layer: nn.Module, key: Tensor, value: Tensor) -> Callable[[Tensor], Tensor]:
        """From `layer`'s keys and values, the function that attends its queries. All are [1, rows, heads, dim].

        Other ranks' keys travel while the caller prepares the queries.
        """
        # Backward subtracts a term of the output from one of the values, so it would magnify their rounding to FP8.
        attention = partial(self.keeper.exactly, flashmask_attention)
        if self.route is None:
            return lambda query: attention(query, key, value, self.mask)
        pending = fetch_chunks(self.route, key[0], value[0])

        def attend(query: Tensor) -> Tensor:
            keys, values = pending()
            return attention(query, keys[None], values[None], self.mask)

        return attend
