"""FlashMask attention, routed experts and fused layers as PyTorch ops: Triton on a GPU, C++ on a CPU."""

from ernie_kernels.attention import ColumnMask, decode_attention, flashmask_attention
from ernie_kernels.fused.activation import swiglu
from ernie_kernels.fused.loss import linear_cross_entropy, logit_statistics
from ernie_kernels.fused.norm import add_rms_norm, rms_norm
from ernie_kernels.fused.rotary import rotary_table, uni_rope
from ernie_kernels.fused.statistics import TokenScores, merge_statistics
from ernie_kernels.huggingface import register_with_transformers
from ernie_kernels.moe.experts import moe_experts
from ernie_kernels.moe.fp8 import QuantizedExperts, dequantize_rows, quantize_experts, quantize_rows
from ernie_kernels.moe.packing import Packing
from ernie_kernels.moe.router import count_experts, route
from ernie_kernels.replay import Recording

__all__ = [
    "ColumnMask",
    "Packing",
    "QuantizedExperts",
    "Recording",
    "TokenScores",
    "add_rms_norm",
    "count_experts",
    "decode_attention",
    "dequantize_rows",
    "flashmask_attention",
    "linear_cross_entropy",
    "logit_statistics",
    "merge_statistics",
    "moe_experts",
    "quantize_experts",
    "quantize_rows",
    "register_with_transformers",
    "rms_norm",
    "rotary_table",
    "route",
    "swiglu",
    "uni_rope",
]
