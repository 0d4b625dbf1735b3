"""Norm, attention and the dense MLP. Each maps this rank's own rows [rows, hidden] to the same."""

import torch
from torch import Tensor, nn

from ernie_kernels import add_rms_norm, rms_norm, swiglu, uni_rope
from megatron_ernie.model.rows import Rows
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.parallel.sharding import Placement
from megatron_ernie.parallel.tensor import column_linear, row_linear


class Norm(nn.Module):
    def __init__(self, settings: ModelSettings, place: Placement, width: int | None = None) -> None:
        super().__init__()
        self.eps = settings.norm_eps
        # Near 1, bf16 is too coarse to follow a gain's updates.
        self.gain = place.whole(width or settings.hidden, dtype=torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.gain, self.eps)

    def of_sum(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The normed sum, and the sum."""
        return add_rms_norm(x, residual, self.gain, self.eps)


class Attention(nn.Module):
    """Grouped-query attention with Uni-RoPE, split by head."""

    def __init__(self, settings: ModelSettings, place: Placement) -> None:
        super().__init__()
        self.tp, self.head_dim = place.mesh.tp, settings.head_dim
        self.query = place.split(settings.heads * settings.head_dim, settings.hidden, dim=0)
        self.key_value = place.split_kv(settings.kv_heads, settings.head_dim, settings.hidden)
        self.output = place.split(settings.hidden, settings.heads * settings.head_dim, dim=1)

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        query, key_value = column_linear(x, self.tp, self.query, self.key_value)
        key, value = key_value.view(1, len(query), 2, -1, self.head_dim).unbind(2)
        attend = rows.attention(self, uni_rope(key, rows.rotary), value)
        query = uni_rope(query.view(1, len(query), -1, self.head_dim), rows.rotary)
        return row_linear(attend(query).flatten(2).squeeze(0), self.tp, self.output)


class DenseMLP(nn.Module):
    """SwiGLU, split by width."""

    def __init__(self, settings: ModelSettings, place: Placement) -> None:
        super().__init__()
        self.tp = place.mesh.tp
        self.gate_up = place.split(2, settings.dense_width, settings.hidden, dim=1)
        self.down = place.split(settings.hidden, settings.dense_width, dim=1)

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        (gate_up,) = column_linear(x, self.tp, self.gate_up)
        return row_linear(rows.keeper.remade(swiglu, gate_up), self.tp, self.down)
