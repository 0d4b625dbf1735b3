"""The benchmark is fair only if its masks are what their names say, and each peer is given the same one."""

from random import Random

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

from benchmarks import attention, masks
from benchmarks.measure import Options
from ernie_kernels import ColumnMask


@pytest.mark.parametrize("name", [*masks.ERNIE, *masks.FLASHMASK])
def test_every_peer_is_given_the_same_mask(name):
    (pattern,), (again,) = masks.generate(name, 700, 1), masks.generate(name, 700, 1)
    assert torch.equal(pattern.intervals, again.intervals)
    visible = ColumnMask(pattern.intervals[None]).to_dense()[0]
    assert visible.diagonal().all() or name == "QK-sparse"
    sees = attention.read_intervals(pattern.intervals[None])
    assert torch.equal(create_mask(sees, 1, 1, 700, 700, "cpu")[0, 0], visible)
    if pattern.documents:
        described = torch.block_diag(*(torch.ones(size, size) for size in pattern.documents))
        described = described.tril().triu(1 - (pattern.window or 700)) if pattern.causal else described
        assert torch.equal(described.bool(), visible)


def test_video_frame_sees_a_window_of_frames_and_later_text_sees_them_all(monkeypatch):
    monkeypatch.setattr(masks, "HIDDEN_FRAME_CHANCE", 0)
    monkeypatch.setattr(masks, "_caption", lambda random: [1] * 3)
    visible = ColumnMask(masks._video(2048, Random(0))[None]).to_dense()[0]
    sizes = torch.tensor([1, 4, 16, 36, 36])
    frames = (len(visible) - 6) // int(sizes.sum())
    group = torch.arange(5 * frames).repeat_interleave(sizes.repeat(frames))
    expected = torch.ones_like(visible).tril()
    expected[3:-3, 3:-3] = (group[:, None] >= group) & (group[:, None] // 5 - group // 5 <= masks.FRAME_WINDOW)
    assert frames > masks.FRAME_WINDOW + 1
    assert torch.equal(visible, expected)


@pytest.mark.parametrize("name", ["packed text", "causal"])
def test_cpu_peers_compute_what_we_do(name):
    case = attention.Case(name, 256, 16, 8, torch.device("cpu"))
    expected = case.step(attention.ours(case))()
    peers = [peer for peer in attention.choose_peers(case, Options(torch.device("cpu"))).values() if callable(peer)]
    assert peers
    for set_up in peers:
        torch.testing.assert_close(case.step(set_up())(), expected, rtol=0.02, atol=0.05)
