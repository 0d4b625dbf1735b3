import numpy as np
import pytest
import torch

from megatron_ernie.sequence.layout import Piece, batch_from_tokens, lay_out


def test_a_small_batch_is_laid_out_as_written_by_hand():
    whole = Piece(np.array([1, 10, 11, 2]), 3)
    cut = Piece(np.array([1, 20, 21, 22]), 2)
    batch = lay_out([[whole, cut], [cut]], 5, mtp_depth=1)

    assert batch.tokens[0].tolist() == [1, 10, 11, 1, 20]
    assert batch.positions[0].tolist() == [[n] * 3 for n in (0, 1, 2, 0, 1)]
    assert batch.intervals[0, :, 0].tolist() == [[0, 3], [1, 3], [2, 3], [3, 5], [4, 5]]
    assert batch.weights[0].tolist() == [[1, 1], [1, 1], [1, 0], [1, 1], [1, 1]]
    assert (batch.targets * batch.weights)[0].tolist() == [[10, 11], [11, 2], [2, 0], [20, 21], [21, 22]]
    assert batch.real.tolist() == [[True] * 5, [True] * 2 + [False] * 3]
    assert {name: (value.dtype, tuple(value.shape)) for name, value in batch.tensors().items()} == {
        "tokens": (torch.int64, (2, 5)),
        "positions": (torch.float32, (2, 5, 3)),
        "intervals": (torch.int32, (2, 5, 1, 2)),
        "targets": (torch.int64, (2, 5, 2)),
        "weights": (torch.float32, (2, 5, 2)),
        "real": (torch.bool, (2, 5)),
    }


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_random_pieces_match_a_position_by_position_reference(depth):
    random, length = np.random.default_rng(depth), 24
    sequences = [
        [Piece(random.integers(1, 99, n + random.integers(1, 6)), n) for n in random.integers(1, 7, count)]
        for count in [0, 1, 2, 3, 4] * 4
    ]
    batch = lay_out(sequences, length, depth)

    for number, pieces in enumerate(sequences):
        visible, row = torch.zeros(length, length, dtype=torch.bool), 0
        for piece in pieces:
            for position in range(piece.length):
                future = piece.tokens[position + 1 : position + depth + 2].tolist()
                assert batch.tokens[number, row] == piece.tokens[position]
                assert batch.positions[number, row].tolist() == [position] * 3
                assert batch.targets[number, row, : len(future)].tolist() == future
                assert batch.weights[number, row].tolist() == [1] * len(future) + [0] * (depth + 1 - len(future))
                visible[row, row - position : row + 1] = True
                row += 1
        queries, (start, end) = torch.arange(length)[:, None], batch.intervals[number, :, 0].T
        assert torch.equal((start <= queries) & (queries < end), visible)
        assert batch.real[number].tolist() == [True] * row + [False] * (length - row)
        assert not batch.weights[number, row:].any()


def test_each_row_of_token_ids_is_one_document():
    ids = torch.arange(10, 20).view(2, 5)
    batch = batch_from_tokens(ids, mtp_depth=1)
    assert torch.equal(batch.tokens, ids[:, :-1])
    assert torch.equal(batch.targets[..., 0], ids[:, 1:])
    assert torch.equal(batch.targets[:, :-1, 1], ids[:, 2:])
    assert batch.weights[1].tolist() == [[1, 1], [1, 1], [1, 1], [1, 0]]
    assert batch.intervals[1, :, 0].tolist() == [[0, 4], [1, 4], [2, 4], [3, 4]]


@pytest.mark.parametrize("rows", [0, 2])
def test_a_batch_may_hold_nothing(rows):
    batch = lay_out([[]] * rows, 4, 1)
    assert batch.targets.shape == (rows, 4, 2)
    assert not batch.real.any()


@pytest.mark.parametrize(
    ("piece", "cause"), [(Piece(np.arange(9), 5), "do not fit"), (Piece(np.arange(3), 3), "target")]
)
def test_impossible_pieces_are_refused(piece, cause):
    with pytest.raises(ValueError, match=cause):
        lay_out([[piece]], 4)
