"""How sound enters and leaves the backbone."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ernie.model.layers import Norm
from megatron_ernie.model.rows import Rows
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.parallel.sharding import Placement
from megatron_ernie.parallel.tensor import look_up
from megatron_ernie.sequence.shapes import AudioShape


class AudioInput(nn.Module):
    def __init__(self, settings: ModelSettings, shape: AudioShape, place: Placement) -> None:
        super().__init__()
        self.shape = shape
        self.codes = place.whole(shape.levels * shape.codebook_size, settings.hidden)
        self.voice_codes = place.whole(shape.levels * shape.codebook_size, settings.hidden)
        self.voice_norm = Norm(settings, place)
        self.voice_projection = place.whole(settings.hidden, settings.hidden)
        self.start = place.whole(1, settings.hidden)

    def forward(self, rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
        """Numbers of own rows, and their input vectors. A speaker embedding pools the codes of a reference clip."""
        if heard := rows.media.get("heard"):
            yield heard.rows, self._sum_levels(heard.values["codes"], self.codes)
        if voice := rows.media.get("voice"):
            speaker = self.voice_norm(self._sum_levels(voice.values["codes"], self.voice_codes).sum(1))
            yield voice.rows, self.start + F.linear(speaker, self.voice_projection)

    def _sum_levels(self, codes: Tensor, table: Tensor) -> Tensor:
        """From [..., levels] to [..., hidden]."""
        firsts = torch.arange(0, len(table), self.shape.codebook_size, device=codes.device)
        return _embed_known(codes + firsts, codes >= 0, table).sum(-2)


class CodeHead(nn.Module):
    """Predicts one level of the next frame from its layer's output, and passes the code on to the layers above.

    The first level has one more class, which ends the sound.
    """

    def __init__(self, settings: ModelSettings, shape: AudioShape, place: Placement, level: int) -> None:
        super().__init__()
        self.level, self.size = level, shape.codebook_size
        self.norm = Norm(settings, place)
        self.weight = place.whole(self.size + (level == 0), settings.hidden)
        self.feedback = place.whole(self.size, settings.hidden) if level < shape.levels - 1 else None

    def forward(self, hidden: Tensor, rows: Rows) -> Tensor:
        if not (spoken := rows.media.get("spoken")):
            return hidden
        logits = F.linear(self.norm(hidden.index_select(0, spoken.rows)), self.weight).float()
        codes = rows.choose_codes(self.level, logits)
        if self.feedback is None:
            return hidden
        return hidden.index_add(0, spoken.rows, _embed_known(codes, codes >= 0, self.feedback))


def _embed_known(ids: Tensor, known: Tensor, table: Tensor) -> Tensor:
    return look_up((ids * known).flatten(), table).view(*ids.shape, -1) * known[..., None]
