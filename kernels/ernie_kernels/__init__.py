"""FlashMask attention, routed experts and fused layers as PyTorch ops: Triton on a GPU, C++ on a CPU."""

from ernie_kernels.attention import ColumnMask, flashmask_attention
from ernie_kernels.moe.experts import moe_experts
from ernie_kernels.moe.fp8 import QuantizedExperts, dequantize_rows, quantize_experts, quantize_rows
from ernie_kernels.moe.router import count_experts, route

__all__ = [
    "ColumnMask",
    "QuantizedExperts",
    "count_experts",
    "dequantize_rows",
    "flashmask_attention",
    "moe_experts",
    "quantize_experts",
    "quantize_rows",
    "route",
]
