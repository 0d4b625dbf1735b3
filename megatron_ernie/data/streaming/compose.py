"""From token ids and encoded media to the parts of a document. Training and generation both come through here.

A document that reads is [Seen or Heard, caption], and one that generates is [prompt, Drawn or Spoken].
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from megatron_ernie.data.draws import uniform
from megatron_ernie.sequence.document import Drawn, Piece, Seen
from megatron_ernie.sequence.shapes import Grid, VisionShape
from megatron_ernie.tokenizers.scales import quantize, resize

_FLIP_CHANCE, _FLIPS, _HIDDEN = 0, 2**32, 1
"""Where the draws for each purpose begin among those of a picture's seed."""


class Noise(NamedTuple):
    """What training does to the history of a generated picture."""

    seed: int = 0
    bit_flips: float = 0.0
    """Each bit is flipped with one chance, which is drawn from 0 to this."""
    hidden_frames: float = 0.0
    """The chance of each frame to be hidden from the later ones."""


class Drawing(NamedTuple):
    """An image or clip to be generated. The fields are those of `Drawn`."""

    encoded: np.ndarray
    """As `VisionShape` describes it."""
    video: bool
    level: int = 0
    closed: bool = False
    noise: Noise = Noise()


def text(ids: Sequence[int] | np.ndarray, start_id: int, end_id: int, trained: bool = True) -> Piece:
    """A whole text part, of len(ids) + 1 positions. A prompt is not `trained`, and one that is dropped has no ids."""
    tokens = np.empty(len(ids) + 2, np.int64)
    tokens[0], tokens[1:-1], tokens[-1] = start_id, ids, end_id
    return Piece(tokens, len(ids) + 1, trained)


def seen(encoded: np.ndarray, shape: VisionShape, video: bool) -> Seen:
    return Seen(encoded[..., : shape.features], video)


def drawn(drawings: Sequence[Drawing], shape: VisionShape, window: int) -> list[Drawn]:
    """Those of one grid and level are quantised together, which costs little more than one of them."""
    groups = defaultdict(list)
    for number, drawing in enumerate(drawings):
        groups[drawing.encoded.shape[1:3], drawing.level].append(number)
    parts = {}
    for (latent, level), numbers in groups.items():
        group, grids = [drawings[number] for number in numbers], shape.grids(latent)
        latents = [drawing.encoded[..., shape.latent_channels(level)] for drawing in group]
        rows = _rows(latents, grids, [drawing.noise for drawing in group])
        for number, (encoded, video, _, closed, noise), (inputs, bits) in zip(numbers, group, rows, strict=True):
            frames = len(encoded)
            length = Drawn.count(frames, grids, closed)
            hidden = np.flatnonzero(uniform(noise.seed, _HIDDEN + np.arange(frames)) < noise.hidden_frames).tolist()
            parts[number] = Drawn(
                inputs[:length], bits[:length], grids, frames, video, level, closed, window, frozenset(hidden)
            )
    return [parts[number] for number in range(len(drawings))]


def _rows(
    latents: Sequence[np.ndarray], grids: Sequence[Grid], noises: Sequence[Noise]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each latent [frames, height, width, bits], the inputs and the targets [rows, bits] of its closed frames."""
    areas, width = [height * width for height, width in grids], latents[0].shape[-1]
    masks = [_flips(noise, (len(latent), sum(areas), width)) for latent, noise in zip(latents, noises, strict=True)]
    by_scale = torch.from_numpy(np.concatenate(masks)).split(areas, dim=1)
    flips = [mask.unflatten(1, grid) for mask, grid in zip(by_scale, grids, strict=True)]
    with torch.inference_mode(), torch.autocast("cpu", enabled=False):
        scales = quantize(torch.from_numpy(np.concatenate(latents)).float(), grids, flips)
        nothing = torch.zeros_like(scales[0].residual)
        sums = [resize(scale.total, grid) for scale, grid in zip(scales, (*grids[1:], grids[-1]), strict=True)]
        inputs = torch.cat([block.flatten(1, 2) for block in (nothing, *sums)], dim=1).numpy()
        residuals = torch.cat([scale.residual.flatten(1, 2) for scale in scales], dim=1).numpy()
    bits = np.zeros(inputs.shape, bool)
    bits[:, : sum(areas)] = residuals > 0
    ends = np.cumsum([len(latent) for latent in latents]).tolist()
    spans = map(slice, [0, *ends], ends)
    return [(inputs[span].reshape(-1, width), bits[span].reshape(-1, width)) for span in spans]


def _flips(noise: Noise, size: tuple[int, int, int]) -> np.ndarray:
    chance = noise.bit_flips * uniform(noise.seed, np.array([_FLIP_CHANCE]))
    return (uniform(noise.seed, _FLIPS + np.arange(size[0] * size[1] * size[2])) < chance).reshape(size)
