"""What a record becomes in one epoch: the variant, the direction of each part, and where it is cut to fit a sequence.

Epochs take `Rules.turns` turns, and every choice that changes a length follows from the record and the turn. So there
are only that many tables of lengths, and a place in the stream has a closed form.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megatron_ernie.data.draws import uniform
from megatron_ernie.data.indexing.media import AUDIO, CHAT, IMAGE, INTERLEAVED, REPLY, TEXT, VIDEO
from megatron_ernie.data.settings import Direction
from megatron_ernie.sequence.document import Seen

LEAST_TURNS = 8
_GENERATED = {"read": 0.0, "both": 0.5, "generate": 1.0}


class Rules(NamedTuple):
    seq_len: int
    variants: int = 1
    prompt_dropout: float = 0.0
    turns: int = 1

    @classmethod
    def for_training(cls, seq_len: int, variants: int, prompt_dropout: float) -> "Rules":
        return cls(seq_len, variants, prompt_dropout, -(-LEAST_TURNS // variants) * variants)


class Step(NamedTuple):
    """One part of a document, or some of it. The defaults describe an empty prompt."""

    place: int = 0
    """Among the record's parts."""
    kind: int = TEXT
    variant: int = 0
    generated: bool = False
    dropped: bool = True
    """Whether this is a prompt that is left empty."""
    size: int = 0
    """Tokens or frames."""
    length: int = 1
    """Its positions where it ends the document."""
    closing: int = 0
    """The further ones where a part follows."""
    frame: int = 0
    """The positions that it loses with each frame, if it may be shortened."""
    begin: int = 0
    """The first of a text's positions that it holds."""

    @property
    def least(self) -> int:
        return self.length - (self.size - 1) * self.frame

    def shortened(self, room: int) -> "Step":
        excess = -((room - self.length) // self.frame) if self.length > room else 0
        return self._replace(size=self.size - excess, length=self.length - excess * self.frame)


class Plan:
    """The choices for whole records, which are the rows `parts` of a media index."""

    def __init__(self, parts: np.ndarray, direction: Direction, turn: int, rules: Rules) -> None:
        self._parts, self._seq_len = parts, rules.seq_len
        kind, group, area = parts["kind"], parts["group"], parts["grid"].prod(axis=1)
        variants = min(rules.variants, parts["sizes"].shape[1])
        variant = ((parts["draw"] % variants).astype(np.int64) + turn) % variants
        size = parts["sizes"][np.arange(len(parts)), variant].astype(np.int64)
        # A draw that goes round with the turns gives each part its due share of them.
        phase = (uniform(0, parts["draw"] + parts["place"].astype(np.uint64)) + turn / rules.turns) % 1
        is_chat = group >= CHAT
        generated = np.where(is_chat, group == REPLY, (kind != TEXT) & (phase < _GENERATED[direction]))
        is_guided = (kind == TEXT) & ((group == IMAGE) | (group == VIDEO)) & (direction == "generate")

        groups, rows, columns = Seen.count(size, parts["grid"].T)  # type: ignore[arg-type]
        frame = parts["frame"] * generated
        visual = np.where(generated, size * frame - area, groups * rows * columns)
        # A text gains a start token. A chat's piece is stored whole, with its last target.
        text = np.where(is_chat, size - 1, size + 1)
        length = np.where(kind == TEXT, text, np.where(kind == AUDIO, size + generated, visual))
        closing = area * (generated & ((group == INTERLEAVED) | is_chat))
        dropped = is_guided & (phase < rules.prompt_dropout)
        self._columns = (parts["place"], kind, variant, generated, dropped, size, length, closing, frame)

    def lengths(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each record's first row, its length as one document, and whether that fits. If not, see `documents`."""
        place, _, _, generated, dropped, size, length, closing, _ = self._columns
        is_first, is_last = place == 0, place == self._parts["count"] - 1
        empty_prompt = is_first & generated & (self._parts["group"] == INTERLEAVED)
        firsts = np.flatnonzero(is_first)
        whole = np.add.reduceat(length + closing * ~is_last + empty_prompt, firsts)
        return firsts, whole - np.add.reduceat(size * dropped, firsts), whole <= self._seq_len

    def needs(self, first: int) -> int:
        """The shortest sequence in which the record at row `first` can be trained."""
        return _needs(self._steps(first), self._parts["group"][first])

    def documents(self, first: int) -> list[list[Step]]:
        """What the record at row `first` becomes. There is none where it could only fit by losing its meaning."""
        steps, group = self._steps(first), self._parts["group"].item(first)
        if _needs(steps, group) > self._seq_len:
            return []
        if group >= CHAT:
            return [steps]
        if group == INTERLEAVED:
            return _split(steps, self._seq_len)
        media, caption = steps
        if not media.generated:
            return [steps]
        return [[Step() if caption.dropped else caption, media.shortened(self._seq_len - caption.length)]]

    def _steps(self, first: int) -> list[Step]:
        return list(map(Step._make, self._rows[first : first + self._parts["count"].item(first)].tolist()))

    @cached_property
    def _rows(self) -> np.ndarray:
        """A `Step` for each part."""
        return np.rec.fromarrays([*self._columns, np.zeros(len(self._parts), int)]).view(np.ndarray)


def length_of(document: Sequence[Step]) -> int:
    return sum(step.length + step.closing for step in document) - document[-1].closing


def _needs(steps: Sequence[Step], group: int) -> int:
    if group >= CHAT:
        return length_of(steps)
    if group != INTERLEAVED:
        return sum(step.least for step in steps)
    return max((step.least + step.generated for step in steps if step.kind != TEXT), default=1)


def _split(steps: Sequence[Step], seq_len: int) -> list[list[Step]]:
    """An interleaved record is split between parts. Only a part that no sequence holds is cut."""
    documents: list[list[Step]] = []
    used = seq_len
    for step in steps:
        if step.kind == TEXT:
            begins = range(0, step.length, seq_len)
            pieces = [step._replace(begin=begin, length=min(seq_len, step.length - begin)) for begin in begins]
        else:
            pieces = [step.shortened(seq_len - step.generated)]
        for piece in pieces:
            if used + piece.length > seq_len:
                # What is generated follows a prompt, as it does in use.
                documents.append([Step()] if piece.generated else [])
                used = int(piece.generated)
            documents[-1].append(piece)
            used += piece.length + piece.closing
    return documents
