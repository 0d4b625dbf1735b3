"""Turns data files into shards in the cache: text is tokenized, and Megatron pairs get a table and stay in place."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from megatron_ernie.data.cache import Advance, Job, Manifest, provide, read_manifest
from megatron_ernie.data.draws import DRAWS, digest, draw, draws
from megatron_ernie.data.indexing.shard import Shard, ShardWriter, load_shards, token_type
from megatron_ernie.data.indexing.survey import DataFile, TextTally, megatron_draws
from megatron_ernie.data.reading.files import map_file
from megatron_ernie.data.reading.megatron import MegatronPair
from megatron_ernie.data.reading.readers import read_documents
from megatron_ernie.errors import UserError

if TYPE_CHECKING:
    from megatron_ernie.tokenizers.text import TextTokenizer

BUNDLE_CHARACTERS = 2**26
BATCH_CHARACTERS = 2**20


class Bundle(NamedTuple):
    """Files that are indexed together: some text files, or one Megatron pair."""

    files: tuple[DataFile, ...]
    cutoff: int
    """Documents whose draw is below this are for validation."""

    @property
    def size(self) -> int:
        return sum(file.survey.size for file in self.files)

    @property
    def is_megatron(self) -> bool:
        return self.files[0].survey.id_range is not None


class Index(NamedTuple):
    key: str
    """Names the tokens in the shards, wherever they came from."""
    train: list[Shard]
    """One for each dropout variant."""
    valid: Shard


def bundle_files(files: Sequence[DataFile], cutoff: int) -> list[Bundle]:
    """Groups small text files, so that they do not each need a shard. The order follows from the content alone."""
    bundles, waiting = [], []
    for file in sorted(files, key=lambda file: file.survey.content):
        if file.survey.id_range:
            bundles.append(Bundle((file,), cutoff))
            continue
        waiting.append(file)
        # Each file decides by itself whether it ends a bundle, so a new or changed file leaves the others' as they are.
        if draw(file.survey.content) / DRAWS < file.survey.size / BUNDLE_CHARACTERS:
            bundles.append(Bundle(tuple(waiting), cutoff))
            waiting = []
    return [*bundles, Bundle(tuple(waiting), cutoff)] if waiting else bundles


@dataclass(frozen=True)
class Indexer:
    folder: Path
    tokenizer: "TextTokenizer"
    text_key: str
    variants: int

    def index(self, bundles: Sequence[Bundle], report: Callable[[float], None]) -> list[Index]:
        """The index of each bundle, built if the cache lacks it. `report` hears the share of that work done."""
        for bundle in bundles:
            self._check_ids(bundle.files[0])
        entries = [self._entry(bundle) for bundle in bundles]
        jobs = (
            Job(each.size, partial(self._tabulate if each.is_megatron else self._tokenize, each)) for each in bundles
        )
        provide(dict(zip(entries, jobs, strict=True)), report)
        return [_load(bundle, entry) for bundle, entry in zip(bundles, entries, strict=True)]

    def _check_ids(self, file: DataFile) -> None:
        for token in file.survey.id_range or ():
            if not 0 <= token < self.tokenizer.vocab_size:
                raise UserError(
                    f"{file.path.with_suffix('')} holds the token id {token}, but the tokenizer's ids are 0 to "
                    f"{self.tokenizer.vocab_size - 1}. Use the tokenizer that made this data (tokenizers.text)."
                )

    def _entry(self, bundle: Bundle) -> Path:
        contents = [file.survey.content for file in bundle.files]
        variants = 1 if bundle.is_megatron or bundle.cutoff == DRAWS else self.variants
        return self.folder / digest(contents, bundle.cutoff, self.tokenizer.fingerprint, variants)

    def _tokenize(self, bundle: Bundle, draft: Path, advance: Advance) -> Manifest:
        writer = TextWriter(draft, self.tokenizer, self.variants)
        for texts, text_draws in in_batches(self._documents(bundle)):
            writer.add(texts, text_draws, bundle.cutoff)
            advance(sum(map(len, texts)))
        return writer.finish()

    def _documents(self, bundle: Bundle) -> Iterator[tuple[str, int]]:
        for file in bundle.files:
            tally = TextTally()
            yield from ((text, tally.add(text)) for text in read_documents(file.path, self.text_key))
            if tally.survey().content != file.survey.content:
                raise UserError(f"{file.path} changed while it was being indexed. Start again once it is complete.")

    def _tabulate(self, bundle: Bundle, draft: Path, advance: Advance) -> Manifest:
        (file,) = bundle.files
        pair = MegatronPair(file.path)
        ids = map_file(pair.bin, pair.dtype.str)
        valid, train = ShardWriter(draft, "valid", pair.dtype.str), ShardWriter(draft, "train0", pair.dtype.str)
        for starts, sizes in pair.documents():
            # The stream ends every document itself.
            lengths = sizes - (ids[starts + sizes - 1] == self.tokenizer.end_id)
            held_out = megatron_draws(file.survey.content, starts) < bundle.cutoff
            valid.add_rows(starts[held_out], lengths[held_out])
            train.add_rows(starts[~held_out], lengths[~held_out])
            advance(int(sizes.sum()))
        return {"shards": [valid.finish(), train.finish()]}


class TextWriter:
    """Writes the shards "valid", "train0", "train1" and so on."""

    def __init__(self, draft: Path, tokenizer: "TextTokenizer", variants: int) -> None:
        self._tokenizer, dtype = tokenizer, token_type(tokenizer.vocab_size)
        self._valid = ShardWriter(draft, "valid", dtype)
        self._train = [ShardWriter(draft, f"train{variant}", dtype) for variant in range(variants)]

    def add(self, texts: Sequence[str], text_draws: np.ndarray, cutoff: int = 0) -> None:
        held_out = text_draws < cutoff
        if held_out.any():
            self._valid.add_tokens(*self._tokenizer.encode(list(compress(texts, held_out))))
        if kept := list(compress(texts, ~held_out)):
            for variant, writer in enumerate(self._train):
                seeds = draws(variant, text_draws[~held_out]).tolist() if self._tokenizer.dropout else None
                writer.add_tokens(*self._tokenizer.encode(kept, seeds))

    def finish(self) -> Manifest:
        return {"shards": [writer.finish() for writer in (self._valid, *self._train)]}


def in_batches(documents: Iterable[tuple[str, int]]) -> Iterator[tuple[list[str], np.ndarray]]:
    """Texts and their draws, about `BATCH_CHARACTERS` at a time."""
    texts, text_draws, size = [], [], 0
    for text, text_draw in documents:
        texts.append(text)
        text_draws.append(text_draw)
        size += len(text)
        if size >= BATCH_CHARACTERS:
            yield texts, np.array(text_draws, np.uint64)
            texts, text_draws, size = [], [], 0
    yield texts, np.array(text_draws, np.uint64)


def load_index(entry: Path, tokens: Sequence[Path] = (), valid_tokens: Path | None = None) -> Index:
    """The tokens lie in the entry, unless files are named in which they stay."""
    manifest = read_manifest(entry)
    valid, *train = load_shards(entry, manifest["shards"], manifest["bytes"])
    train = [replace(shard, tokens=path) for shard, path in zip(train, tokens, strict=False)] or train
    return Index(entry.name, train, replace(valid, tokens=valid_tokens or valid.tokens))


def _load(bundle: Bundle, entry: Path) -> Index:
    if not bundle.is_megatron:
        return load_index(entry)
    in_place = MegatronPair(bundle.files[0].path).bin.absolute()
    return load_index(entry, [in_place], in_place)
