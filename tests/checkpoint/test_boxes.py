"""Whatever boxes one layout stores, any other reads the whole tensors' values."""

import math
import tempfile
import warnings
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ernie.checkpoint.boxes import StoredTensors, write_boxes, write_index
from megatron_ernie.checkpoint.manifest import CHECKPOINT, FILE_NAME
from megatron_ernie.checkpoint.metadata import write_metadata
from megatron_ernie.formats import DamagedError
from megatron_ernie.parallel.sharding import Box, boxes_of_range
from tests.support.damage import flip

RANKS = 4


def part(whole, offsets, sizes):
    for dim, (start, size) in enumerate(zip(offsets, sizes, strict=True)):
        whole = whole.narrow(dim, start, size)
    return whole


def cuts(size):
    """Up to three stretches of `range(size)`, of which some may be empty."""
    return st.lists(st.integers(0, size), max_size=2).map(lambda inner: list(pairwise([0, *sorted(inner), size])))


@st.composite
def layouts(draw, shape):
    """A tensor as the trainer holds it: split along one dimension, and each shard then into ranges of elements."""
    dim, found = draw(st.integers(0, len(shape) - 1)), []
    for start, stop in draw(cuts(shape[dim])):
        shard = (*shape[:dim], stop - start, *shape[dim + 1 :])
        for elements in draw(cuts(math.prod(shard))):
            for offsets, sizes in boxes_of_range(shard, *elements):
                found.append((tuple(at + start * (axis == dim) for axis, at in enumerate(offsets)), sizes))
    return found


@st.composite
def any_box(draw, shape):
    offsets = tuple(draw(st.integers(0, size - 1)) for size in shape)
    return offsets, tuple(draw(st.integers(0, size - at)) for size, at in zip(shape, offsets, strict=True))


def save(folder, by_rank):
    written = [each for rank, boxes in enumerate(by_rank) for each in write_boxes(folder, rank, boxes)]
    write_metadata(folder, write_index(folder, written))
    CHECKPOINT.write(folder / FILE_NAME, {}, covers=[folder / "tensors.json"])


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=3).map(tuple), min_size=1, max_size=2), st.data())
def test_any_layout_and_pytorchs_own_loader_read_what_any_layout_wrote(shapes, data):
    wholes = {f"t{n}": torch.arange(math.prod(shape)).view(shape) + n / 2 for n, shape in enumerate(shapes)}
    by_rank, wanted = [[] for _ in range(RANKS)], []
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16]))
    for (name, whole), shape in zip(wholes.items(), shapes, strict=True):
        for offsets, sizes in data.draw(layouts(shape)):
            values = part(whole, offsets, sizes).clone(memory_format=torch.contiguous_format)
            by_rank[data.draw(st.integers(0, RANKS - 1))].append(Box(name, shape, offsets, values))
        for offsets, sizes in [*data.draw(layouts(shape)), data.draw(any_box(shape))]:
            wanted.append(Box(name, shape, offsets, torch.full(sizes, torch.nan, dtype=dtype)))
    theirs = {name: torch.empty_like(whole) for name, whole in wholes.items()}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        save(Path(folder), by_rank)
        StoredTensors(Path(folder)).read(wanted)
        dcp.load(theirs, checkpoint_id=folder, no_dist=True)
    torch.testing.assert_close(theirs, wholes, rtol=0, atol=0)
    for box in wanted:
        assert torch.equal(box.values, part(wholes[box.name], box.offsets, box.values.shape).to(dtype))


@pytest.fixture
def halves(tmp_path):
    save(tmp_path, [[Box("t", (4,), (2 * rank,), torch.full((2,), rank + 1.0))] for rank in range(2)])
    return tmp_path


def test_a_rank_reads_only_the_boxes_that_it_needs(halves):
    (halves / "__0_0.distcp").unlink()
    StoredTensors(halves).read([Box("t", (4,), (2,), values := torch.empty(2))])
    assert values.tolist() == [2, 2]


def test_no_byte_of_a_ranks_file_can_change_unnoticed(halves):
    file, tensors = halves / "__1_0.distcp", StoredTensors(halves)
    for at in range(file.stat().st_size):
        flip(file, at)
        with pytest.raises(DamagedError, match=r"__1_0\.distcp fails its checksum"):
            tensors.read([Box("t", (4,), (3,), torch.empty(1))])
        flip(file, at)
