"""The Triton kernels. Each function fills the contiguous tensors that it is given last."""

from ernie_kernels.attention.gpu.decode import decode_attention
from ernie_kernels.attention.gpu.launch import attention_backward, attention_forward

__all__ = ["attention_backward", "attention_forward", "decode_attention"]
