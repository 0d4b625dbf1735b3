"""The index of text: a shard for validation, and one for each dropout variant of what is trained.

Raw text is tokenized into the cache. Megatron pairs and prepared shards keep their tokens, and only get tables there.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from megatron_ernie.data.arrays import Array, Folder
from megatron_ernie.data.cache import Advance, Job, Manifest, Report, cache_folder, provide
from megatron_ernie.data.draws import DRAWS, digest, draw, draws
from megatron_ernie.data.indexing.prepared import Prepared, PreparedText
from megatron_ernie.data.indexing.shard import Shard, ShardWriter, token_type
from megatron_ernie.data.indexing.survey import DataFile, TextTally, megatron_draws
from megatron_ernie.data.reading.megatron import MegatronPair
from megatron_ernie.data.reading.readers import read_documents
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.errors import UserError, ignore

if TYPE_CHECKING:
    from megatron_ernie.tokenizers.text import TextTokenizer

BUNDLE_CHARACTERS = 2**26
BATCH_CHARACTERS = 2**20


class Index(NamedTuple):
    key: str
    """Names the tokens in the shards, wherever they came from."""
    valid: Shard
    train: list[Shard]


class _Order(NamedTuple):
    """An index that is yet to be built or opened."""

    job: Job
    in_place: Sequence[Array | None] = ()
    """For each shard, validation first, its tokens if they lie outside the cache."""

    def open(self, folder: Folder) -> Index:
        shards = [Shard.open(folder, *each) for each in folder.manifest["shards"]]
        for number, tokens in enumerate(self.in_place):
            if tokens is not None:
                shards[number] = shards[number]._replace(tokens=tokens)
        return Index(folder.path.name, shards[0], shards[1:])


@dataclass(frozen=True)
class TextIndexer:
    """Everywhere, documents whose draw is below a `cutoff` are for validation."""

    tokenizer: "TextTokenizer"
    settings: DataSettings

    def index(
        self, groups: Sequence[tuple[Sequence[DataFile], Sequence[Prepared], int]], report: Report
    ) -> list[list[Index]]:
        """For each group of files and prepared folders, with its cutoff. What the cache lacks is built."""
        planned = [list(self._plan(*group)) for group in groups]
        folders = iter(provide([each.job for row in planned for each in row if isinstance(each, _Order)], report))
        return [[each.open(next(folders)) if isinstance(each, _Order) else each for each in row] for row in planned]

    def _plan(self, files: Sequence[DataFile], prepared: Sequence[Prepared], cutoff: int) -> Iterator[_Order | Index]:
        variants = self.settings.dropout_variants if self.tokenizer.dropout and cutoff < DRAWS else 1
        root, fingerprint = cache_folder(self.settings.cache_dir) / "indexes", self.tokenizer.fingerprint
        for bundle in _bundles(files):
            contents, size = [file.survey.content for file in bundle], sum(file.survey.size for file in bundle)
            if bundle[0].survey.id_range:
                ids = self._megatron_ids(bundle[0])
                entry = root / digest(contents, cutoff, fingerprint, 1)
                yield _Order(Job(entry, size, partial(self._tabulate, bundle[0], ids, cutoff)), [ids, ids])
            else:
                entry = root / digest(contents, cutoff, fingerprint, variants)
                yield _Order(Job(entry, size, partial(self._tokenize, bundle, cutoff, variants)))
        for text in (text for folder in prepared for text in folder.texts(fingerprint, variants)):
            key = digest(text.content, cutoff, fingerprint, len(text.train))
            job = Job(root / key, text.train[0].positions, partial(self._hold_out, text, cutoff))
            tokens = [None, *(shard.tokens for shard in text.train)]
            yield _Order(job, tokens) if cutoff else Index(key, text.valid, text.train)

    def _tokenize(
        self, files: Sequence[DataFile], cutoff: int, variants: int, draft: Path, advance: Advance
    ) -> Manifest:
        writer = TextWriter(draft, self.tokenizer, variants)
        for texts, text_draws in in_batches(document for file in files for document in self._documents(file)):
            writer.add(texts, text_draws, cutoff)
            advance(sum(map(len, texts)))
        return writer.finish()

    def _documents(self, file: DataFile) -> Iterator[tuple[str, int]]:
        tally = TextTally()
        yield from ((text, tally.add(text)) for text in read_documents(file.path, self.settings.text_key, ignore))
        if tally.survey().content != file.survey.content:
            raise _changed(file.path)

    def _megatron_ids(self, file: DataFile) -> Array:
        for token in file.survey.id_range or ():
            if not 0 <= token < self.tokenizer.vocab_size:
                raise UserError(
                    f"{file.path.with_suffix('')} holds the token id {token}, but the tokenizer's ids are 0 to "
                    f"{self.tokenizer.vocab_size - 1}. Use the tokenizer that made this data (tokenizers.text)."
                )
        pair = MegatronPair(file.path)
        return Array(pair.bin.absolute(), pair.dtype, file.survey.size * pair.dtype.itemsize, _changed)

    def _tabulate(self, file: DataFile, ids: Array, cutoff: int, draft: Path, advance: Advance) -> Manifest:
        valid, train = ShardWriter(draft, "valid", ids.dtype.str), ShardWriter(draft, "train0", ids.dtype.str)
        for starts, sizes in MegatronPair(file.path).documents():
            # The stream ends every document itself.
            lengths = sizes - (ids[:][starts + sizes - 1] == self.tokenizer.end_id)
            held_out = megatron_draws(file.survey.content, starts) < cutoff
            valid.add_rows(starts[held_out], lengths[held_out])
            train.add_rows(starts[~held_out], lengths[~held_out])
            advance(int(sizes.sum()))
        return {"shards": [valid.finish(), train.finish()]}

    def _hold_out(self, text: PreparedText, cutoff: int, draft: Path, advance: Advance) -> Manifest:
        held_out, first = text.draws[:] < cutoff, text.train[0]
        writer = TextWriter(draft, self.tokenizer, len(text.train))
        documents = first.ids(held_out)
        while batch := list(islice(documents, 256)):
            if self.tokenizer.dropout:
                # Validation has no dropout. A tokenizer that has any loses nothing, so the text can be had back.
                writer.valid.add_tokens(*self.tokenizer.encode(list(map(self.tokenizer.decode, batch))))
            else:
                writer.valid.add_tokens(np.concatenate(batch), np.array(list(map(len, batch))))
        for own, shard in zip(writer.train, text.train, strict=True):
            own.add_rows(*shard.extents()[~held_out].T)
        advance(first.positions)
        return writer.finish()


class TextWriter:
    """Writes the shards "valid", "train0", "train1" and so on."""

    def __init__(self, draft: Path, tokenizer: "TextTokenizer", variants: int) -> None:
        self._tokenizer, dtype = tokenizer, token_type(tokenizer.vocab_size)
        self.valid = ShardWriter(draft, "valid", dtype)
        self.train = [ShardWriter(draft, f"train{variant}", dtype) for variant in range(variants)]

    def add(self, texts: Sequence[str], text_draws: np.ndarray, cutoff: int = 0) -> None:
        held_out = text_draws < cutoff
        if held_out.any():
            self.valid.add_tokens(*self._tokenizer.encode(list(compress(texts, held_out))))
        if kept := list(compress(texts, ~held_out)):
            for variant, writer in enumerate(self.train):
                seeds = draws(variant, text_draws[~held_out]).tolist() if self._tokenizer.dropout else None
                writer.add_tokens(*self._tokenizer.encode(kept, seeds))

    def finish(self) -> Manifest:
        return {"shards": [writer.finish() for writer in (self.valid, *self.train)]}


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


def _bundles(files: Sequence[DataFile]) -> Iterator[list[DataFile]]:
    """Small text files share an index, and a Megatron pair has its own. The order follows from the content alone."""
    waiting = []
    for file in sorted(files, key=lambda file: file.survey.content):
        if file.survey.id_range:
            yield [file]
        elif file.survey.size:
            waiting.append(file)
            # Each file decides by itself whether it ends a bundle, so a change in one leaves the others' as they are.
            if draw(file.survey.content) / DRAWS < file.survey.size / BUNDLE_CHARACTERS:
                yield waiting
                waiting = []
    if waiting:
        yield waiting


def _changed(path: Path) -> UserError:
    return UserError(f"{path} changed while it was in use. Start again once it is complete.")
