"""A tiny model of all four modalities with random weights, as an export, and files for it to read."""

from dataclasses import dataclass

import numpy as np
import torch

import megatron_ernie
from benchmarks.ranks import PRELOAD
from megatron_ernie.checkpoint.export import export_ernie
from megatron_ernie.checkpoint.stored import StoredModel
from megatron_ernie.inference.request import Request
from megatron_ernie.media.write import save_image, save_sound, save_video
from megatron_ernie.model.initialize import initialize
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.tokenizers.audio.codec import AudioCodec
from megatron_ernie.tokenizers.audio.settings import AudioArchitecture
from megatron_ernie.tokenizers.bpe import BpeTokenizer
from megatron_ernie.tokenizers.bundle import Tokenizers
from megatron_ernie.tokenizers.vision.settings import VisionArchitecture
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer
from tests.support.training import TINY

PRELOAD.extend(["megatron_ernie.inference.model", __name__])

VISION = VisionArchitecture(
    stride=4, scales=(1, 2, 4), bits=(4, 6), frames=13, fps=8, widths=(8,), blocks=1, vit_width=32, vit_layers=1
)
AUDIO = AudioArchitecture(levels=3, codebook_size=7, code_width=4, width=8, layers=1, phase_iterations=1)


@dataclass(frozen=True)
class RandomWeights:
    std: float

    def dtype(self, name):
        return torch.float32

    def read(self, boxes):
        initialize(boxes, 0, self.std)


def random_tokenizers(vision=VISION, audio=AUDIO):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        tokenizers = Tokenizers(BpeTokenizer([(0, 32), (0, 97)]), VisionTokenizer(vision), AudioCodec(audio))
        # Some weights begin at zero, and would make all results alike.
        for network in tokenizers.media().values():
            for weight in network.parameters():
                weight += 0.05 * torch.randn_like(weight)
    return tokenizers


def export_media_model(folder, max_length=256, **model):
    """Its pictures are 16x16, of the series' second tokenizer, and a frame sees only the one before it."""
    tokenizers = random_tokenizers()
    shapes = {"vision": tokenizers.vision.shape, "audio": tokenizers.audio.shape, "frame_window": 1}
    settings, vocabulary = ModelSettings(**TINY["model"] | shapes | model), tokenizers.text.vocab_size
    stored = StoredModel(folder, settings, vocabulary, tokenizers, max_length, RandomWeights(settings.init_std), 1)
    export_ernie(stored, folder)
    return folder


def write_media(folder):
    """wide.png, clip.mp4, which is longer than the model reads, and two sounds: low.wav and high.wav."""
    random = np.random.default_rng(0)
    save_image(folder / "wide.png", random.integers(256, size=(10, 24, 3), dtype=np.uint8))
    save_video(folder / "clip.mp4", random.integers(256, size=(20, 16, 16, 3), dtype=np.uint8), 8)
    for name, pitch in {"low.wav": 0.05, "high.wav": 0.9}.items():
        save_sound(folder / name, np.sin(pitch * np.arange(6000) * np.linspace(1, 2, 6000)) / 2)
    return folder


def media_requests(files):
    """Of every kind, with and without inputs, guidance and a voice."""
    image, clip, sound = (files / name for name in ("wide.png", "clip.mp4", "low.wav"))
    return [
        Request("a", to="audio", seed=1, max_tokens=9, voice=sound),
        Request("a cat", to="image", seed=2, top_p=0.7),
        Request(inputs=[image], max_tokens=6, speculate=True, experts=True),
        Request("a", to="video", size="2:1", seed=3, inputs=[sound]),
        Request("text", max_tokens=12, temperature=0.5),
        Request("so", inputs=[sound, clip, image], max_tokens=4, temperature=0),
        Request("a", to="image", size="9:16", guidance=1, inputs=[image]),
        Request("b", to="audio", seed=5, max_tokens=12, inputs=[clip], temperature=0.7, top_p=0.9),
        Request("c", to="audio", max_tokens=5, temperature=0),
    ]


def generate_media(_, folder, files, layout):
    return megatron_ernie.load(folder, device="cpu", prefill_rows=29, **layout).generate_all(media_requests(files))
