"""From pieces of documents to a `Batch`: the one place that decides positions, mask and targets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_ernie.sequence.batch import Batch


class Piece(NamedTuple):
    """Consecutive positions of one document."""

    tokens: np.ndarray
    """The piece's inputs, then as much of the rest of the document as its targets need: at least one token."""
    length: int
    """How many positions it takes."""


def lay_out(sequences: Sequence[Sequence[Piece]], length: int, mtp_depth: int = 0) -> Batch:
    """One row of `length` positions for each list of pieces, padded at its end.

    Positions restart in each piece, and attention is causal within it. A target that would lie beyond its piece's
    `tokens` has weight 0.
    """
    pieces = [piece for sequence in sequences for piece in sequence]
    filled = np.array([sum(piece.length for piece in sequence) for sequence in sequences], np.int64)
    lengths = np.array([piece.length for piece in pieces], np.int64)
    sizes = np.array([len(piece.tokens) for piece in pieces], np.int64)
    if (filled > length).any():
        raise ValueError(f"Pieces of {filled.max()} positions in all do not fit in a sequence of {length}.")
    if (sizes <= lengths).any():
        raise ValueError("A piece needs at least one token more than its length, as its last target.")

    real = np.arange(length) < filled[:, None]

    def spread(values: np.ndarray) -> np.ndarray:
        """From one value for each real position to [batch, length], with 0 on padding."""
        rows = np.zeros(real.shape, values.dtype)
        rows[real] = values
        return rows

    position = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    # Index 0 is a spare token, which padding and weightless targets read.
    tokens = np.concatenate([[0], *(piece.tokens for piece in pieces)], dtype=np.int64)
    inputs = spread(np.repeat(1 + sizes.cumsum() - sizes, lengths) + position)
    tokens_left = spread(np.repeat(sizes, lengths) - position)
    rows_left = spread(np.repeat(lengths, lengths) - position)

    steps = range(1, mtp_depth + 2)
    has_target = [step < tokens_left for step in steps]
    targets = [tokens[(inputs + step) * present] for step, present in zip(steps, has_target, strict=True)]
    row = np.arange(length) * real
    return Batch(
        tokens=torch.from_numpy(tokens[inputs]),
        positions=torch.from_numpy(np.stack([spread(position)] * 3, axis=-1, dtype=np.float32)),
        intervals=torch.from_numpy(np.stack([row, row + rows_left], axis=-1, dtype=np.int32)).unsqueeze(2),
        targets=torch.from_numpy(np.stack(targets, axis=-1)),
        weights=torch.from_numpy(np.stack(has_target, axis=-1, dtype=np.float32)),
        real=torch.from_numpy(real),
    )


def batch_from_tokens(token_ids: Tensor, mtp_depth: int = 0) -> Batch:
    """Each row of `token_ids` [batch, length + 1] as one document. The batch is on the device of `token_ids`."""
    length = token_ids.shape[1] - 1
    rows = [[Piece(row, length)] for row in token_ids.cpu().numpy()]
    return lay_out(rows, length, mtp_depth).to(token_ids.device)
