"""What a whole step holds and sends on each pipeline rank."""

import functools
from collections import Counter, defaultdict
from operator import mul
from typing import NamedTuple

from megatron_ernie.data.streaming.mixture import CLASSES
from megatron_ernie.model.terms import loss_terms
from megatron_ernie.parallel.schedule import compute_order, round_size
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.training.footprint.parts import PATCHES, Parts, Setup
from megatron_ernie.training.footprint.state import State
from megatron_ernie.training.recipe import Stage


class Contents(NamedTuple):
    """How many of each of the `Parts` a stage has."""

    first: int
    dense: int
    sparse: int
    last: int


class Held(NamedTuple):
    """The bytes of a rank at its peak."""

    state: float
    batch: float
    saved: float
    """Activations that wait for backward, and that offload can move."""
    working: float
    """Those in use, and those that pass between stages."""


class Step:
    """The largest step of `stage` on `ranks`, for the ranks with `cp_index`. `states` are `Weights.states`."""

    def __init__(self, setup: Setup, stage: Stage, ranks: int, states: list[State], cp_index: int = 0) -> None:
        layout = setup.layout
        self.setup, self.layout, self.ranks, self.states = setup, layout, ranks, states
        self.dp = ranks // (layout.tp * layout.pp * layout.cp)
        sequences = -(-max(stage.global_batch, stage.ramp[0] if stage.ramp else 0) // self.dp)
        self.positions = sequences * stage.seq_len
        whole, rest = divmod(sequences, stage.micro_batch)
        sizes = [(whole, stage.micro_batch)] * bool(whole) + [(1, rest)] * bool(rest)
        self.parts = [(count, Parts(setup, size, stage.seq_len, cp_index)) for count, size in sizes]
        """How many micro-batches there are of each size, the larger first."""
        self.micro_batches = whole + bool(rest)
        self.stages = _stages(setup.model.layers, setup.model.dense_layers, layout.pp, layout.vp, layout.stage_layers)

    def held(self, index: int) -> Held:
        """On pipeline rank `index`."""
        parts, layout, stages = self.parts[0][1], self.layout, self.stages[index]
        kinds = parts.first, parts.dense, parts.sparse, parts.last
        saved = [sum(count * part.saved for count, part in zip(stage, kinds, strict=True)) for stage in stages]
        saved[0] += parts.tables
        # The pipeline holds each pass's input and output. The first block saves that same input, unless it casts it.
        memory = self.setup.memory
        casts = memory.fp8_activations and memory.recompute != "full"
        ends = [parts.hidden * ((not stage.last) + (not stage.first) * casts) for stage in stages]
        peaks = []
        for turn, passes in _fullest(index, layout.pp, layout.vp, self.micro_batches):
            working, after = 0.0, 0.0
            for count, part in reversed(list(zip(stages[turn], kinds, strict=True))):
                working, after = max(working, bool(count) * part.working - after), after + count * part.saved
            working += sum(map(mul, passes, ends)) + 2 * parts.hidden * (layout.pp > 1)
            peaks.append((sum(map(mul, passes, saved)), working))
        return Held(self.states[index].held, self._batch(index), *max(peaks, key=sum))

    def sent(self, index: int) -> dict[str, float]:
        """By the name of the group, as `Group.bytes_sent` counts them in `Trainer.step`."""
        model, layout, contents = self.setup.model, self.layout, self.contents(index)
        sent = defaultdict[str, float](float, self.states[index].sent)
        for batches, parts in self.parts:
            for count, part in zip(contents, (parts.first, parts.dense, parts.sparse, parts.last), strict=True):
                for name, passes in part.sent.items():
                    sent[name] += batches * count * sum(passes)
            sent["pp"] += batches * parts.hidden * (2 * layout.vp - contents.first - contents.last)
        # The gradient norm, the offloaded bytes, the losses, their weights, and the experts' counts, in 64 bits.
        terms, routers = len(loss_terms(model)), model.layers - model.dense_layers
        for name, size, sums in (
            ("dp", self.dp, [terms + 2]),
            ("stage", self.ranks // layout.pp, [1, 1, terms, contents.sparse * model.experts]),
            ("pp", layout.pp, [1, 1, terms, routers * model.experts]),
        ):
            sent[name] += sum(16 * count * (size - 1) // size for count in sums)
        return {name: size for name, size in sent.items() if size}

    def flops(self, index: int) -> float:
        first, dense, sparse, last = self.contents(index)
        return sum(
            batches * (first * each.first.flops + dense * each.dense.flops + sparse * each.sparse.flops)
            + batches * last * each.last.flops
            for batches, each in self.parts
        )

    def contents(self, index: int) -> Contents:
        """Of all the rank's stages together."""
        return Contents(*map(sum, zip(*self.stages[index], strict=True)))

    def _batch(self, index: int) -> float:
        """Each rank holds its replica's whole batch, and a copy of what it cuts out of each micro-batch.

        Only the first pipeline rank has the vision inputs.
        """
        model, shares, layout = self.setup.model, self.setup.shares, self.layout
        fields, media = 41 + 12 * model.mtp_depth, 0.0
        if model.vision:
            patches, bits = sum(shares.get(name, 0) * count for name, count in PATCHES.items()), model.vision.bits[-1]
            drawn = sum(shares.get(name, 0) for name in ("text>image", "text>video", "interleaved"))
            media += drawn * (bits + 20) + 8 * bool(shares.get("text>video"))
            media += (2 * patches * model.vision.features + 4 * drawn * bits) * (index == 0)
        media += 8 * model.audio_levels * (shares.get("audio>text", 0) + 2 * shares.get("text>audio", 0))
        copies = 8 + (fields + media) / layout.cp * (layout.cp > 1) + media / layout.cp / layout.tp * (layout.tp > 1)
        return self.positions * (fields + media + copies)


def class_shares(stage: Stage) -> dict[str, float]:
    """The stage's shares of the positions, if its mixture gives them by class."""
    mixture = stage.mixture or {}
    total = sum(mixture.values())
    return {name: weight / total for name, weight in mixture.items() if name in CLASSES and weight}


@functools.cache
def _stages(layers: int, dense: int, pp: int, vp: int, counts: tuple[int, ...] | None) -> list[list[Contents]]:
    """For each pipeline rank."""
    stages = []
    for number, span in enumerate(ParallelSettings(pp=pp, vp=vp, stage_layers=counts).layers_by_stage(layers)):
        plain = len(range(span.start, min(span.stop, dense)))
        stages.append(Contents(number == 0, plain, len(span) - plain, number == pp * vp - 1))
    return [stages[index::pp] for index in range(pp)]


@functools.cache
def _fullest(index: int, pp: int, vp: int, micro_batches: int) -> list[tuple[int, tuple[int, ...]]]:
    """The moments at which a rank may be fullest: which of its stages runs, and how many passes each then holds."""
    # The schedule repeats itself, so four rounds of the same size show it all.
    order = compute_order(index, pp, vp, min(micro_batches, 4 * round_size(pp, micro_batches), 5 * pp - 1))
    passes, moments = Counter[int](), set()
    for stage, _, backward in order:
        passes[stage // pp] += not backward
        moments.add((stage // pp, tuple(passes[turn] for turn in range(vp))))
        passes[stage // pp] -= backward
    # A peak is linear in these counts, so of those with the most passes only the extremes matter.
    most = {turn: max(sum(held) for each, held in moments if each == turn) for turn in range(vp)}
    full = sorted(moment for moment in moments if sum(moment[1]) == most[moment[0]])
    return list({max((m for m in full if m[0] == turn), key=lambda m: m[1][end]) for turn in most for end in (0, -1)})
