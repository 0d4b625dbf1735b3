"""Random documents, and the masks that they get, against the rules written out for each pair of rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from ernie_kernels import ColumnMask, flashmask_attention
from megatron_ernie.sequence.document import Heard, Spoken
from megatron_ernie.sequence.layout import lay_out
from tests.support.documents import codes, drawn, seen, text


class Row(NamedTuple):
    document: int
    part: int
    block: int
    """Rows of one block see each other."""
    frame: int = 0
    reach: float = np.inf
    """The last frame of its part that sees it."""


def random_part(random):
    """A part, and the block, frame and reach of each of its rows."""
    kind, count = random.integers(5), int(random.integers(1, 7))
    grid = tuple(random.integers(1, 5, 2).tolist())
    if kind < 3:
        part = [text(random, length=count), Heard(codes(random, count + 1)), Spoken(codes(random, count))][kind]
        return part, [(row,) for row in range(count + 1)]
    if kind == 3:
        area = (grid[0] + 1) // 2 * ((grid[1] + 1) // 2)
        return seen(random, count, grid), [(group,) for group in range((count + 3) // 4) for _ in range(area)]
    hidden = frozenset(np.flatnonzero(random.random(count) < 0.3).tolist())
    part = replace(
        drawn(random, count, grid, closed=random.random() < 0.5), window=random.integers(1, 4), hidden=hidden
    )
    blocks = [(frame, rows * columns) for frame in range(count) for rows, columns in (*part.grids, grid)]
    return part, [
        (block, frame, frame if frame in hidden else frame + part.window)
        for block, (frame, area) in enumerate(blocks if part.closed else blocks[:-1])
        for _ in range(area)
    ]


def random_sequence(random):
    documents, rows = [], []
    for document in range(random.integers(4)):
        parts = [random_part(random) for _ in range(random.integers(1, 4))]
        documents.append([part for part, _ in parts])
        rows += [Row(document, number, *row) for number, (_, own) in enumerate(parts) for row in own]
    return documents, rows


def sees(query, key):
    if query.document != key.document or query.part != key.part:
        return query.document == key.document and key.part < query.part
    return key.block <= query.block and query.frame <= key.reach


def dense(rows, length):
    mask = torch.zeros(length, length, dtype=torch.bool)
    mask[: len(rows), : len(rows)] = torch.tensor([[sees(query, key) for key in rows] for query in rows], dtype=bool)
    return mask


@pytest.mark.parametrize("seed", range(20))
def test_any_layout_is_masked_and_attended_as_the_rules_say(seed):
    random = np.random.default_rng(seed)
    sequences, rows = zip(*(random_sequence(random) for _ in range(2)), strict=True)
    length = max(map(len, rows)) + int(random.integers(1, 9))
    batch, expected = lay_out(sequences, length), torch.stack([dense(own, length) for own in rows])
    mask = ColumnMask(batch.intervals)
    assert torch.equal(mask.to_dense(), expected)
    assert torch.equal(batch.real, expected.any(-1))
    assert torch.equal(
        ColumnMask(batch.padded(3).join().intervals).to_dense()[0], torch.block_diag(*expected, dense([], length))
    )

    q, k, v = torch.from_numpy(random.standard_normal((3, 2, length, 1, 16), np.float32))
    scores = (q[:, :, 0] @ k[:, :, 0].mT / 4).masked_fill(~expected, -torch.inf)
    torch.testing.assert_close(
        flashmask_attention(q, k, v, mask)[:, :, 0], scores.softmax(-1).nan_to_num() @ v[:, :, 0]
    )


@pytest.mark.parametrize("seed", range(20))
def test_any_intervals_show_each_key_to_just_their_rows(seed):
    """They may be empty, overlap, come in any order and reach outside the queries."""
    random = np.random.default_rng(seed)
    queries, keys, ranges = random.integers(1, [300, 300, 4]).tolist()
    starts = random.integers(-20, queries + 20, (keys, ranges))
    starts = np.sort(starts, axis=0) if seed % 2 else starts  # Sorted ones leave whole tiles empty or full.
    intervals = np.stack([starts, starts + random.integers(-3, random.choice([9, 300]), starts.shape)], axis=-1)
    expected = torch.zeros(queries, keys, dtype=torch.bool)
    for key, own in enumerate(intervals.clip(min=0).tolist()):
        for start, end in own:
            expected[start:end, key] = True
    mask = ColumnMask(torch.from_numpy(intervals).int()[None], queries)
    assert torch.equal(mask.to_dense()[0], expected) and mask.visible_pairs() == expected.sum()

    q, k, v = (torch.from_numpy(random.standard_normal((rows, 16), np.float32)) for rows in (queries, keys, keys))
    out = flashmask_attention(*(each[None, :, None] for each in (q, k, v)), mask)[0, :, 0]
    torch.testing.assert_close(out, (q @ k.T / 4).masked_fill(~expected, -torch.inf).softmax(-1).nan_to_num() @ v)
