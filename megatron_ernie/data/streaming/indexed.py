"""A corpus whose indexes are on disk, and its streams."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_ernie.data.cache import cache_folder
from megatron_ernie.data.draws import draw
from megatron_ernie.data.indexing.shard import Shard
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.data.streaming.classes import MediaClass, Selection, open_classes
from megatron_ernie.data.streaming.documents import Composer
from megatron_ernie.data.streaming.media_tape import MediaShare, MediaTape
from megatron_ernie.data.streaming.mixture import (
    Ingredient,
    Source,
    Weights,
    ingredients_of,
    mix,
    names_classes,
    weigh_classes,
)
from megatron_ernie.data.streaming.plan import Rules
from megatron_ernie.data.streaming.stream import Shape, TrainStream, ValidStream
from megatron_ernie.data.streaming.text_tape import MixedText, TextShare, TextTape
from megatron_ernie.data.streaming.windows import Windows
from megatron_ernie.errors import UserError

log = logging.getLogger(__name__)

ANY_LENGTH = 2**31
POOR_FILL = 0.9


@dataclass(frozen=True)
class IndexedCorpus:
    sources: list[Source]
    by_entry: Callable[[], list[Source]]
    """The same with each entry's text apart, which a mixture by entry needs."""
    valid: list[Shard]
    valid_selections: list[Selection]
    composer: Composer
    """For validation."""
    settings: DataSettings
    fingerprint: str
    """Changes with the training documents, their tokens or their weights, and not with paths, times or formats."""
    valid_fingerprint: str
    """The same for `data.valid`."""
    damaged: int
    """The records of `data.train` that indexing skipped."""

    @property
    def cache(self) -> Path:
        return cache_folder(self.settings.cache_dir)

    @property
    def train_tokens(self) -> int:
        """The positions in one epoch of every class, were nothing too long."""
        return sum(each.positions for each in self.mixture(ANY_LENGTH))

    def mixture(self, seq_len: int, weights: Weights | None = None) -> list[Ingredient]:
        """Each class that a stage trains on, with its documents, positions and share."""
        if weights is not None and names_classes(weights, self.settings.train):
            return weigh_classes(self.mixture(seq_len), weights)
        sources = self.sources if weights is None else self.by_entry()
        rules = Rules.for_training(seq_len, self.settings.media_variants, self.settings.prompt_dropout)
        classes = iter(open_classes([each for source in sources for each in source.selections], rules, self.cache))
        return mix(
            [(each, ingredients_of(each, [next(classes) for _ in each.selections])) for each in sources], weights
        )

    def describe(self, seq_len: int, weights: Weights | None = None) -> list[str]:
        """A line for each class, summed over the sources."""
        sums: dict[str, Counter[str]] = {}
        for each in self.mixture(seq_len, weights):
            own = {"documents": each.documents, "positions": each.positions, "share": float(each.share)}
            sums.setdefault(each.name, Counter()).update(own)
        line = "{0}: {documents:,} documents, {positions:,} positions, {share:.1%} of the mixture"
        return [line.format(name, **values) for name, values in sums.items()]

    def train_stream(
        self,
        seq_len: int,
        mtp_depth: int,
        seed: int,
        weights: Weights | None = None,
        earlier: Sequence[tuple[int, int, Weights | None]] = (),
        longest: int | None = None,
    ) -> TrainStream:
        """One stage's samples, which count from 0. An entry that `weights` lacks or gives 0 is off.

        `earlier` has the positions, `seq_len` and weights of the stages before, so that each class goes on where they
        stopped. Text is shuffled in runs of `longest` positions. Give every stage the longest `seq_len` of them all:
        otherwise each length has an order of its own, and a stage meets again some of the text that was trained.
        """
        taken: Counter[tuple[int, str]] = Counter()
        for positions, length, own in earlier:
            mixed = self.mixture(length, own)
            windows = _windows(mixed, length, seed, taken)
            for each in mixed:
                taken[each.key] += int(positions * each.share * (windows.fill if windows else 1))
        mixed, run = self.mixture(seq_len, weights), max(seq_len, longest or 0)
        texts = []
        for each in mixed:
            if each.media:
                _check_fit(each.media, each.label, is_needed=True)
            else:
                tape = TextTape(each.source.variants, run, draw(seed, each.source.number))
                texts.append(TextShare(tape, each.share, taken[each.key]))
        windows = _windows(mixed, seq_len, seed, taken)
        if windows and windows.fill < POOR_FILL:
            message = "Sequences of %d positions are only %.0f%% full, as records stay whole. Longer ones waste less."
            log.warning(message, seq_len, 100 * float(windows.fill))
        noise = {key: getattr(self.settings, key) for key in ("bit_flips", "hidden_frames", "voice_dropout")}
        shape = self._shape(seq_len, mtp_depth)
        return TrainStream(MixedText(texts, seq_len), windows, shape, replace(self.composer, **noise))

    def valid_stream(self, seq_len: int, mtp_depth: int) -> ValidStream | None:
        classes = open_classes(self.valid_selections, Rules(seq_len), self.cache)
        is_empty = not any(shard.positions for shard in self.valid) and not any(each.positions for each in classes)
        for each in classes:
            _check_fit(each, f"{each.name} in the validation data", is_needed=is_empty)
        return None if is_empty else ValidStream(self.valid, self._shape(seq_len, mtp_depth), classes, self.composer)

    def _shape(self, seq_len: int, mtp_depth: int) -> Shape:
        tokenizer = self.composer.store.tokenizers.text
        return Shape(seq_len, mtp_depth, tokenizer.start_id, tokenizer.end_id)


def _windows(mixed: Sequence[Ingredient], seq_len: int, seed: int, taken: Counter[tuple[int, str]]) -> Windows | None:
    shares = [
        MediaShare(MediaTape(each.media, draw(seed, *each.key)), each.share, taken[each.key])
        for each in mixed
        if each.media and each.positions
    ]
    return Windows(shares, seq_len) if shares else None


def _check_fit(media: MediaClass, label: str, is_needed: bool) -> None:
    (least, most), seq_len = media.needs, media.rules.seq_len
    if media.left_out and is_needed and not media.positions:
        raise UserError(
            f"no document of {label} fits in a sequence of {seq_len:,} positions. The shortest needs a seq_len of "
            f"{least:,} and the longest {most:,}. Raise it, or leave these out."
        )
    if media.left_out:
        message = "Left out of %s: %d of %d records, as too long for a sequence of %d. All would fit in %d."
        log.warning(message, label, media.left_out, media.records, seq_len, most)
