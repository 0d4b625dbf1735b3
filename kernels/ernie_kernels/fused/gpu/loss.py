"""Logit statistics on a GPU: cuBLAS makes a tile of fp32 logits, and a Triton program takes each of its rows."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from ernie_kernels.fused.loss import ALIGNMENT
from ernie_kernels.fused.statistics import join_shards

# Backward adds to both gradients once per tile. With both sides this long, that costs little beside the products.
TILE_TOKENS = 4096
TILE_WORDS = 8192


def statistics_forward(
    hidden: Tensor, weight: Tensor, targets: Tensor, statistics: Tensor, scale: float, kept: Tensor | None = None
) -> None:
    shards = statistics.new_empty(triton.cdiv(len(weight), TILE_WORDS), *statistics.shape)
    for tokens, words, logits in _tiles(hidden, weight, torch.float32, kept):
        _multiply(hidden[tokens], weight[words].T, logits, add=False)
        out = shards[words.start // TILE_WORDS, tokens]
        _row_statistics[(len(logits),)](logits, targets[tokens], out, scale, words.start, **_row_shape(logits))
    torch.stack(join_shards(shards), -1, out=statistics)


def statistics_backward(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    terms: Tensor,
    grad_hidden: Tensor,
    grad_weight: Tensor | None,
    scale: float,
    kept: Tensor | None = None,
) -> None:
    """Adds to the fp32 gradients, given each token's `terms` [4, tokens]: log_sum, base, slope and hit."""
    tiles = zip(_tiles(hidden, weight, torch.float32, kept), _tiles(hidden, weight, hidden.dtype), strict=True)
    for (tokens, words, logits), (_, _, grad) in tiles:
        if kept is None:
            _multiply(hidden[tokens], weight[words].T, logits, add=False)
        _row_gradient[(len(logits),)](
            logits, targets[tokens], terms[:, tokens], grad, scale, words.start, len(hidden), **_row_shape(logits)
        )
        _multiply(grad, weight[words], grad_hidden[tokens], add=True)
        if grad_weight is not None:
            _multiply(grad.T, hidden[tokens], grad_weight[words], add=True)


def _tiles(
    hidden: Tensor, weight: Tensor, dtype: torch.dtype, kept: Tensor | None = None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each tile's tokens, words and memory. In `kept` the tiles lie end to end; without it they share one place."""

    def stride(words: int) -> int:
        """So that an odd vocabulary keeps loads aligned."""
        return triton.cdiv(min(words, TILE_WORDS), ALIGNMENT) * ALIGNMENT

    size = min(len(hidden), TILE_TOKENS) * stride(len(weight))
    memory, start = hidden.new_empty(size, dtype=dtype) if kept is None else kept.flatten(), 0
    for first_word in range(0, len(weight), TILE_WORDS):
        for first_token in range(0, len(hidden), TILE_TOKENS):
            rows, columns = min(TILE_TOKENS, len(hidden) - first_token), min(TILE_WORDS, len(weight) - first_word)
            tile = memory[start : start + rows * stride(columns)].view(rows, -1)
            yield slice(first_token, first_token + rows), slice(first_word, first_word + columns), tile[:, :columns]
            start += 0 if kept is None else tile.numel()


def _multiply(left: Tensor, right: Tensor, out: Tensor, *, add: bool) -> Tensor:
    """Writes `left @ right` to the fp32 `out`, or adds it."""
    if left.is_cpu:
        # Under the interpreter. Only cuBLAS multiplies 16-bit factors into fp32.
        product = torch.mm(left.float(), right.float(), out=out.new_empty(out.shape))
        return out.add_(product) if add else out.copy_(product)
    if left.dtype == torch.float32:
        return torch.addmm(out, left, right, beta=int(add), out=out)
    return torch.addmm(out, left, right, out_dtype=torch.float32, beta=int(add), out=out)


def _row_shape(logits: Tensor) -> dict[str, int]:
    block = triton.next_power_of_2(max(logits.shape[1], ALIGNMENT))
    return {"words": logits.shape[1], "stride": logits.stride(0), "block": block, "num_warps": max(1, block // 1024)}


@triton.jit(do_not_specialize=["first_word"], do_not_specialize_on_alignment=["targets", "out"])
def _row_statistics(
    logits: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    scale: float,
    first_word: int,
    words: tl.constexpr,
    stride: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, word = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    row, target = logits + token * stride, tl.load(targets + token) - first_word
    # Masking the load at an odd number of words would split it into single elements.
    values = tl.where(word < words, tl.load(row + word, word < stride) * scale, -float("inf"))
    peak = tl.max(values, 0)
    weights = tl.exp(values - peak)
    total = tl.sum(weights, 0)
    tl.store(out + 3 * token, peak + tl.log(total))
    tl.store(out + 3 * token + 1, tl.load(row + target, (target >= 0) & (target < words), other=0.0) * scale)
    tl.store(out + 3 * token + 2, peak + tl.sum(tl.where(word < words, weights * (values - peak), 0.0), 0) / total)


@triton.jit(do_not_specialize=["first_word", "tokens"], do_not_specialize_on_alignment=["targets", "terms"])
def _row_gradient(
    logits: tl.tensor,
    targets: tl.tensor,
    terms: tl.tensor,
    grad: tl.tensor,
    scale: float,
    first_word: int,
    tokens: int,
    words: tl.constexpr,
    stride: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Also writes past the row's words, where nothing reads."""
    token, word = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    log_sum, base = tl.load(terms + token), tl.load(terms + token + tokens)
    slope, hit = tl.load(terms + token + 2 * tokens), tl.load(terms + token + 3 * tokens)
    values = tl.load(logits + token * stride + word, word < stride) * scale
    result = tl.exp(values - log_sum) * (base + slope * values)
    result += tl.where(word == tl.load(targets + token) - first_word, hit, 0.0)
    tl.store(grad + token * stride + word, result, word < stride)
