"""How images and video enter and leave the backbone."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ernie.model.layers import Norm
from megatron_ernie.model.rows import Rows
from megatron_ernie.model.settings import MERGED_PATCHES, ModelSettings
from megatron_ernie.parallel.sharding import Placement
from megatron_ernie.parallel.tensor import look_up
from megatron_ernie.sequence.shapes import VisionShape


class PatchMerger(nn.Module):
    """Makes one token of K patches of each of the tokenizer's two paths, by attention among the 2K."""

    def __init__(self, settings: ModelSettings, shape: VisionShape, place: Placement) -> None:
        super().__init__()
        width = shape.vit_width
        self.widths, self.heads = [shape.cnn_width, width], math.gcd(width, max(1, width // 32))
        self.cnn_projection = place.whole(width, shape.cnn_width)
        self.slots = place.whole(2 * MERGED_PATCHES, width)  # Without these, it could not tell left from right.
        self.norm = Norm(settings, place, width)
        self.query_key_value = place.whole(3 * width, width)
        self.output = place.whole(width, width)
        self.projection = place.whole(settings.hidden, width)

    def forward(self, patches: Tensor) -> Tensor:
        """From [tokens, K, CNN and ViT channels] to [tokens, hidden]."""
        cnn, vit = patches.to(self.slots.dtype).split(self.widths, dim=-1)
        x = torch.stack([F.linear(cnn, self.cnn_projection), vit], dim=2).flatten(1, 2)
        x = x + self.slots[: x.shape[1]]
        heads = F.linear(self.norm(x), self.query_key_value).unflatten(-1, (3, self.heads, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attention = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1, dtype=torch.float32)
        # All that follows the softmax is linear, so the mean can be taken first.
        mixed = attention.mean(2, keepdim=True).to(value.dtype) @ value
        return F.linear(x.mean(1) + F.linear(mixed.flatten(1), self.output), self.projection)


class VisionInput(nn.Module):
    def __init__(self, settings: ModelSettings, shape: VisionShape, place: Placement) -> None:
        super().__init__()
        self.merger = PatchMerger(settings, shape, place)
        self.projections = nn.ParameterList(place.whole(settings.hidden, bits) for bits in shape.bits)
        self.scales = place.whole(2 * (len(shape.scales) + 1), settings.hidden)
        """For each scale and the block that closes a frame: of an image, and of a video."""

    def forward(self, rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
        """Numbers of own rows, and their input vectors."""
        for kind in ("seen/image", "seen/video"):
            if seen := rows.media.get(kind):
                yield seen.rows, self.merger(seen.values["patches"])
        for level, projection in enumerate(self.projections):
            if drawn := rows.media.get(f"drawn/{level}"):
                scales = look_up(2 * drawn.values["scale"] + drawn.values["video"], self.scales)
                yield drawn.rows, F.linear(drawn.values["inputs"].to(projection.dtype), projection) + scales


class BitHeads(nn.Module):
    """Each position of a scale predicts its own bits. Each tokenizer of the series has a head."""

    def __init__(self, settings: ModelSettings, shape: VisionShape, place: Placement) -> None:
        super().__init__()
        self.norm = Norm(settings, place)
        self.weights = nn.ParameterList(place.whole(bits, settings.hidden) for bits in shape.bits)

    def logits(self, hidden: Tensor, level: int) -> Tensor:
        """fp32 [rows, bits], from the last layer's output."""
        return F.linear(self.norm(hidden).float(), self.weights[level].float())

    def forward(self, hidden: Tensor, rows: Rows) -> None:
        """Add the losses, in nats a bit, so that they compare across the series."""
        for level in range(len(self.weights)):
            if drawn := rows.media.get(f"drawn/{level}"):
                logits = self.logits(hidden.index_select(0, drawn.rows), level)
                errors = F.binary_cross_entropy_with_logits(logits, drawn.values["bits"].float(), reduction="none")
                for term, weights in bit_weights(drawn.values).items():
                    rows.add_loss(term, errors.mean(1) @ weights)


def bit_weights(drawn: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each drawn row's weight in each term of the loss. The plain terms, without scale weights, are only reported."""
    video = drawn["weight"] * drawn["video"]
    weighted = {"image": drawn["weight"] - video, "video": video}
    return weighted | {f"plain {name}": weights.sign() for name, weights in weighted.items()}
