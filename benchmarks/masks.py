"""The masks of the attention benchmark. Each is a function of its length and a seed, and of nothing else."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

SCALE_SIDES = (1, 2, 4, 6, 8, 12, 16)
FRAME_WINDOW = 4
HIDDEN_FRAME_CHANCE = 0.1


@dataclass(frozen=True)
class Pattern:
    """One sequence's mask."""

    intervals: Tensor
    """int32 [length, R, 2]."""
    documents: Sequence[int] = ()
    """The documents' lengths, if they, `causal` and `window` describe the whole mask: more peers can then run it."""
    causal: bool = True
    window: int | None = None
    """How many keys a query sees, its own included."""


def _stack(*edges: Tensor | int) -> Tensor:
    """[length, R, 2] from start, end, start, end, ..."""
    columns = torch.broadcast_tensors(*map(torch.as_tensor, edges))
    return torch.stack(columns, -1).unflatten(-1, (-1, 2)).int()


def _spans(sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """For each position, where its group starts and ends."""
    counts = torch.tensor(sizes)
    return (counts.cumsum(0) - counts).repeat_interleave(counts), counts.cumsum(0).repeat_interleave(counts)


def _cut(length: int, parts: int, random: Random) -> list[int]:
    cuts = [0, *sorted(random.sample(range(1, length), parts - 1)), length]
    return [end - start for start, end in itertools.pairwise(cuts)]


# ERNIE's documents, as the intervals of their own rows. Texts and clips grow with the sequence's `length`.


def _text(length: int, random: Random) -> Tensor:
    size = 1 + int(random.lognormvariate(math.log(length / 10), 1))
    return _stack(torch.arange(size), size)


def _caption(random: Random) -> list[int]:
    return [1] * random.randint(16, 128)


def _scales(count: int) -> list[int]:
    """The groups of a generated image or frame: its scales, then the finished picture."""
    return [side * side for side in (*SCALE_SIDES[:count], SCALE_SIDES[count - 1])]


def _image(length: int, random: Random) -> Tensor:
    """An image that is read and then captioned, or a caption and then its generated image."""
    if random.random() < 0.5:
        groups = [random.choice((64, 144, 256, 576)), *_caption(random)]
    else:
        groups = [*_caption(random), *_scales(random.randint(5, 7))]
    return _stack(_spans(groups)[0], sum(groups))


def _video(length: int, random: Random) -> Tensor:
    """A caption, a generated clip whose frames see a window of earlier ones, and text that sees every frame."""
    before, scales, after = _caption(random), _scales(7 if length >= 8192 else 4), _caption(random)
    frames = max(2, int(random.uniform(0.2, 0.8) * length / sum(scales)))
    start = _spans([*before, *scales * frames, *after])[0]
    size, clip = len(start), slice(len(before), -len(after))
    last_viewers = [
        frame if random.random() < HIDDEN_FRAME_CHANCE else min(frame + FRAME_WINDOW, frames - 1)
        for frame in range(frames)
    ]
    gap_start, gap_end = torch.full((2, size), size)
    gap_start[clip] = len(before) + (torch.tensor(last_viewers).repeat_interleave(sum(scales)) + 1) * sum(scales)
    gap_end[clip] = size - len(after)
    return _stack(start, gap_start, gap_end, size)


def _pack(length: int, random: Random, kinds: dict[Callable[[int, Random], Tensor], int]) -> Pattern:
    """Documents of these kinds and weights, until the sequence is full."""
    intervals = torch.zeros(length, 2 if _video in kinds else 1, 2, dtype=torch.int32)
    sizes: list[int] = []
    while (start := sum(sizes)) < length:
        document = random.choices(list(kinds), list(kinds.values()))[0](length, random)[: length - start]
        intervals[start : start + len(document), : document.shape[1]] = (start + document).clamp(max=length)
        sizes.append(len(document))
    return Pattern(intervals, sizes if list(kinds) == [_text] else ())


# The twelve masks of the FlashMask paper. Their sizes and proportions are ours.


def _documents(sizes: Sequence[int], causal: bool) -> Pattern:
    start, end = _spans(sizes)
    return Pattern(_stack(torch.arange(len(end)) if causal else start, end), sizes, causal)


def _sliding_window(length: int, random: Random) -> Pattern:
    key, window = torch.arange(length), length // 16
    return Pattern(_stack(key, (key + window).clamp(max=length)), [length], window=window)


def _shared_question(length: int, random: Random) -> Pattern:
    """Each document is a question and several answers, which see the question but not each other."""
    parts = _cut(length, 16, random)
    document_end = _spans([sum(parts[first : first + 4]) for first in range(0, 16, 4)])[1]
    in_question = (torch.arange(16) % 4 == 0).repeat_interleave(torch.tensor(parts))
    return Pattern(_stack(torch.arange(length), torch.where(in_question, document_end, _spans(parts)[1])))


def _global_and_window(length: int, random: Random) -> Pattern:
    """The first tokens see all and are seen by all. The others also see their neighbours on both sides."""
    key, size = torch.arange(length), length // 16
    return Pattern(_stack(0, torch.where(key < size, length, size), key - size, key + size + 1).clamp(0, length))


def _causal_blockwise(length: int, random: Random) -> Pattern:
    """Examples that each see themselves alone, then a test block that sees them all."""
    key, sizes = torch.arange(length), _cut(length, 6, random)
    return Pattern(_stack(key, _spans(sizes)[1], key.clamp(min=length - sizes[-1]), length))


def _prefix_lm(sizes: Sequence[int], random: Random) -> Pattern:
    """Each document has a prefix that sees itself in both directions."""
    (start, end), key = _spans(sizes), torch.arange(sum(sizes))
    prefix = torch.tensor([int(size * random.uniform(0.2, 0.6)) for size in sizes])
    return Pattern(_stack(torch.where(key - start < prefix.repeat_interleave(torch.tensor(sizes)), start, key), end))


def _qk_sparse(length: int, random: Random) -> Pattern:
    """Causal, less one run of keys and one run of queries."""
    key, size = torch.arange(length), length // 8
    first_key, first_query = random.randrange(length - size), random.randrange(length - size)
    start = torch.where((first_key <= key) & (key < first_key + size), length, key)
    return Pattern(_stack(start, first_query, start.clamp(min=first_query + size), length))


def _random_eviction(length: int, random: Random) -> Pattern:
    """Causal, but each key leaves the cache at a random later row."""
    ends = [random.randint(key + 1, length) for key in range(length)]
    return Pattern(_stack(torch.arange(length), torch.tensor(ends)))


Generator = Callable[[int, Random], Pattern]

ERNIE: dict[str, Generator] = {
    "packed text": lambda length, random: _pack(length, random, {_text: 1}),
    "captioned images": lambda length, random: _pack(length, random, {_image: 1}),
    "windowed video": lambda length, random: _pack(length, random, {_video: 1}),
    "mixed": lambda length, random: _pack(length, random, {_text: 6, _image: 12, _video: 1}),
}
FLASHMASK: dict[str, Generator] = {
    "full": lambda length, random: _documents([length], causal=False),
    "causal": lambda length, random: _documents([length], causal=True),
    "sliding window": _sliding_window,
    "causal document": lambda length, random: _documents(_cut(length, 6, random), causal=True),
    "document": lambda length, random: _documents(_cut(length, 6, random), causal=False),
    "shared question": _shared_question,
    "global + window": _global_and_window,
    "causal blockwise": _causal_blockwise,
    "prefix-LM document": lambda length, random: _prefix_lm(_cut(length, 6, random), random),
    "prefix-LM causal": lambda length, random: _prefix_lm([length], random),
    "QK-sparse": _qk_sparse,
    "random eviction": _random_eviction,
}


def generate(name: str, length: int, batch: int) -> list[Pattern]:
    """The mask `name` for each sequence of a batch."""
    return [(ERNIE | FLASHMASK)[name](length, Random(seed)) for seed in range(batch)]
