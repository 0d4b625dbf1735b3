"""The Triton backward kernels. One program owns each row of a gradient, so there are no atomics and no races."""

import triton
import triton.language as tl

from ernie_kernels.attention.gpu import blocks
from ernie_kernels.attention.gpu.blocks import INFINITY, LOG2_E, load_rows, multiply


@triton.jit
def _summarize_queries(
    out: tl.tensor, lse: tl.tensor, grad_lse: tl.tensor, grad_out_rows: tl.tensor, place: tl.tuple,
    queries: tl.tensor, heads: tl.tensor, tiling: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each query's lse in base 2, and the delta that softmax's gradient subtracts. Both are 0 if it sees no key."""
    batch, start, head = place
    query = start + tl.arange(0, tiling.block)
    index = (batch * heads + head).to(tl.int64) * queries + query
    lse_rows = tl.load(lse + index, query < queries, other=-INFINITY)
    offset, inside = blocks.find_dense_rows(place, queries, heads, tiling)
    products = tl.load(out + offset, inside, other=0.0).to(tl.float32) * grad_out_rows.to(tl.float32)
    delta = tl.sum(products, 1) - tl.load(grad_lse + index, query < queries, other=0.0)
    blind = lse_rows == -INFINITY
    return tl.where(blind, 0.0, lse_rows * LOG2_E), tl.where(blind, 0.0, delta)


@triton.jit(do_not_specialize=blocks.SIZES)
def differentiate_queries(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    grad_out: tl.tensor, grad_out_strides: tl.tuple, out: tl.tensor, lse: tl.tensor, grad_lse: tl.tensor,
    summaries: tl.tensor, grad_q: tl.tensor, bounds: tl.tensor, lists: tl.tensor, scale: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, heads: tl.tensor, masks: tl.tensor, together: tl.tensor, tiling: tl.constexpr,
) -> None:  # fmt: skip
    """Writes grad_q, and `summaries` [batch, heads, 2, queries rounded up to tiles] for `differentiate_keys`."""
    batch, head, start, tile_list = blocks.locate(lists, queries, keys, heads, masks, together, tiling)
    own, query = (batch, start, head), start + tl.arange(0, tiling.block)
    q_rows = load_rows(q, q_strides, own, queries, tiling.block, True, tiling)
    grad_out_rows = load_rows(grad_out, grad_out_strides, own, queries, tiling.block, True, tiling)
    log2_lse, delta = _summarize_queries(out, lse, grad_lse, grad_out_rows, own, queries, heads, tiling)
    padded = blocks.round_to_tiles(queries)
    summary = summaries + (batch * heads + head).to(tl.int64) * 2 * padded + query
    tl.store(summary, log2_lse)
    tl.store(summary + padded, delta)
    sums = tl.full([tiling.block, tiling.width], 0, tl.float32)

    for partial in tl.static_range(2):
        first, end = blocks.find_steps(tile_list, partial, tiling.steps_per_tile)
        key_start = blocks.find_start(tile_list, first, end, tiling.steps_per_tile, tiling)
        for step in range(first, end):
            place = (batch, key_start, head // tiling.group)
            k_rows = load_rows(k, k_strides, place, keys, tiling.step, partial, tiling)
            v_rows = load_rows(v, v_strides, place, keys, tiling.step, partial, tiling)
            weights = tl.exp2(multiply(q_rows, k_rows.T) * (scale * LOG2_E) - log2_lse[:, None])
            if partial:
                key = key_start + tl.arange(0, tiling.step)
                visible = blocks.find_visible(bounds, batch % masks, query[:, None], key[None, :], keys, tiling)
                weights = tl.where(visible, weights, 0.0)
            sums = multiply(weights * (multiply(grad_out_rows, v_rows.T) - delta[:, None]), k_rows, sums)
            key_start = blocks.find_start(tile_list, step + 1, end, tiling.steps_per_tile, tiling)

    blocks.store_rows(grad_q, sums * scale, own, queries, heads, tiling)


@triton.jit(do_not_specialize=blocks.SIZES)
def differentiate_keys(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    grad_out: tl.tensor, grad_out_strides: tl.tuple, summaries: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor,
    bounds: tl.tensor, lists: tl.tensor, scale: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, heads: tl.tensor, masks: tl.tensor, together: tl.tensor, tiling: tl.constexpr,
) -> None:  # fmt: skip
    """Writes grad_k and grad_v for one block of keys, summed over all query heads of its KV head."""
    kv_heads = heads // tiling.group
    batch, kv_head, start, tile_list = blocks.locate(lists, keys, queries, kv_heads, masks, together, tiling)
    own, key = (batch, start, kv_head), start + tl.arange(0, tiling.block)
    k_rows = load_rows(k, k_strides, own, keys, tiling.block, True, tiling)
    v_rows = load_rows(v, v_strides, own, keys, tiling.block, True, tiling)
    padded = blocks.round_to_tiles(queries)
    k_sums = tl.full([tiling.block, tiling.width], 0, tl.float32)
    v_sums = tl.full([tiling.block, tiling.width], 0, tl.float32)

    # One flat loop over tiles and heads keeps the pipeline full when the lists are short.
    steps_per_entry: tl.constexpr = tiling.steps_per_tile * tiling.group
    for partial in tl.static_range(2):
        first, end = blocks.find_steps(tile_list, partial, steps_per_entry)
        query_start = blocks.find_start(tile_list, first, end, steps_per_entry, tiling)
        # Several intervals for each key, hoisted out of the loop, would spill.
        for step in tl.range(first, end, disable_licm=partial == 1):
            head = kv_head * tiling.group + step // tiling.steps_per_tile % tiling.group
            place = (batch, query_start, head)
            q_rows = load_rows(q, q_strides, place, queries, tiling.step, partial, tiling)
            grad_out_rows = load_rows(grad_out, grad_out_strides, place, queries, tiling.step, partial, tiling)
            query = query_start + tl.arange(0, tiling.step)
            summary = summaries + (batch * heads + head).to(tl.int64) * 2 * padded + query
            weights = tl.exp2(multiply(k_rows, q_rows.T) * (scale * LOG2_E) - tl.load(summary)[None, :])
            if partial:
                visible = blocks.find_visible(bounds, batch % masks, query[None, :], key[:, None], keys, tiling)
                weights = tl.where(visible, weights, 0.0)
            v_sums = multiply(weights, grad_out_rows, v_sums)
            grad_scores = weights * (multiply(v_rows, grad_out_rows.T) - tl.load(summary + padded)[None, :])
            k_sums = multiply(grad_scores, q_rows, k_sums)
            query_start = blocks.find_start(tile_list, step + 1, end, steps_per_entry, tiling)

    blocks.store_rows(grad_k, k_sums * scale, own, keys, kv_heads, tiling)
    blocks.store_rows(grad_v, v_sums, own, keys, kv_heads, tiling)
