"""How likely a model finds continuations. Neighbours with the same context, a question's choices, read it once."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

import numpy as np

from megatron_ernie.analysis.evaluation import BATCH_POSITIONS
from megatron_ernie.inference.model import Model
from megatron_ernie.sequence.document import Piece
from megatron_ernie.sequence.layout import lay_out

Pair = tuple[list[int], list[int]]
"""The ids of a context and of its continuation. Neither is empty."""


def score_continuations(model: Model, pairs: Sequence[Pair]) -> Iterator[tuple[float, bool]]:
    """Each continuation's log-probability, and whether greedy decoding gives it."""
    first = positions = 0
    for stop, (context, continuation) in enumerate(pairs, 1):
        is_shared = stop > first + 1 and context == pairs[stop - 2][0]
        positions += len(continuation) + (0 if is_shared else len(context) - 1)
        if positions >= BATCH_POSITIONS or stop == len(pairs):
            yield from _score_batch(model, pairs[first:stop], positions)
            first, positions = stop, 0


def _score_batch(model: Model, pairs: Sequence[Pair], positions: int) -> Iterator[tuple[float, bool]]:
    """A context but for its last token is a trunk. Its branches begin with that token, and see it but no sibling."""
    pieces, trees, branches, row = [], [], [], 0
    for context, siblings in groupby(pairs, itemgetter(0)):
        pieces.append(Piece(np.array(context), len(context) - 1))
        start, row = row, row + len(context) - 1
        fork = row
        for _, continuation in siblings:
            pieces.append(Piece(np.array([context[-1], *continuation]), len(continuation)))
            branches.append(slice(row, row := row + len(continuation)))
        trees.append((start, fork, row))
    batch = lay_out([pieces], positions)
    for start, fork, end in trees:
        batch.intervals[0, start:fork, 0, 1] = end
        batch.positions[0, fork:end] += fork - start
    log_probs, is_greedy = (part[0].cpu().numpy() for part in model.score(batch))
    return ((float(log_probs[rows].sum(dtype=np.float64)), bool(is_greedy[rows].all())) for rows in branches)
