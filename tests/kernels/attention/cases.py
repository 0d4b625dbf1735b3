"""Inputs for the attention tests, and the comparison with the plain reference."""

import mmap

import torch

from ernie_kernels import ColumnMask, flashmask_attention
from ernie_kernels.attention import reference
from tests.support.ops import outputs_and_gradients

# The error allowed, relative to the largest element: a few roundings in that type.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def make_qkv(queries, keys, *, batch=1, heads=2, kv_heads=1, dim=32, dtype=torch.bfloat16, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = (queries, heads), (keys, kv_heads), (keys, kv_heads)
    return [torch.randn(batch, *shape, dim, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def make_paged(lengths, *, heads=4, kv_heads=2, dim=32, page_size=16, dtype=torch.bfloat16, device="cpu", seed=0):
    """Shuffled pages in the halves of one cache. Unused slots hold NaN, and unused entries of the table no page."""
    generator = torch.Generator().manual_seed(seed)
    counts = [-(-length // page_size) for length in lengths]
    cache = torch.full((sum(counts) + 1, page_size, 2, kv_heads, dim), torch.nan)
    table = torch.full((len(lengths), max(counts, default=0)), 2**30)
    for row, pages in enumerate(torch.randperm(sum(counts), generator=generator).split(counts)):
        table[row, : len(pages)], key = pages, torch.arange(lengths[row])
        cache[pages[key // page_size], key % page_size] = torch.randn(len(key), 2, kv_heads, dim, generator=generator)
    q = torch.randn(len(lengths), heads, dim, generator=generator).to(device, dtype)
    return q, *cache.to(device, dtype).unbind(2), table.int().to(device), torch.tensor(lengths).int().to(device)


def reserve(size, device):
    """bf16 [size]. On a CPU, the system gives memory only to the pages that are touched."""
    if device.type == "cpu":
        return torch.frombuffer(mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE), dtype=torch.bfloat16)
    return torch.empty(size, dtype=torch.bfloat16, device=device)


def random_intervals(queries, keys, ranges, batch=1, seed=0):
    """Intervals that overlap, are reversed and overhang. The first 128 keys share most rows, to make full tiles."""
    generator = torch.Generator().manual_seed(seed)
    intervals = torch.randint(-10, queries + 10, (batch, keys, ranges, 2), generator=generator, dtype=torch.int32)
    intervals[:, :128, -1] = torch.tensor([queries // 3, queries + 5])
    return intervals


def random_mask(queries, keys, ranges=2, batch=1, device="cpu", seed=0):
    return ColumnMask(random_intervals(queries, keys, ranges, batch, seed).to(device), queries)


def attend(mask, scale=None):
    return lambda q, k, v: flashmask_attention(q, k, v, mask, scale=scale, return_lse=True)


def check_against_reference(q, k, v, mask, scale=None):
    """Compares the output, the lse and all gradients with the fp64 reference's, and returns them."""
    actual = outputs_and_gradients(attend(mask, scale), q, k, v)
    exact = [x.detach().double().requires_grad_() for x in (q, k, v)]
    expected = outputs_and_gradients(lambda *qkv: reference.attention(*qkv, mask.to_dense(), scale), *exact)
    assert [x.dtype for x in actual] == [q.dtype, torch.float32, q.dtype, q.dtype, q.dtype]
    for name, ours, theirs in zip(("out", "lse", "grad_q", "grad_k", "grad_v"), actual, expected, strict=True):
        allowed = TOLERANCE[ours.dtype] * theirs.nan_to_num(neginf=0).abs().max().item()
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=allowed, msg=lambda text, n=name: f"{n}: {text}")
    return actual
