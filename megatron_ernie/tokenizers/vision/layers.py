"""Layers on [batch, frames, height, width, channels], of which only the convolutions look across frames, and only back.

Each convolution keeps its 3D kernel in two parts: the 2D kernel, and the taps that inflation adds. These begin at zero
and one frame never touches them, so an image costs what it does in 2D, and training on images leaves them at zero.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ernie.sequence.shapes import TIME_STRIDE
from megatron_ernie.tokenizers.vision.settings import HEAD_WIDTH

CONVOLUTION_GAIN, TRANSFORMER_GAIN = 0.1, 0.2
"""On what a block adds. At full strength, Adam's first steps drown the direct path from pixels to pixels."""
DETAIL_GAIN, COLOUR_GAIN = 4.0, 2.0
"""On how a pixel differs from its patch's mean, and from grey. Without them, every bit first learns brightness."""


def inflation_taps(network: nn.Module) -> list[nn.Parameter]:
    """The weights that only clips use."""
    return [weight for name, weight in network.named_parameters() if name.endswith((".past", ".motion"))]


def normalize(values: Tensor) -> Tensor:
    """Each position alone, so that nothing passes between frames or items."""
    return F.layer_norm(values, values.shape[-1:])


def fold(values: Tensor, side: int) -> Tensor:
    """[..., height, width, channels] -> [..., height / side, width / side, side x side x channels]"""
    return values.unflatten(-2, (-1, side)).unflatten(-4, (-1, side)).transpose(-4, -3).flatten(-3)


def unfold(values: Tensor, side: int) -> Tensor:
    """The inverse of `fold`."""
    return values.unflatten(-1, (side, side, -1)).transpose(-4, -3).flatten(-3, -2).flatten(-4, -3)


class CausalConvolution(nn.Module):
    """A 2 x 3 x 3 kernel on a frame and the one before it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.present = nn.Conv2d(width, width, 3, padding=1)
        self.past = nn.Parameter(torch.zeros(width, width, 3, 3))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, values: Tensor) -> Tensor:
        result = convolve(values, self.present.weight, self.present.bias)
        if values.shape[1] == 1:
            return result
        return result + F.pad(convolve(values[:, :-1], self.past), (0, 0, 0, 0, 0, 0, 1, 0))


def convolve(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each frame alone, by a 3 x 3 kernel."""
    pictures = values.flatten(0, 1).permute(0, 3, 1, 2)
    return F.conv2d(pictures, weight, bias, padding=1).permute(0, 2, 3, 1).unflatten(0, values.shape[:2])


class FromPixels(nn.Module):
    """A convolution with a stride of `side` in space and, after the first frame, of 4 in time.

    The 2D kernel reads the mean of four frames, and the added taps read how each differs from it.
    """

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.side = side
        self.still = nn.Linear(3 * side**2, width)
        self.motion = nn.Parameter(torch.zeros(width, TIME_STRIDE * 3 * side**2))

    def forward(self, pixels: Tensor) -> Tensor:
        patches = fold(pixels, self.side).unflatten(-1, (-1, 3))
        patches = patches.mean(-2, keepdim=True).lerp(patches, DETAIL_GAIN)
        patches = patches.mean(-1, keepdim=True).lerp(patches, COLOUR_GAIN).flatten(-2)
        first = self.still(patches[:, :1])
        if pixels.shape[1] == 1:
            return first
        groups = patches[:, 1:].unflatten(1, (-1, TIME_STRIDE)).movedim(2, -2)
        means = groups.mean(-2)
        motion = F.linear((groups - means[..., None, :]).flatten(-2), self.motion)
        return torch.cat([first, self.still(means) + motion], 1)


class ToPixels(nn.Module):
    """The transpose of `FromPixels`."""

    def __init__(self, width: int, side: int) -> None:
        super().__init__()
        self.side = side
        self.still = nn.Linear(width, 3 * side**2)
        self.motion = nn.Parameter(torch.zeros(TIME_STRIDE * 3 * side**2, width))

    def forward(self, values: Tensor) -> Tensor:
        patches = self.still(values)
        if values.shape[1] > 1:
            motion = F.linear(values[:, 1:], self.motion).unflatten(-1, (TIME_STRIDE, -1))
            groups = patches[:, 1:, :, :, None] + motion
            patches = torch.cat([patches[:, :1], groups.movedim(-2, 2).flatten(1, 2)], 1)
        return unfold(patches, self.side)


class Halve(nn.Linear):
    """A 2 x 2 convolution of stride 2."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(4 * inputs, outputs)

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(fold(values, 2))


class Double(nn.Linear):
    """The transpose of `Halve`."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, 4 * outputs)

    def forward(self, values: Tensor) -> Tensor:
        return unfold(super().forward(values), 2)


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = CausalConvolution(width), CausalConvolution(width)

    def forward(self, values: Tensor) -> Tensor:
        return values.add(self.second(F.silu(self.first(normalize(values)))), alpha=CONVOLUTION_GAIN)


class Transformer(nn.Module):
    """Attends within each frame. Places count as shares of the sides, so any grid will do."""

    FREQUENCIES = 8

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.rows, self.columns = (nn.Linear(self.FREQUENCIES, width, bias=False) for _ in range(2))
        self.layers = nn.Sequential(*(_TransformerLayer(width) for _ in range(layers)))

    def forward(self, values: Tensor) -> Tensor:
        rows, columns = (self._waves(size, values.device) for size in values.shape[2:4])
        placed = values + (self.rows(rows)[:, None] + self.columns(columns))
        return self.layers(placed.flatten(0, 1).flatten(1, 2)).view_as(values)

    def _waves(self, size: int, device: torch.device) -> Tensor:
        angles = (torch.arange(size, device=device) + 0.5) * (math.pi / size)
        return torch.cos(angles[:, None] * torch.arange(1, self.FREQUENCIES + 1, device=device))


class _TransformerLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))

    def forward(self, tokens: Tensor) -> Tensor:
        heads = self.qkv(normalize(tokens)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        tokens = tokens.add(self.out(_attend(heads).transpose(1, 2).flatten(2)), alpha=TRANSFORMER_GAIN)
        return tokens.add(self.mlp(normalize(tokens)), alpha=TRANSFORMER_GAIN)


def _attend(heads: Tensor) -> Tensor:
    """From queries, keys and values as [3, batch, heads, tokens, width]."""
    if heads.is_cuda:
        return F.scaled_dot_product_attention(*heads)
    with torch.autocast("cpu", enabled=False):  # On a CPU, torch's backward pass is several times slower in bf16.
        return F.scaled_dot_product_attention(*heads.float())


def shrinking_stages(side: int, widths: tuple[int, ...], blocks: int) -> nn.Sequential:
    """A CNN on patches of `side` pixels, which halves the grid between one width and the next."""
    layers: list[nn.Module] = []
    for stage, width in enumerate(widths):
        layers.append(Halve(widths[stage - 1], width) if stage else FromPixels(side, width))
        layers += (ResidualBlock(width) for _ in range(blocks))
    return nn.Sequential(*layers)


def growing_stages(side: int, widths: tuple[int, ...], blocks: int) -> nn.Sequential:
    """The mirror of `shrinking_stages`."""
    layers: list[nn.Module] = []
    for stage, width in reversed(list(enumerate(widths))):
        layers += (ResidualBlock(width) for _ in range(blocks))
        layers.append(Double(width, widths[stage - 1]) if stage else ToPixels(width, side))
    return nn.Sequential(*layers)
