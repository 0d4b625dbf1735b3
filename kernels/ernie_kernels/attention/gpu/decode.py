"""Decoding in Triton. Programs share a long context in spans, and a second kernel merges their sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ernie_kernels.attention.gpu.blocks import INFINITY, LOG2_E, multiply

SPANS = tl.constexpr(16)
SPAN_UNIT = tl.constexpr(256)
HEADS = tl.constexpr(16)
"""A program takes this many query heads of one KV head: the fewest rows that tensor cores multiply."""


def decode_attention(
    q: Tensor, key_cache: Tensor, value_cache: Tensor, page_table: Tensor, lengths: Tensor, scale: float, out: Tensor
) -> None:
    (rows, heads, dim), (pages, page_size, kv_heads, _), max_pages = q.shape, key_cache.shape, page_table.shape[1]
    group, width = heads // kv_heads, max(16, triton.next_power_of_2(dim))
    step = 16 if q.dtype == torch.float32 or width > 128 else 64
    spans = max(1, min(SPANS.value, triton.cdiv(max_pages * page_size, SPAN_UNIT.value)))
    parts = q.new_empty(rows, heads, spans, dim, dtype=torch.float32)
    log_sums = q.new_empty(rows, heads, spans, dtype=torch.float32)
    _attend_span[rows, kv_heads * triton.cdiv(group, HEADS.value), spans](
        q, key_cache, key_cache.stride()[:3], value_cache, value_cache.stride()[:3], page_table, lengths, parts,
        log_sums, scale, pages, max_pages, page_size, heads, group, dim, width, step, num_stages=3,
    )  # fmt: skip
    _merge_spans[rows, heads](parts, log_sums, out, spans, dim, width)


@triton.jit(do_not_specialize=["pages", "max_pages"], do_not_specialize_on_alignment=["page_table", "lengths"])
def _attend_span(
    q: tl.tensor, keys: tl.tensor, key_strides: tl.tuple, values: tl.tensor, value_strides: tl.tuple,
    page_table: tl.tensor, lengths: tl.tensor, parts: tl.tensor, log_sums: tl.tensor, scale: tl.tensor,
    pages: tl.tensor, max_pages: tl.tensor, page_size: tl.constexpr, heads: tl.constexpr, group: tl.constexpr,
    dim: tl.constexpr, width: tl.constexpr, step: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the attention over one span, and its log-sum-exp in base 2: -inf if it is empty, NaN if it is invalid."""
    row, blocks = tl.program_id(0).to(tl.int64), (group + HEADS - 1) // HEADS
    kv_head, member = (tl.program_id(1) // blocks).to(tl.int64), tl.program_id(1) % blocks * HEADS + tl.arange(0, HEADS)
    head, column = row * heads + kv_head * group + member, tl.arange(0, width)[None, :]
    inside = (member < group)[:, None] & (column < dim)
    length = tl.load(lengths + row)
    valid = (length >= 0) & (length <= max_pages.to(tl.int64) * page_size)
    length = tl.where(valid, length, 0)
    # The spans follow from the row's length alone, and so does the order of its sums.
    span = tl.cdiv(length, SPANS * SPAN_UNIT) * SPAN_UNIT
    begin = tl.program_id(2) * span
    end = tl.minimum(begin + span, length)
    q_rows = tl.load(q + head[:, None] * dim + column, inside, 0.0)
    peak, total = tl.full([HEADS], -INFINITY, tl.float32), tl.zeros([HEADS], tl.float32)
    sums = tl.zeros([HEADS, width], tl.float32)

    for start in range(begin, end, step):
        key = start + tl.arange(0, step)
        page = tl.load(page_table + row * max_pages + key // page_size, key < end, -1).to(tl.int64)
        slot, known = (key % page_size).to(tl.int64), (page >= 0) & (page < pages)
        stored = known[:, None] & (column < dim)
        key_at = page * key_strides[0] + slot * key_strides[1] + kv_head * key_strides[2]
        value_at = page * value_strides[0] + slot * value_strides[1] + kv_head * value_strides[2]
        scores = multiply(q_rows, tl.load(keys + key_at[:, None] + column, stored, 0.0).T) * (scale * LOG2_E)
        scores = tl.where(known[None, :], scores, tl.where(key < end, float("nan"), -INFINITY)[None, :])
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        sums = multiply(weights, tl.load(values + value_at[:, None] + column, stored, 0.0), sums * decay[:, None])

    part = head * tl.num_programs(2) + tl.program_id(2)
    tl.store(log_sums + part, tl.where(valid, peak + tl.log2(total), float("nan")), member < group)
    tl.store(parts + part[:, None] * dim + column, sums / total[:, None], inside & (begin < end))


@triton.jit(do_not_specialize=["spans"])
def _merge_spans(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, spans: tl.tensor, dim: tl.constexpr, width: tl.constexpr
) -> None:
    head = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    span, column = tl.arange(0, SPANS), tl.arange(0, width)
    log_sum = tl.load(log_sums + head * spans + span, span < spans, -INFINITY)
    written = (log_sum > -INFINITY)[:, None] & (column < dim)[None, :]
    sums = tl.load(parts + (head * spans + span)[:, None] * dim + column[None, :], written, 0.0)
    weights = tl.where(log_sum == -INFINITY, 0.0, tl.exp2(log_sum - tl.max(log_sum, 0)))
    total = tl.sum(weights, 0)
    result = tl.sum(sums * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(out + head * dim + column, result.to(out.dtype.element_ty), column < dim)
