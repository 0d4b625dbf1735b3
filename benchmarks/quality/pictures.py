"""Labelled sets of images or clips, what a classifier sees of them, and sheets to look at."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.quality.classifier import Classifier
from megatron_ernie.data.reading.files import find_files
from megatron_ernie.data.reading.records import read_records
from megatron_ernie.errors import UserError
from megatron_ernie.media.file import MediaFile
from megatron_ernie.media.pixels import read_pixels
from megatron_ernie.media.probe import probe
from megatron_ernie.media.write import save_image
from megatron_ernie.sequence.shapes import Modality, VisionShape

MOST_ITEMS = 2000
JUDGED_SIDE, COLOUR_STEPS, DIRECTIONS, CELLS = 32, 6, 8, 4
LEAST_SHOWN_SIDE = 96


@dataclass(frozen=True)
class Pictures:
    modality: Modality
    files: list[MediaFile]
    labels: list[str]
    pixels: np.ndarray
    """uint8 [items, frames, side, side, 3]: squares, as the model generates them."""


def read_pictures(pattern: str, option: str, shape: VisionShape) -> Pictures:
    """The first `MOST_ITEMS` pairs of a set. Their captions are the labels."""
    files, labels = [], []
    for record in islice((each for path in find_files(pattern, option) for each in read_records(path)), MOST_ITEMS):
        match record.parts:
            case MediaFile() as file, str() as label:
                files.append(file)
                labels.append(label)
            case _:
                raise UserError(f"{record.where} is not a file with a caption. Give a labelled set as {option}.")
    headers = [probe(file) for file in files]
    if {header.modality for header in headers} not in ({"image"}, {"video"}):
        raise UserError(f"{pattern} must hold only images or only clips. Give each kind as a set of its own.")
    side, frames = shape.stride * shape.scales[-1], max(shape.clip_frames(header.seconds) for header in headers)
    pixels = [read_pixels(*each, (side, side), frames, shape.fps) for each in zip(files, headers, strict=True)]
    return Pictures(headers[0].modality, files, labels, np.stack(pixels))


class Judge:
    """Classifies by pixels, colours and edges, which count alike. It knows nothing of the tokenizer or the model."""

    def __init__(self, real: Pictures) -> None:
        views = _views(real.pixels)
        self._spreads = [np.sqrt(view.var(0).sum()) or 1.0 for view in views]
        self._classifier = Classifier(self._join(views), real.labels)

    def accuracy(self, pixels: np.ndarray, labels: Sequence[str]) -> float:
        return self._classifier.accuracy(self._join(_views(pixels)), labels)

    def _join(self, views: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([view / spread for view, spread in zip(views, self._spreads, strict=True)], 1)


def _views(pixels: np.ndarray) -> list[np.ndarray]:
    """Each is [items, width], a mean over the frames."""
    frames = torch.cat([F.adaptive_avg_pool2d(torch.tensor(item).movedim(3, 1) / 256, JUDGED_SIDE) for item in pixels])
    red, green, blue = (frames * COLOUR_STEPS).long().flatten(2).unbind(1)
    colour = (red * COLOUR_STEPS + green) * COLOUR_STEPS + blue
    colours = torch.zeros(len(frames), COLOUR_STEPS**3).scatter_add_(1, colour, torch.ones(colour.shape))
    down, across = torch.gradient(frames.mean(1, keepdim=True), dim=(2, 3))
    direction = (torch.atan2(down, across) / torch.pi * DIRECTIONS).round() % DIRECTIONS
    edges = F.adaptive_avg_pool2d((direction == torch.arange(DIRECTIONS)[:, None, None]) * down.hypot(across), CELLS)
    views = frames, colours.sqrt(), edges.sqrt()
    return [view.flatten(1).unflatten(0, pixels.shape[:2]).mean(1).numpy() for view in views]


def save_sheet(path: Path, rows: np.ndarray) -> None:
    """uint8 [rows, columns, height, width, 3]. Small pictures are enlarged by repeating pixels."""
    zoom = -(-LEAST_SHOWN_SIDE // rows.shape[2])
    framed = np.pad(rows.repeat(zoom, 2).repeat(zoom, 3), [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=128)
    save_image(path, np.concatenate([np.concatenate(row, 1) for row in framed]))
