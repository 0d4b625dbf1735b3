"""The tokenizer for images and video: an autoencoder around the multi-scale bit quantiser."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from megatron_ernie.sequence.shapes import TIME_STRIDE
from megatron_ernie.tokenizers.encoder import Encoder, check_pixels
from megatron_ernie.tokenizers.network import Network
from megatron_ernie.tokenizers.scales import Scale, quantize
from megatron_ernie.tokenizers.vision.alone import as_if_alone
from megatron_ernie.tokenizers.vision.layers import FromPixels, Transformer, growing_stages, normalize, shrinking_stages
from megatron_ernie.tokenizers.vision.settings import VisionArchitecture

DECODED_PIXELS = 2**22
"""The most that are decoded at once, which bounds the memory."""


class VisionTokenizer(Network[VisionArchitecture], Encoder):
    """A series of tokenizers that share the encoder and the decoder. Each `level` has its own latent projections."""

    kind = "vision-tokenizer"
    in_run = "tokenizers/vision"
    settings_class = VisionArchitecture

    def __init__(self, settings: VisionArchitecture) -> None:
        super().__init__(settings)
        self.shape = settings.shape
        stages, width = (settings.patch, settings.widths, settings.blocks), settings.vit_width
        self.cnn = shrinking_stages(*stages)
        self.vit = nn.Sequential(FromPixels(settings.stride, width), Transformer(width, settings.vit_layers))
        self.to_latent = nn.ModuleList(nn.Linear(self.shape.features, bits) for bits in settings.bits)
        self.from_latent = nn.ModuleList(nn.Linear(bits, width) for bits in settings.bits)
        self.decoder = nn.Sequential(
            Transformer(width, -(-settings.vit_layers // 2)),
            nn.Linear(width, settings.widths[-1]),
            growing_stages(*stages),
        )

    def features(self, pixels: Tensor) -> Tensor:
        """[n, frames, H, W, 3] in -1 to 1 -> [n, latent frames, h, w, CNN and ViT channels], each path normalised."""
        return torch.cat([normalize(self.cnn(pixels)), normalize(self.vit(pixels))], -1)

    def latent(self, features: Tensor, level: int) -> Tensor:
        """F, always in fp32: its last scales are small differences."""
        with torch.autocast(features.device.type, enabled=False):
            return self.to_latent[level](features.float())

    def scales(self, latent: Tensor) -> list[Scale]:
        """Of F [..., h, w, bits]."""
        return quantize(latent, self.shape.grids((latent.shape[-3], latent.shape[-2])))

    def paint(self, totals: Tensor, level: int) -> Tensor:
        """[n, latent frames, h, w, bits] -> [n, frames, H, W, 3] in about -1 to 1."""
        # A scale adds 1 / sqrt(bits) to each channel. This gives every level inputs of one size.
        return self.decoder(self.from_latent[level](totals * (totals.shape[-1] / len(self.shape.scales)) ** 0.5))

    def encode(self, items: Sequence[np.ndarray]) -> list[np.ndarray]:
        """uint8 [1 + 4n, H, W, 3], with sides that the stride divides -> fp16, as `VisionShape` describes it."""
        for item in items:
            check_pixels(item, self.shape.stride)
        return [encoded.cpu().numpy() for encoded in as_if_alone(self._encode_batch, items, self.device)]

    @torch.no_grad()
    def decode(self, totals: Tensor, level: int) -> Tensor:
        """The sums of scales [n, latent frames, h, w, bits] -> uint8 [n, frames, H, W, 3], on this network's device."""
        pixels = totals.shape[1:4].numel() * TIME_STRIDE * self.shape.stride**2
        groups = totals.to(self.device, torch.float32).split(max(1, DECODED_PIXELS // pixels))
        with self._precision():
            return torch.cat([to_bytes(self.paint(group, level)) for group in groups])

    def reconstruct(self, pixels: np.ndarray, level: int = -1) -> np.ndarray:
        """What is left of one item of `encode` after each of its scales: uint8 [scales, frames, H, W, 3]."""
        level = range(len(self.shape.bits))[level]
        latent = torch.from_numpy(self.encode([pixels])[0][..., self.shape.latent_channels(level)]).float()
        return self.decode(torch.stack([scale.total for scale in self.scales(latent)]), level).cpu().numpy()

    def _encode_batch(self, pixels: Tensor) -> Tensor:
        with self._precision():
            features = self.features(from_bytes(pixels))
        return torch.cat([features, *(self.latent(features, level) for level in range(len(self.to_latent)))], -1).half()

    def _precision(self) -> torch.autocast:
        """Set by the device alone, whatever autocast the caller has."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda")


def from_bytes(pixels: Tensor) -> Tensor:
    return pixels / 127.5 - 1


def to_bytes(pixels: Tensor) -> Tensor:
    return ((pixels.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)
