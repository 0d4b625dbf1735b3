"""What the vision tokenizer learns from, in one step."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ernie.sequence.document import Seen
from megatron_ernie.sequence.shapes import TIME_STRIDE
from megatron_ernie.tokenizers.scales import Scale, quantize, resize
from megatron_ernie.tokenizers.vision.layers import shrinking_stages
from megatron_ernie.tokenizers.vision.settings import VisionTokenizerSettings
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer, from_bytes, to_bytes
from megatron_ernie.training.fitting.job import Item, Step
from megatron_ernie.training.fitting.vision.teacher import Dinov2

MOST_SHIFT = 0.1
"""As a share of a picture's side."""
QUADRATIC_BELOW = 0.1
"""The reconstruction loss is the absolute error, but for errors smaller than this."""
CERTAINTY = 4.0
"""The logit of a bit whose residual lies just on its quantised value."""

Items = Sequence[Item[np.ndarray]]
Terms = dict[str, Tensor]


class Objective:
    """The items of a step are uint8 [frames, H, W, 3]. The tokenizers of the series take turns, a step each."""

    def __init__(self, settings: VisionTokenizerSettings, teacher: Dinov2 | None) -> None:
        self.settings, self.teacher = settings, teacher
        self.tokenizer = VisionTokenizer(settings)
        self.student = nn.ModuleDict({"tokenizer": self.tokenizer})
        if teacher:
            self.student["to_teacher"] = nn.Linear(self.tokenizer.shape.features, teacher.width)
        widths = tuple(-(-width // 2) for width in settings.widths)
        self.discriminator = nn.Sequential(shrinking_stages(settings.patch, widths, 1), nn.Linear(widths[-1], 1))

    def losses(self, step: Step[np.ndarray], adversarial: bool) -> Iterator[Terms]:
        settings, level = self.settings, step.number % len(self.settings.bits)
        weights = {
            "reconstruction": 1.0,
            "commitment": settings.commitment_weight,
            "bit_entropy": settings.entropy_weight,
            "teacher": settings.teacher_weight,
            "adversarial": settings.gan_weight,
        }
        uses = []
        for items in step.by_shape():
            terms, use = self._terms(step, items, level, adversarial)
            uses.append(use)
            yield terms | {
                "loss": torch.stack([weights[name] * terms[name] for name in weights if name in terms]).sum(0)
            }
        use = step.sum(torch.cat(uses).sum(0)) / step.count
        use_entropy = _entropy(use.logit(eps=1e-6)).mean() * len(step.items)
        yield {"use_entropy": use_entropy, "loss": -settings.entropy_weight * use_entropy}

    def psnr(self, step: Step[np.ndarray]) -> Iterator[Terms]:
        """Of each item, by each tokenizer of the series."""
        tokenizer = self.tokenizer
        for items in step.by_shape():
            pixels = step.stack(item.data for item in items)
            features = tokenizer.features(from_bytes(pixels))
            for level, bits in enumerate(self.settings.bits):
                total = tokenizer.scales(tokenizer.latent(features, level))[-1].total
                yield {f"psnr/{bits}": psnr(to_bytes(tokenizer.paint(total, level)), pixels)}

    def _terms(self, step: Step[np.ndarray], items: Items, level: int, adversarial: bool) -> tuple[Terms, Tensor]:
        """The losses [items], and how often each item has each bit on [items, bits]."""
        moves = step.stack(item.random.uniform(-1, 1, 3).astype(np.float32) for item in items)
        real = from_bytes(move(step.stack(item.data for item in items), moves))
        features = self.tokenizer.features(real)
        with torch.autocast(real.device.type, enabled=False):
            scales, total = self._quantize(step, items, self.tokenizer.latent(features, level))
        fake = self.tokenizer.paint(total, level).float()
        # Scaled so that the quantised values are +-1.
        residuals = torch.cat([scale.residual.flatten(1, 3) for scale in scales], 1) * total.shape[-1] ** 0.5
        terms = {
            "reconstruction": F.smooth_l1_loss(fake, real, reduction="none", beta=QUADRATIC_BELOW),
            "commitment": (residuals.abs() - 1).square(),
            "bit_entropy": _entropy(CERTAINTY * residuals),
        }
        if self.teacher:
            targets = self.teacher([frame for item in items for frame in item.data[::TIME_STRIDE]])
            terms["teacher"] = self._disagreement(features, targets.unflatten(0, (len(items), -1)), moves)
        if adversarial:
            terms |= self.contest(real, fake)
        use = (CERTAINTY * residuals).sigmoid().mean(1)
        return {name: term.reshape(len(items), -1).mean(1) for name, term in terms.items()}, use

    def contest(self, real: Tensor, fake: Tensor) -> Terms:
        """Hinge losses. A discriminator that is winning has steep gradients, which would tear the pictures apart.

        So each item's gradient is scaled to the size that the absolute error's has.
        """
        on_real, on_fake = (self.discriminator(each).float().flatten(1) for each in (real, fake))
        (slope,) = torch.autograd.grad(-on_fake.sum(), fake, retain_graph=True)
        push = F.normalize(slope.flatten(1)) * slope[0].numel() ** 0.5
        adversarial = (push * (fake - fake.detach()).flatten(1)).mean(1) - on_fake.detach().mean(1)
        return {"adversarial": adversarial, "discriminator": F.relu(1 - on_real) + F.relu(1 + on_fake)}

    def _quantize(self, step: Step[np.ndarray], items: Items, latent: Tensor) -> tuple[list[Scale], Tensor]:
        """The scales, with some bits flipped, and the sum that the decoder gets, of all or of the first few."""
        grids = self.tokenizer.shape.grids((latent.shape[2], latent.shape[3]))
        areas = [height * width for height, width in grids]
        flips, last = [], []
        for random in (item.random for item in items):
            rate = self.settings.bit_noise * random.uniform(-1, 1)
            flips.append(random.random((latent.shape[1], sum(areas), latent.shape[4]), np.float32) < rate)
            drops = random.random() < self.settings.scale_dropout
            last.append(np.array(random.integers(max(1, len(grids) - 1)) if drops else len(grids) - 1))
        parts = step.stack(flips).split(areas, 2)
        scales = quantize(latent, grids, [part.unflatten(2, grid) for part, grid in zip(parts, grids, strict=True)])
        totals = torch.stack([scale.total for scale in scales])
        return scales, totals[step.stack(last), torch.arange(len(items), device=latent.device)]

    def _disagreement(self, features: Tensor, targets: Tensor, moves: Tensor) -> Tensor:
        """Taken where the backbone reads: at one token for 2 x 2 positions."""
        grid = Seen.count(1, (features.shape[2], features.shape[3]))[1:]
        guesses = self.student["to_teacher"](resize(features, grid))
        targets = move(resize(targets, grid), moves)
        return 1 - (F.normalize(guesses.float(), dim=-1) * F.normalize(targets.float(), dim=-1)).sum(-1)


def psnr(pixels: Tensor, truth: Tensor) -> Tensor:
    """[n] in dB, from two uint8 [n, ...]. No picture counts as closer than rounding to bytes leaves it."""
    return 10 * (255**2 / (pixels.float() - truth).square().flatten(1).mean(1).clamp(min=1 / 12)).log10()


def _entropy(logits: Tensor) -> Tensor:
    return F.softplus(logits) - logits * logits.sigmoid()


def move(pictures: Tensor, moves: Tensor) -> Tensor:
    """Shift and mirror [n, frames, height, width, channels] at any resolution, by `moves` [n, 3] in -1 to 1."""
    places = []
    for size, shift in zip(pictures.shape[2:4], moves.T, strict=False):
        shifted = torch.arange(size, device=moves.device) + (shift[:, None] * (MOST_SHIFT * size)).round().long()
        places.append(size - 1 - (size - 1 - shifted.abs()).abs())  # Reflected at the edges.
    rows, columns = places[0], torch.where(moves[:, 2:] < 0, places[1].flip(1), places[1])
    numbers = torch.arange(len(pictures), device=moves.device)
    return pictures[numbers[:, None, None], :, rows[:, :, None], columns[:, None, :]].movedim(3, 1)
