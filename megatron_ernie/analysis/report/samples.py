"""What the model makes of some validation items, beside those items."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple, TypeVar

import numpy as np

from megatron_ernie.analysis.validation import Validation
from megatron_ernie.data.corpus import Progress
from megatron_ernie.data.indexing.catalog import Item
from megatron_ernie.data.streaming.classes import MediaClass
from megatron_ernie.data.streaming.stream import ValidStream
from megatron_ernie.errors import ignore, skipping
from megatron_ernie.inference.model import Model
from megatron_ernie.inference.request import Generation, Request
from megatron_ernie.media.pixels import pixels_for
from megatron_ernie.media.sound import read_sound
from megatron_ernie.media.write import image_bytes, sound_bytes, video_bytes
from megatron_ernie.sequence.document import Piece
from megatron_ernie.sequence.shapes import HOP, SAMPLE_RATE, Modality

T = TypeVar("T")

GALLERIES = {
    "text>text": ("Continuations", 3),
    "text>image": ("Pictures", 8),
    "text>video": ("Clips", 4),
    "text>audio": ("Speech", 4),
    "image>text": ("Captions of pictures", 4),
    "video>text": ("Captions of clips", 4),
    "audio>text": ("Transcripts", 4),
}
"""The title, and the most samples, of each class."""
CANDIDATES = 64
"""The documents of a class among which those with different captions are sought."""
PROMPT_TOKENS, TEXT_TOKENS, SOUND_SECONDS = 24, 64, 20


class Content(NamedTuple):
    modality: Modality
    data: bytes
    """A file of the modality's suffix."""

    @classmethod
    def of(cls, text: str) -> "Content":
        return cls("text", text.encode(errors="replace"))


class Sample(NamedTuple):
    given: Content
    made: Content
    true: Content | None


class Wish(NamedTuple):
    """A sample before it is generated."""

    gallery: str
    request: Request
    given: Content
    true: Content | None = None


def make_samples(
    model: Model, validation: Validation | None, trained: Collection[Modality], progress: Progress
) -> dict[str, list[Sample]]:
    """By class. A `trained` modality that the validation data has no prompt for is generated without one."""
    with model.mesh.world.together():
        wishes = list(_wishes(model, validation)) if validation else []
    for modality in trained:
        if not any(wish.gallery == f"text>{modality}" for wish in wishes):
            wishes += [Wish(f"text>{modality}", _request("", modality), Content.of(""))] * 2
    requests = [replace(wish.request, seed=seed) for seed, wish in enumerate(wishes)]
    galleries: dict[str, list[Sample]] = {name: [] for name in GALLERIES}
    for done, (wish, result) in enumerate(zip(wishes, model.generate_each(requests), strict=True), 1):
        galleries[wish.gallery].append(Sample(wish.given, _made(result), wish.true))
        progress("Generating samples", done / len(wishes))
    return {name: samples for name, samples in galleries.items() if samples}


def _wishes(model: Model, validation: Validation) -> Iterator[Wish]:
    for name, (_, count) in GALLERIES.items():
        if name == "text>text":
            yield from _continuations(model, validation.text, count)
            continue
        source, _, target = name.partition(">")
        sources = (_pairs(model, each, target != "text") for each in validation.classes if each.name == name)
        pairs = dict(_in_turn(sources))
        for caption, item in list(pairs.items())[:count]:
            with skipping(ignore):  # Scoring names damaged files.
                if source != "text" and item:
                    request = Request(inputs=[item.file], temperature=0, max_tokens=TEXT_TOKENS)
                    yield Wish(name, request, _original(model, item), Content.of(caption))
                elif source == "text":
                    size = f"{item.header.width}:{item.header.height}" if item and target != "audio" else None
                    request = _request(caption, target, size)  # type: ignore[arg-type]
                    yield Wish(name, request, Content.of(caption), item and _original(model, item))


def _in_turn(sources: Iterable[Iterable[T]]) -> list[T]:
    return [each for row in zip_longest(*sources) for each in row if each]


def _request(prompt: str | Sequence[int], to: Modality, size: str | None = None) -> Request:
    if to == "text":
        return Request(prompt, temperature=0.7, max_tokens=TEXT_TOKENS)
    return Request(prompt, to=to, size=size, max_tokens=SOUND_SECONDS * SAMPLE_RATE // HOP)


def _continuations(model: Model, text: ValidStream, count: int) -> Iterator[Wish]:
    """The first sequences take turns. In each, a long piece that begins a document makes the best prompt."""

    def rank(piece: Piece) -> tuple[bool, bool]:
        return piece.length < 2 * PROMPT_TOKENS, piece.tokens[0] != model.tokenizer.start_id

    rows, decode = text.documents(range(text.sequences)[:count]), model.tokenizer.decode
    pieces = ([piece for piece in row if isinstance(piece, Piece) and piece.length > 2] for row in rows)
    for piece in _in_turn(sorted(row, key=rank) for row in pieces)[:count]:
        cut = min(PROMPT_TOKENS, piece.length // 2)
        # A prompt that ended inside a character would leave half of it on each side.
        cut = next((end for end in range(cut, 0, -1) if not decode(piece.tokens[:end]).endswith("\ufffd")), cut)
        prompt, rest = piece.tokens[:cut], piece.tokens[cut : cut + TEXT_TOKENS]
        yield Wish("text>text", _request(prompt.tolist(), "text"), Content.of(decode(prompt)), Content.of(decode(rest)))


def _pairs(model: Model, source: MediaClass, needs_no_file: bool) -> Iterator[tuple[str, Item | None]]:
    """Captions and their files. Prepared data keeps no files."""
    for *_, number, row in source.documents(0)[:CANDIDATES].tolist():
        shard = source.selection.shards[number]
        media, caption = shard.record(row)
        if shard.catalog:
            item, text = shard.catalog.record(media["record"]).parts
            assert isinstance(item, Item) and isinstance(text, str)
            yield text, item
        elif needs_no_file:
            yield model.tokenizer.decode(shard.tokens(caption["start"], caption["sizes"][0])), None


def _original(model: Model, item: Item) -> Content:
    """At the size at which the model's tokenizer takes it."""
    if item.header.modality == "audio":
        return Content("audio", sound_bytes(read_sound(item.file, item.header, most=SOUND_SECONDS * SAMPLE_RATE)))
    shape = model.settings.vision
    assert shape
    return _picture(item.header.modality, pixels_for(item.file, item.header, shape), shape.fps)


def _made(result: Generation) -> Content:
    if result.sound is not None:
        return Content("audio", sound_bytes(result.sound))
    return Content.of(result.text) if result.pixels is None else _picture(result.modality, result.pixels, result.fps)


def _picture(modality: Modality, pixels: np.ndarray, fps: float | None) -> Content:
    if modality == "image":
        return Content("image", image_bytes(pixels))
    assert fps
    # Browsers play only 4:2:0, which needs even sides.
    even = np.pad(pixels, [(0, 0), (0, pixels.shape[1] % 2), (0, pixels.shape[2] % 2), (0, 0)], "edge")
    return Content("video", video_bytes(even, fps))
