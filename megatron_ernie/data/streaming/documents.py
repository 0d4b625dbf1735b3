"""From the documents that packing picked to their parts, with the draws of training."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from megatron_ernie.data.draws import DRAWS, draws
from megatron_ernie.data.indexing.encoded import Store, Wanted
from megatron_ernie.data.indexing.media import AUDIO, CHAT, INTERLEAVED, TEXT, VIDEO, MediaShard, part_type
from megatron_ernie.data.streaming import compose
from megatron_ernie.data.streaming.media_tape import Pick
from megatron_ernie.data.streaming.plan import Plan, Step
from megatron_ernie.sequence.document import Document, Heard, Part, Piece, Spoken


class Outline(NamedTuple):
    """A document before its media are encoded."""

    shard: MediaShard
    parts: np.ndarray
    steps: list[Step]
    seeds: list[int]
    """At least one for each step."""
    voice: Wanted | None

    def wanted(self) -> Iterator[Wanted]:
        """Its own files, and then the voice."""
        for step in self.steps:
            if step.kind != TEXT:
                yield Wanted(self.shard, self.parts[step.place], step.variant)
        if self.voice:
            yield self.voice


@dataclass(frozen=True)
class Composer:
    """With the defaults nothing is flipped, hidden or dropped, as in validation."""

    store: Store
    frame_window: int
    bit_flips: float = 0.0
    hidden_frames: float = 0.0
    voice_dropout: float = 0.0

    def documents(self, sequences: Sequence[Sequence[Pick]], level: float) -> list[list[Document]]:
        """At `level` 1.3, a generated picture has the bits of the series' tokenizer 2 with chance 0.3, else of 1.

        A document with a damaged file is left out.
        """
        outlined = _outline([pick for picks in sequences for pick in picks], self.voice_dropout)
        outlines = [list(islice(outlined, len(picks))) for picks in sequences]
        arrays = iter(self.store.fetch([each for row in outlines for outline in row for each in outline.wanted()]))
        return [self._sequence(row, arrays, level) for row in outlines]

    def _sequence(
        self, outlines: Sequence[Outline], arrays: Iterator[np.ndarray | None], level: float
    ) -> list[Document]:
        drafts = []
        for outline in outlines:
            files = {number: next(arrays) for number, step in enumerate(outline.steps) if step.kind != TEXT}
            voice = next(arrays) if outline.voice else None
            if all(array is not None for array in files.values()):
                numbers = range(len(outline.steps))
                drafts.append([self._part(outline, number, files.get(number), voice, level) for number in numbers])
        # Pictures are quantised by the sequence. By the batch, rounding could depend on the number of ranks.
        drawings = [part for draft in drafts for part in draft if isinstance(part, compose.Drawing)]
        vision = self.store.tokenizers.vision
        drawn = iter(compose.drawn(drawings, vision.shape, self.frame_window) if vision else [])
        return [[next(drawn) if isinstance(part, compose.Drawing) else part for part in draft] for draft in drafts]

    def _part(
        self, outline: Outline, number: int, array: np.ndarray | None, voice: np.ndarray | None, level: float
    ) -> Part | compose.Drawing:
        step, seed, vision = outline.steps[number], outline.seeds[number], self.store.tokenizers.vision
        is_followed = number + 1 < len(outline.steps)
        if array is None:
            return self._text(outline, step, is_followed)
        encoded = array[: step.size]
        if step.kind == AUDIO:
            return Spoken(encoded, voice) if step.generated else Heard(encoded)
        assert vision
        if not step.generated:
            return compose.seen(encoded, vision.shape, step.kind == VIDEO)
        if not 0 <= level <= len(vision.shape.bits) - 1:
            raise ValueError(f"A series of {len(vision.shape.bits)} tokenizers has no level {level}.")
        noise = compose.Noise(seed, self.bit_flips, self.hidden_frames)
        return compose.Drawing(encoded, step.kind == VIDEO, int(level) + (seed < level % 1 * DRAWS), is_followed, noise)

    def _text(self, outline: Outline, step: Step, is_followed: bool) -> Piece:
        tokenizer, group = self.store.tokenizers.text, int(outline.parts["group"][0])
        ids = outline.shard.tokens(int(outline.parts["start"][step.place]), step.size)
        if group >= CHAT:
            return Piece(ids.astype(np.int64), step.length, step.generated)
        is_prompt = step.dropped or (is_followed and group != INTERLEAVED)
        whole = compose.text(ids, tokenizer.start_id, tokenizer.end_id)
        return Piece(whole.tokens[step.begin :], step.length, not is_prompt)


def _outline(picks: Sequence[Pick], voice_dropout: float) -> Iterator[Outline]:
    planned = _plan(picks)
    keys = np.array([pick.seed for pick in picks], np.uint64)
    drawn = draws(keys[:, None], np.arange(2 + max((len(steps) for *_, steps in planned), default=0))).tolist()
    for (source, *_), (shard, parts, steps), (chance, choice, *seeds) in zip(picks, planned, drawn, strict=True):
        voice = None
        has_voice = source.selection.group == AUDIO and steps[-1].generated and chance >= voice_dropout * DRAWS
        if has_voice and (clip := source.other_clip(parts[0], choice)) and steps[-1].variant < clip[0].variants:
            voice = Wanted(clip[0], clip[0].record(clip[1])[0], steps[-1].variant)
        yield Outline(shard, parts, steps, seeds, voice)


def _plan(picks: Sequence[Pick]) -> list[tuple[MediaShard, np.ndarray, list[Step]]]:
    """Each one's shard, record and steps. A plan for many records costs little more than for one."""
    groups = defaultdict(list)
    for place, (source, turn, row, _) in enumerate(picks):
        _, number, _, own, first = source.documents(turn)[row : row + 1].item()
        shard = source.selection.shards[own]
        groups[source, turn, shard.variants].append((place, shard, shard.record(first), number))
    planned = {}
    for (source, turn, variants), group in groups.items():
        # Joined as bytes, since numpy compares the fields of every table that it concatenates.
        joined = np.frombuffer(b"".join(parts.tobytes() for _, _, parts, _ in group), part_type(variants))
        plan, first = Plan(joined, source.selection.direction, turn, source.rules), 0
        for place, shard, parts, number in group:
            planned[place] = shard, parts, plan.documents(first)[number]
            first += len(parts)
    return [planned[place] for place in range(len(picks))]
