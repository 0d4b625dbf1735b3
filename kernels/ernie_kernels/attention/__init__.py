"""Attention under a mask of row intervals per key, which skips the tiles that the mask hides."""

from ernie_kernels.attention.decode import decode_attention
from ernie_kernels.attention.flashmask import flashmask_attention
from ernie_kernels.attention.mask import ColumnMask

__all__ = ["ColumnMask", "decode_attention", "flashmask_attention"]
