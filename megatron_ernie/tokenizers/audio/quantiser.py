"""Residual vector quantisation, with codebooks that follow moving averages."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ernie.tokenizers.audio.layers import Linear

DECAY = 0.99
DEAD, RESTARTED = 0.1, 0.3
"""As shares of even use: under the first a code is restarted, and it then begins with the second."""


class Quantised(NamedTuple):
    codes: Tensor
    """[..., levels]."""
    queries: Tensor
    """[..., levels, code width]: the unit vectors that were looked up."""
    entries: Tensor
    """Likewise, the ones that were found. Their gradient goes to the queries."""


class ResidualQuantiser(nn.Module):
    """Each level projects what the earlier ones left onto a small sphere, where few codes go unused."""

    codebooks: Tensor
    """[levels, size, code width], of unit length."""
    use: Tensor
    """[levels, size]: the moving average of each code's share of the frames, times `size`."""

    def __init__(self, width: int, levels: int, size: int, code_width: int) -> None:
        super().__init__()
        self.radius: float = code_width**0.5
        """Times this, an entry's elements are of the size that a linear layer expects."""
        self.narrow = nn.ModuleList(Linear(width, code_width) for _ in range(levels))
        self.widen = nn.ModuleList(Linear(code_width, width) for _ in range(levels))
        self.register_buffer("codebooks", F.normalize(torch.randn(levels, size, code_width), dim=-1))
        self.register_buffer("use", torch.zeros(levels, size))

    def forward(self, latent: Tensor) -> Quantised:
        """From [..., width], in at least fp32."""
        residual, levels = latent.to(torch.promote_types(latent.dtype, torch.float32)), []
        with torch.autocast(latent.device.type, enabled=False):
            for narrow, widen, codebook in zip(self.narrow, self.widen, self.codebooks.to(residual.dtype), strict=True):
                query = F.normalize(narrow(residual), dim=-1)
                code = (query.detach() @ codebook.T).argmax(-1)
                entry = codebook[code] + (query - query.detach())
                residual = residual - widen(entry * self.radius)
                levels.append((code, query, entry))
        codes, queries, entries = zip(*levels, strict=True)
        return Quantised(torch.stack(codes, -1), torch.stack(queries, -2), torch.stack(entries, -2))

    def look_up(self, codes: Tensor) -> Tensor:
        """The entries [..., levels or fewer, code width] of codes [..., levels or fewer]."""
        return self.codebooks[torch.arange(codes.shape[-1], device=codes.device), codes]

    def spread(self, entries: Tensor) -> Tensor:
        """Each level's part [..., levels or fewer, width] of the latent, which is their sum."""
        pairs = zip(self.widen, (entries * self.radius).unbind(-2), strict=False)
        return torch.stack([widen(entry) for widen, entry in pairs], -2)

    def tally(self, quantised: Quantised, present: Tensor) -> Tensor:
        """[levels, size, code width + 1]: the sum and the count of each code's queries. Tallies can be added up."""
        levels, size, _ = self.codebooks.shape
        rows = F.pad(quantised.queries.detach(), (0, 1), value=1) * present[..., None]
        slots = quantised.codes + size * torch.arange(levels, device=rows.device)
        # Unlike `index_add_`, this adds in a fixed order on a GPU.
        sums = rows.new_zeros(levels * size, rows.shape[-1]).index_put_((slots,), rows, accumulate=True)
        return sums.view(levels, size, -1)

    def follow(self, tally: Tensor, spares: Tensor) -> None:
        """Move each code toward its queries. A dead one becomes its entry of `spares` [levels, size, code width]."""
        tally = tally / tally[..., -1:].mean(1, keepdim=True)
        sums = (self.codebooks * self.use[..., None]).lerp(tally[..., :-1], 1 - DECAY)
        use = self.use.lerp(tally[..., -1], 1 - DECAY)
        dead = use < DEAD
        self.codebooks.copy_(F.normalize(torch.where(dead[..., None], spares, sums), dim=-1))
        self.use.copy_(use.masked_fill(dead, RESTARTED))
