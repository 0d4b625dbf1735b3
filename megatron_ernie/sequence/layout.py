"""From documents to a `Batch`: the one place that decides positions, mask and targets."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_ernie.sequence.batch import Batch, Media, Tally
from megatron_ernie.sequence.document import Document, Drawn, Part, Piece, Seen
from megatron_ernie.sequence.shapes import Grid

__all__ = ["Piece", "batch_from_tokens", "lay_out"]


class Placed(NamedTuple):
    part: Part
    length: int
    sequence: int
    row: int
    document_end: int
    start: int
    """Where its coordinates begin."""


def lay_out(
    sequences: Sequence[Sequence[Piece | Document]], length: int, mtp_depth: int = 0, tally: Tally | None = None
) -> Batch:
    """One row of `length` positions for each list of documents, padded at its end. A lone piece is a document.

    Positions restart in each document, and no document sees another. Text and sound are causal.
    """
    placed = [each for number, documents in enumerate(sequences) for each in _place(documents, number)]
    filled = np.zeros(len(sequences), np.int64)
    for each in placed:
        filled[each.sequence] = each.document_end
    if (filled > length).any():
        raise ValueError(f"Documents of {filled.max()} positions in all do not fit in a sequence of {length}.")
    real = np.arange(length) < filled[:, None]
    tokens, targets, weights = _text(placed, real, mtp_depth)
    positions, intervals = _geometry(placed, real)
    arrays = {"tokens": tokens, "positions": positions, "intervals": intervals, "targets": targets, "weights": weights}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return Batch(**tensors, real=torch.from_numpy(real), media=_media(placed, length), tally=tally)


def batch_from_tokens(token_ids: Tensor, mtp_depth: int = 0) -> Batch:
    """Each row of `token_ids` [batch, length + 1] as one document. The batch is on the device of `token_ids`."""
    length = token_ids.shape[1] - 1
    rows = [[Piece(row, length)] for row in token_ids.cpu().numpy()]
    return lay_out(rows, length, mtp_depth).to(token_ids.device)


def count_indices(part: Part) -> int:
    """How far a part moves the index. What follows a picture lies beyond all of its coordinates."""
    if not isinstance(part, Seen | Drawn):
        return part.length
    frame, grid = part.blocks[-1]
    return max(frame + 1, -(-max(grid) // 2))


def _place(documents: Sequence[Piece | Document], sequence: int) -> Iterator[Placed]:
    row = 0
    for document in documents:
        parts = (document,) if isinstance(document, Piece) else document
        lengths = [part.length for part in parts]
        end, index = row + sum(lengths), 0
        for part, length in zip(parts, lengths, strict=True):
            yield Placed(part, length, sequence, row, end, index)
            row += length
            if row < end:
                index += count_indices(part)


def _text(placed: Sequence[Placed], real: np.ndarray, mtp_depth: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokens, targets and weights. A target that would lie beyond its piece's `tokens` has weight 0."""
    pieces = [each.part for each in placed if isinstance(each.part, Piece)]
    if any(len(piece.tokens) < piece.length + piece.trained for piece in pieces):
        raise ValueError("A piece needs a token for each position and, if it is trained, one more as its last target.")
    lengths = np.array([each.length for each in placed], np.int64)
    sizes = np.array([len(each.part.tokens) if isinstance(each.part, Piece) else 0 for each in placed], np.int64)
    trained = np.array([isinstance(each.part, Piece) and each.part.trained for each in placed], bool)

    offset = _offsets(lengths)
    tokens_left = _spread(np.repeat(sizes, lengths) - offset, real)
    # Index 0 is a spare token, which padding, media and missing targets read.
    tokens = np.concatenate([[0], *(piece.tokens for piece in pieces)], dtype=np.int64)
    inputs = _spread(np.repeat(1 + sizes.cumsum() - sizes, lengths) + offset, real)
    present = [step < tokens_left for step in range(mtp_depth + 2)]
    ids = [tokens[(inputs + step) * there] for step, there in enumerate(present)]
    counted = _spread(np.repeat(trained, lengths), real)
    weights = np.stack([there & counted for there in present[1:]], axis=-1, dtype=np.float32)
    return ids[0], np.stack(ids[1:], axis=-1), weights


def _geometry(placed: Sequence[Placed], real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positions and intervals. Only a generated video needs a second interval: what follows it sees all its frames."""
    lengths, indices, ends = (
        np.array([(each.length, each.start, each.document_end) for each in placed], np.int64).reshape(-1, 3).T
    )
    index = _spread(np.repeat(indices, lengths) + _offsets(lengths), real)
    positions = np.stack([index] * 3, axis=-1, dtype=np.float32)
    has_video = any(isinstance(each.part, Drawn) and each.part.frames > 1 for each in placed)
    intervals = np.zeros((*real.shape, 1 + has_video, 2), np.int32)
    intervals[..., 0, 0] = np.arange(real.shape[1]) * real
    intervals[..., 0, 1] = _spread(np.repeat(ends, lengths), real)
    for part, length, sequence, row, document_end, start in placed:
        if isinstance(part, Seen | Drawn):
            rows, (coordinates, block_starts) = slice(row, row + length), _blocks(tuple(part.blocks))
            positions[sequence, rows] = start + coordinates
            intervals[sequence, rows, 0, 0] = row + block_starts
            if isinstance(part, Drawn) and part.frames > 1:
                intervals[sequence, rows, 0, 1] = row + part.seen_until()
                intervals[sequence, rows, 1] = rows.stop, document_end
    return positions, intervals


@lru_cache(maxsize=256)
def _blocks(blocks: tuple[tuple[int, Grid], ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's (t, h, w), with every grid centred on the last and stretched to it, and its block's first row."""
    coordinates = []
    for frame, grid in blocks:
        axes = ((np.arange(n) + 0.5) * whole / n - whole / 2 for n, whole in zip(grid, blocks[-1][1], strict=True))
        coordinates.append(np.stack(np.meshgrid([frame], *axes, indexing="ij"), axis=-1).reshape(-1, 3))
    areas = np.array([len(each) for each in coordinates])
    return np.concatenate(coordinates), np.repeat(areas.cumsum() - areas, areas)


def _media(placed: Sequence[Placed], length: int) -> dict[str, Media]:
    kinds: dict[str, dict[str, list[np.ndarray]]] = {}
    for part, _, sequence, row, _, _ in placed:
        for kind, (first, values) in {}.items() if isinstance(part, Piece) else part.fields().items():
            rows = sequence * length + row + first + np.arange(len(next(iter(values.values()))))
            for name, value in {"rows": rows, **values}.items():
                kinds.setdefault(kind, {}).setdefault(name, []).append(value)
    joined = (
        (kind, {name: torch.from_numpy(np.concatenate(parts)) for name, parts in kinds[kind].items()})
        for kind in sorted(kinds)
    )
    return {kind: Media(values.pop("rows"), values) for kind, values in joined if len(values["rows"])}


def _offsets(lengths: np.ndarray) -> np.ndarray:
    """Each position's number within its part."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def _spread(values: np.ndarray, real: np.ndarray) -> np.ndarray:
    """From one value for each real position to [batch, length], with 0 on padding."""
    if len(values) == real.size:
        return values.reshape(real.shape)
    rows = np.zeros(real.shape, values.dtype)
    rows[real] = values
    return rows
