"""Turns data files into shards in the cache: text is tokenized, and Megatron pairs get a table and stay in place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from filelock import Timeout

from megatron_ernie.data.cache import locked, publishing, read_manifest, write_manifest
from megatron_ernie.data.draws import DRAWS, digest, draw, draws
from megatron_ernie.data.files import map_file
from megatron_ernie.data.megatron import MegatronPair
from megatron_ernie.data.readers import read_documents
from megatron_ernie.data.shard import Shard, ShardWriter
from megatron_ernie.data.survey import DataFile, TextTally, megatron_draws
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
        missing = {entry: bundle for entry, bundle in zip(entries, bundles, strict=True) if not _is_whole(entry)}
        total, done = sum(bundle.size for bundle in missing.values()), 0

        def advance(size: int) -> None:
            nonlocal done
            done += size
            report(done / total)

        # Passing over what another process is building lets the ranks of a node share the work.
        for wait in (False, True):
            for entry, bundle in list(missing.items()):
                with suppress(Timeout), locked(entry, wait):
                    self._build(bundle, entry, advance)
                    del missing[entry]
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

    def _build(self, bundle: Bundle, entry: Path, advance: Callable[[int], None]) -> None:
        if _is_whole(entry):
            advance(bundle.size)
            return
        fill = self._tabulate if bundle.is_megatron else self._tokenize
        with publishing(entry) as draft:
            _finish(draft, fill(bundle, draft, advance))

    def _tokenize(self, bundle: Bundle, draft: Path, advance: Callable[[int], None]) -> list[ShardWriter]:
        dtype = "<u2" if self.tokenizer.vocab_size <= 2**16 else "<i4"
        valid = ShardWriter(draft, "valid", dtype)
        train = [ShardWriter(draft, f"train{variant}", dtype) for variant in range(self.variants)]
        for texts, text_draws in self._batches(bundle):
            held_out = text_draws < bundle.cutoff
            if held_out.any():
                valid.add_tokens(*self.tokenizer.encode(list(compress(texts, held_out))))
            if kept := list(compress(texts, ~held_out)):
                for variant, writer in enumerate(train):
                    seeds = draws(variant, text_draws[~held_out]).tolist() if self.tokenizer.dropout else None
                    writer.add_tokens(*self.tokenizer.encode(kept, seeds))
            advance(sum(map(len, texts)))
        return [valid, *train]

    def _batches(self, bundle: Bundle) -> Iterator[tuple[list[str], np.ndarray]]:
        """The bundle's documents and their draws, about `BATCH_CHARACTERS` at a time."""
        texts, text_draws, size = [], [], 0
        for file in bundle.files:
            tally = TextTally()
            for text in read_documents(file.path, self.text_key):
                texts.append(text)
                text_draws.append(tally.add(text))
                size += len(text)
                if size >= BATCH_CHARACTERS:
                    yield texts, np.array(text_draws, np.uint64)
                    texts, text_draws, size = [], [], 0
            if tally.survey().content != file.survey.content:
                raise UserError(f"{file.path} changed while it was being indexed. Start again once it is complete.")
        yield texts, np.array(text_draws, np.uint64)

    def _tabulate(self, bundle: Bundle, draft: Path, advance: Callable[[int], None]) -> list[ShardWriter]:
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
        return [valid, train]


def _finish(draft: Path, writers: list[ShardWriter]) -> None:
    for writer in writers:
        writer.finish()
    manifest = {
        "shards": [(writer.name, writer.dtype, writer.positions) for writer in writers],
        "bytes": {path.name: path.stat().st_size for path in draft.iterdir()},
    }
    write_manifest(draft, manifest)


def _is_whole(entry: Path) -> bool:
    """Cleaners of scratch disks remove old files one by one, so a published entry can still lack some."""
    sizes = {entry / name: size for name, size in read_manifest(entry).get("bytes", {}).items()}
    return bool(sizes) and all(path.exists() and path.stat().st_size == size for path, size in sizes.items())


def _load(bundle: Bundle, entry: Path) -> Index:
    in_place = MegatronPair(bundle.files[0].path).bin.absolute() if bundle.is_megatron else None
    valid, *train = (
        Shard(in_place or entry / f"{name}.tokens", dtype, entry / f"{name}.table", positions)
        for name, dtype, positions in read_manifest(entry)["shards"]
    )
    return Index(entry.name, train, valid)
