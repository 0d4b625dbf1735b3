"""The Triton kernels. Each function fills the contiguous tensors that it is given last.

Widths and the number of experts are compile-time constants. The number of tokens and top-k never are.
"""

from ernie_kernels.moe.gpu.casts import convert_rows, quantize_weights
from ernie_kernels.moe.gpu.permutation import combine, count, sort
from ernie_kernels.moe.gpu.products import project, project_back, project_up
from ernie_kernels.moe.gpu.router import route, route_backward
from ernie_kernels.moe.gpu.weight_gradient import weight_gradients

__all__ = [
    "combine",
    "convert_rows",
    "count",
    "project",
    "project_back",
    "project_up",
    "quantize_weights",
    "route",
    "route_backward",
    "sort",
    "weight_gradients",
]
