"""The Triton kernels. Widths are compile-time constants, and the number of rows never is."""

from ernie_kernels.fused.gpu.activation import swiglu_backward, swiglu_forward
from ernie_kernels.fused.gpu.loss import statistics_backward, statistics_forward
from ernie_kernels.fused.gpu.norm import rms_norm_backward, rms_norm_forward
from ernie_kernels.fused.gpu.rotary import rotate_pairs

__all__ = [
    "rms_norm_backward",
    "rms_norm_forward",
    "rotate_pairs",
    "statistics_backward",
    "statistics_forward",
    "swiglu_backward",
    "swiglu_forward",
]
