import os

import pytest

from megatron_ernie.memory.allocator import use_expandable_segments

OLD, NEW, ON = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "expandable_segments:True"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {NEW: ON}),
        ({OLD: ""}, {OLD: ON}),
        ({OLD: "roundup_power2_divisions:[256:1,>:8]"}, {OLD: f"roundup_power2_divisions:[256:1,>:8],{ON}"}),
        ({NEW: "max_split_size_mb:64, expandable_segments:False"}, None),
        ({OLD: "backend:cudaMallocAsync"}, None),
    ],
)
def test_expandable_segments_are_on_unless_the_user_has_chosen(before, after, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(before))
    use_expandable_segments()
    assert os.environ == (after or before)
