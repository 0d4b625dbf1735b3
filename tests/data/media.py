"""Small stand-ins for the media tokenizers, and folders of media whose every file can be told from its encoding."""

import io
import json
import tarfile
from collections import Counter

import numpy as np
from PIL import Image

from megatron_ernie.media.write import save_image, save_sound, save_video
from megatron_ernie.sequence.document import Drawn, Heard, Piece, Seen, Spoken
from megatron_ernie.sequence.shapes import AudioShape, VisionShape
from megatron_ernie.tokenizers.bundle import Tokenizers
from tests.data.support import END, START, CharacterTokenizer, corpus


class Fake:
    def __init__(self, name="fake"):
        self.name, self.calls = name, []

    def fingerprint(self):
        return self.name

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)

    def encode(self, items):
        self.calls.append(len(items))
        return [self._encode(item) for item in items]


class FakeVision(Fake):
    """A square picture takes 4 positions to read and 21 to draw. Its features are its colours."""

    shape = VisionShape(stride=4, scales=(1, 2, 4), bits=(4, 6, 8), cnn_width=2, vit_width=1, frames=17, fps=8)

    def _encode(self, pixels):
        colours = pixels[::4, 2::4, 2::4].astype(np.float32)
        latents = np.sin(colours @ np.arange(54.0).reshape(3, 18) + np.arange(colours.shape[2])[:, None])
        return np.concatenate([colours, latents], axis=-1, dtype=np.float16)


class FakeCodec(Fake):
    """A frame's codes are its mean in thousandths, and the clip's number of samples in tens."""

    shape = AudioShape(levels=2, codebook_size=2**15)

    def _encode(self, sound):
        frames = np.pad(sound, (0, -len(sound) % 1280)).reshape(-1, 1280)
        return np.stack([np.round(1000 * frames.mean(1)), np.full(len(frames), len(sound) // 10)], 1).astype(np.int16)


def fakes(text=None):
    return Tokenizers(text or CharacterTokenizer(), FakeVision(), FakeCodec())


def index_media(train, tokenizers=None, **settings):
    return corpus(train, **settings).index(tokenizers or fakes())


def caption(path, text, speaker=None):
    if text:
        path.with_suffix(".json").write_text(json.dumps({"text": text} | ({"speaker": speaker} if speaker else {})))
    return path


def picture(path, red, text=None, size=(16, 16)):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.full((*size, 3), red, np.uint8)
    pixels[..., 1] = np.linspace(0, 255, size[1])
    pixels[..., 2] = np.linspace(0, 255, size[0])[:, None]
    save_image(path, pixels)
    return caption(path, text)


def cut_picture(path, text):
    """A JPEG that ends after its header and half of its pixels."""
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[:1500])
    return caption(path, text)


def clip(path, frames, text=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_video(path, np.full((frames, 16, 16, 3), 10 * np.arange(frames)[:, None, None, None], np.uint8), 8)
    return caption(path, text)


def sound(path, frames, level, text=None, speaker=None):
    """Its first code is `level`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    save_sound(path, np.full(1280 * frames, level / 1000, np.float32))
    return caption(path, text, speaker)


def write_tar(path, folder):
    with tarfile.open(path, "w") as tar:
        for file in sorted(folder.iterdir(), key=lambda file: file.stem, reverse=True):
            info = tarfile.TarInfo(f"x{file.name}")
            info.size = file.stat().st_size
            tar.addfile(info, io.BytesIO(file.read_bytes()))
    return path


def media_documents(stream, samples, level=0.0):
    return [each for row in stream.documents(samples, level) for each in row if not isinstance(each, Piece)]


def words(piece):
    return "".join(chr(token) for token in piece.tokens[: piece.length] if token not in (START, END))


def class_of(document):
    if isinstance(document, Piece):
        return "text"
    first, last = document[0], document[-1]
    if isinstance(first, Seen | Heard):
        return ("audio" if isinstance(first, Heard) else "video" if first.video else "image") + ">text"
    assert isinstance(last, Drawn | Spoken)
    return "text>" + ("audio" if isinstance(last, Spoken) else "video" if last.video else "image")


def positions_by_class(rows):
    counts = Counter()
    for document in (each for row in rows for each in row):
        parts = [document] if isinstance(document, Piece) else document
        counts[class_of(document)] += sum(part.length for part in parts)
    return counts


def assert_same(first, second):
    first, second = first.tensors(), second.tensors()
    assert first.keys() == second.keys()
    assert all(first[name].equal(second[name]) for name in first)
