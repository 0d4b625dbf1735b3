"""Generating an image or a clip: a scale in each step, frame after frame."""

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from megatron_ernie.errors import UserError
from megatron_ernie.inference.lane import Lane, Span
from megatron_ernie.inference.prompt import Reader
from megatron_ernie.inference.request import Generation, Request
from megatron_ernie.inference.sampling import sample_bits
from megatron_ernie.inference.stream import Stream
from megatron_ernie.sequence.document import Drawn
from megatron_ernie.sequence.shapes import TIME_STRIDE, Grid, latent_frames
from megatron_ernie.tokenizers.scales import add_scale, resize


class PictureStream(Stream):
    def __init__(self, request: Request, reader: Reader) -> None:
        prompt, stored = reader.prompt(request), reader.stored
        assert stored.tokenizers.vision
        self.tokenizer, self.level = stored.tokenizers.vision, stored.vision_level
        shape, video = self.tokenizer.shape, request.to == "video"
        self.grids = shape.grids(shape.latent_grid(*request.proportions))
        self.frames = _count_frames(request, self.grids, shape.frames, stored.max_length, prompt.length)
        self.refiner = reader.refiner(request.refiner) if request.refiner else None

        size = Drawn.count(self.frames, self.grids, closed=False), shape.bits[self.level]
        inputs, bits = np.broadcast_to(np.float32(0), size), np.broadcast_to(False, size)
        blank = Drawn(inputs, bits, self.grids, self.frames, video, self.level, False, stored.settings.frame_window)
        self.total = torch.zeros(*self.grids[-1], size[1])
        """The sum of this frame's scales so far."""
        self.totals: list[Tensor] = []
        self.bits: list[np.ndarray] = []

        dropped = prompt.dropped(stored.tokenizer.start_id)
        prompts = [prompt, dropped] if request.guidance != 1 and prompt.ids != dropped.ids else [prompt]
        lanes = [Lane([*each.parts, blank], each.length + self.area, each.length + blank.length) for each in prompts]
        super().__init__(request, prompt, lanes)

    @property
    def grid(self) -> Grid:
        """That of the scale which is sampled next."""
        return self.grids[len(self.bits) % len(self.grids)]

    @property
    def area(self) -> int:
        """That scale has the last so many known rows of each lane."""
        return self.grid[0] * self.grid[1]

    @property
    def unread(self) -> int:
        return sum(lane.unread for lane in self.lanes)

    def spans(self, count: int) -> list[Span]:
        """All lanes read the scale in the same step, because guidance needs the logits of both."""
        ends = [lane.reach(count if count >= self.unread else -(-count // len(self.lanes))) for lane in self.lanes]
        if any(end < len(lane.tokens) for lane, end in zip(self.lanes, ends, strict=True)):
            ends = [min(end, len(lane.tokens) - self.area) for lane, end in zip(self.lanes, ends, strict=True)]
        return [lane.span(end) for lane, end in zip(self.lanes, ends, strict=True) if end > lane.cached]

    def advance(self, logits: np.ndarray) -> None:
        """Sample a scale from its `logits` [lanes, area, bits], and give the lanes the inputs of the next."""
        guided = logits[-1] + self.request.guidance * (logits[0] - logits[-1])
        bits = sample_bits(guided, self.draw(len(self.bits)))
        self.total = add_scale(self.total, torch.from_numpy(bits).view(*self.grid, -1))
        self.bits.append(bits)
        if len(self.bits) % len(self.grids) == 0:
            self.totals.append(self.total)
            if len(self.totals) == self.frames:
                self.finish_reason = "end"
                return
            self._extend(self.total)  # The block that closes the frame.
            self.total = torch.zeros_like(self.total)
        self._extend(resize(self.total, self.grid))

    def result(self) -> Generation:
        pixels = self.tokenizer.decode(torch.stack(self.totals)[None], self.level)[0].cpu().numpy()
        if self.refiner:
            pixels = self.refiner.refine(pixels, int(self.request.seed))
        notes, (height, width) = self.prompt.notes, pixels.shape[1:3]
        if (size := self.request.pixel_size) and size != (width, height):
            notes += (f"The model made {width}x{height} pixels, which were resized to {size[0]}x{size[1]}.",)
            pixels = np.stack([np.asarray(ImageOps.fit(Image.fromarray(frame), size)) for frame in pixels])
        bits = np.concatenate(self.bits).reshape(self.frames, -1, self.total.shape[-1])
        fps = self.tokenizer.shape.fps if self.request.to == "video" else None
        return Generation(self.request.to, "end", self.prompt.ids, notes=notes, pixels=pixels, bits=bits, fps=fps)

    def _extend(self, inputs: Tensor) -> None:
        rows = inputs.numpy().reshape(-1, inputs.shape[-1])
        for lane in self.lanes:
            lane.extend(f"drawn/{self.level}", "inputs", rows)


def _count_frames(request: Request, grids: tuple[Grid, ...], trained: int, max_length: int, taken: int) -> int:
    """Latent frames. By default a clip has as many as the tokenizer's longest, or as fit after `taken` positions."""
    one, each_more = (Drawn.count(1, grids, closed) for closed in (False, True))
    fitting = 1 + (max_length - taken - one) // each_more
    if fitting < 1:
        raise UserError(
            f"the prompt takes {taken:,} positions and one picture {one:,}, and the model's max_length is "
            f"{max_length:,}. Shorten the prompt, or give fewer inputs."
        )
    if request.frames is None:
        return min(latent_frames(trained), fitting) if request.to == "video" else 1
    if latent_frames(request.frames) > fitting:
        raise UserError(
            f"frames is {request.frames:,}, and the model's max_length of {max_length:,} positions holds "
            f"{1 + (fitting - 1) * TIME_STRIDE:,} after this prompt. Give at most that."
        )
    return latent_frames(request.frames)
