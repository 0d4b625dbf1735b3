"""The Triton forward kernel: a running softmax over the live tiles of one block of queries."""

import triton
import triton.language as tl

from ernie_kernels.attention.gpu import blocks
from ernie_kernels.attention.gpu.blocks import INFINITY, LOG2_E, load_rows, multiply


@triton.jit(do_not_specialize=blocks.SIZES)
def attend(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    out: tl.tensor, lse: tl.tensor, bounds: tl.tensor, lists: tl.tensor, scale: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, heads: tl.tensor, masks: tl.tensor, together: tl.tensor, tiling: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, start, tile_list = blocks.locate(lists, queries, keys, heads, masks, together, tiling)
    query = start + tl.arange(0, tiling.block)
    q_rows = load_rows(q, q_strides, (batch, start, head), queries, tiling.block, True, tiling)
    log2_scale = scale * LOG2_E
    # A finite start keeps NaN out of the rows that have seen no key yet.
    peak = tl.full([tiling.block], -3e38, tl.float32)
    total = tl.full([tiling.block], 0, tl.float32)
    sums = tl.full([tiling.block, tiling.width], 0, tl.float32)

    for partial in tl.static_range(2):
        first, end = blocks.find_steps(tile_list, partial, tiling.steps_per_tile)
        key_start = blocks.find_start(tile_list, first, end, tiling.steps_per_tile, tiling)
        for step in range(first, end):
            place = (batch, key_start, head // tiling.group)
            scores = multiply(q_rows, load_rows(k, k_strides, place, keys, tiling.step, partial, tiling).T)
            if partial:
                key = key_start + tl.arange(0, tiling.step)
                visible = blocks.find_visible(bounds, batch % masks, query[:, None], key[None, :], keys, tiling)
                scores = tl.where(visible, scores, -INFINITY)
            new_peak = tl.maximum(peak, tl.max(scores, 1) * log2_scale)
            weights = tl.exp2(scores * log2_scale - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            v_rows = load_rows(v, v_strides, place, keys, tiling.step, partial, tiling)
            sums = multiply(weights, v_rows, sums * decay[:, None])
            key_start = blocks.find_start(tile_list, step + 1, end, tiling.steps_per_tile, tiling)

    inverse = tl.where(total == 0, 0.0, 1 / total)
    blocks.store_rows(out, sums * inverse[:, None], (batch, start, head), queries, heads, tiling)
    lse += (batch * heads + head).to(tl.int64) * queries
    tl.store(lse + query, (peak + tl.log2(total)) / LOG2_E, query < queries)
