"""The refiner, which enlarges images and clips by flow matching. Pictures are [items, frames, height, width, channels].

The flow runs in a straight line from noise, at time 0, to the *detail*, at time 1: what the true picture has over the
bicubic enlargement of the input.
"""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ernie_kernels import rms_norm
from megatron_ernie.errors import UserError
from megatron_ernie.model.refiner_settings import RefinerSettings
from megatron_ernie.tokenizers.network import Network
from megatron_ernie.tokenizers.vision.layers import Double, Halve, convolve, fold, unfold

DETAIL_UNIT = 20.0
"""Of 255 levels. It gives the detail about the noise's variance."""
EDGE_UNIT = 8.0
TIME_FEATURES = 16


class Refiner(Network[RefinerSettings]):
    """A convolutional U-Net with nothing that depends on a picture's size, so it trains on crops."""

    kind = in_run = "refiner"
    settings_class = RefinerSettings

    def __init__(self, settings: RefinerSettings) -> None:
        super().__init__(settings)
        widths, patch = settings.widths, 3 * settings.factor**2
        self.multiple = 2 ** (len(widths) - 1)
        """Input pixels along the side of a position in the last stage."""
        self.entry = nn.Linear(3 * patch, widths[0])
        self.down = nn.ModuleList(Stage(width, settings.blocks) for width in widths)
        self.shrink = nn.ModuleList(Halve(fine, coarse) for fine, coarse in pairwise(widths))
        self.grow = nn.ModuleList(Double(coarse, fine) for fine, coarse in pairwise(widths))
        self.up = nn.ModuleList(Stage(width, settings.blocks) for width in widths[:-1])
        self.exit = nn.Linear(widths[0], patch)
        for weight in self.exit.parameters():
            nn.init.zeros_(weight)

    def refine(self, pixels: np.ndarray, seed: int = 0, steps: int | None = None) -> np.ndarray:
        """uint8 [frames, H, W, 3] -> uint8 [frames, factor H, factor W, 3]. `steps` replaces `sampling_steps`."""
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3 or not pixels.size:
            raise ValueError(f"the refiner takes uint8 [frames, height, width, 3], not {pixels.dtype} {pixels.shape}")
        if steps is not None and steps < 1:
            raise UserError(f"the refiner cannot take {steps} steps. Give it 1 or more.")
        enlarged = self.enlarge(torch.from_numpy(pixels.copy())[None].to(self.device))
        noise = np.random.default_rng(seed % 2**64).standard_normal(enlarged.shape, np.float32)
        return self.sample(enlarged, torch.from_numpy(noise).to(self.device), steps)[0].cpu().numpy()

    def enlarge(self, pixels: Tensor) -> Tensor:
        """From uint8 to fp32 in 0 to 255, by bicubic interpolation."""
        planes = pixels.flatten(0, 1).movedim(-1, 1).float()
        enlarged = F.interpolate(planes, scale_factor=self.settings.factor, mode="bicubic")
        return enlarged.movedim(1, -1).unflatten(0, pixels.shape[:2]).clamp(0, 255)

    @torch.no_grad()
    def sample(self, enlarged: Tensor, noise: Tensor, steps: int | None = None) -> Tensor:
        """Follow the flow from `noise` in Euler steps, to uint8 pictures."""
        state, steps = self.settings.temperature * noise, steps or self.settings.sampling_steps
        for step in range(steps):
            state = state + self(state, state.new_full((len(state),), step / steps), enlarged) / steps
        return (enlarged + DETAIL_UNIT * state).round().clamp(0, 255).to(torch.uint8)

    def loss(self, true: Tensor, enlarged: Tensor, noise: Tensor, time: Tensor) -> Tensor:
        """Each item's mean squared error of the velocity, at its `time` [items]."""
        detail = (true - enlarged) / DETAIL_UNIT
        state = torch.lerp(noise, detail, time.view(-1, 1, 1, 1, 1))
        return (self(state, time, enlarged) - (detail - noise)).square().flatten(1).mean(1)

    def forward(self, state: Tensor, time: Tensor, enlarged: Tensor) -> Tensor:
        """The velocity at `state`."""
        # If the detail were white noise too, the velocity would be linear in the state. The U-Net gives only the rest,
        # so it need not carry the noise through, and sees no noise at time 0.
        share = time.view(-1, 1, 1, 1, 1)
        variance = share**2 + (1 - share) ** 2
        inputs = torch.cat([state * (share / variance), enlarged / 128 - 1, self._edges(enlarged)], -1)
        rest = unfold(self._unet(fold(inputs, self.settings.factor), time), self.settings.factor)
        return state * ((2 * share - 1) / variance) + rest * variance.rsqrt()

    def _edges(self, enlarged: Tensor) -> Tensor:
        """How each pixel differs from those around it, which is faint beside its colour and slow to learn from that."""
        reach, planes = self.settings.factor, enlarged.flatten(0, 1).movedim(-1, 1)
        around = F.avg_pool2d(planes, 2 * reach + 1, stride=1, padding=reach, count_include_pad=False)
        return (planes - around).movedim(1, -1).view_as(enlarged) / EDGE_UNIT

    def _unet(self, inputs: Tensor, time: Tensor) -> Tensor:
        height, width = inputs.shape[2:4]
        waves = torch.cos(time[:, None] * torch.pi * torch.arange(TIME_FEATURES, device=time.device))
        hidden = self.entry(F.pad(inputs, (0, 0, 0, -width % self.multiple, 0, -height % self.multiple)))
        skips = []
        for stage, shrink in zip(self.down, self.shrink, strict=False):
            skips.append(stage(hidden, waves))
            hidden = shrink(skips[-1])
        hidden = self.down[-1](hidden, waves)
        for stage, grow in zip(reversed(self.up), reversed(self.grow), strict=True):
            hidden = stage(skips.pop() + grow(hidden), waves)
        return self.exit(hidden)[:, :, :height, :width]


class Block(nn.Module):
    """Two convolutions within each frame. Between them enter the time, and how the neighbouring frames differ."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.time = nn.Linear(TIME_FEATURES, width)
        self.motion = nn.Linear(2 * width, width, bias=False)
        nn.init.zeros_(self.second.weight)
        nn.init.zeros_(self.motion.weight)

    def forward(self, hidden: Tensor, waves: Tensor) -> Tensor:
        inner = convolve(rms_norm(hidden, self.gain, 1e-2), self.first.weight)
        if inner.shape[1] > 1:
            # From differences, so that an image is a clip that stands still, and each teaches the other.
            changes = F.pad(inner.diff(dim=1), (0, 0, 0, 0, 0, 0, 1, 1))
            inner = inner + self.motion(torch.cat([changes[:, :-1], changes[:, 1:]], -1))
        return hidden + convolve(F.silu(inner + self.time(waves)[:, None, None, None]), self.second.weight)


class Stage(nn.ModuleList):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__(Block(width) for _ in range(blocks))

    def forward(self, hidden: Tensor, waves: Tensor) -> Tensor:
        for block in self:
            hidden = block(hidden, waves)
        return hidden
