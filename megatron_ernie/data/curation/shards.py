"""The second pass over the input: what is left goes through the classifier, and into shards."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, islice, zip_longest
from pathlib import Path
from typing import NamedTuple, TextIO

import torch

from megatron_ernie.data.curation.classifier import Classifier
from megatron_ernie.data.curation.duplicates import copies_in, removal_of
from megatron_ernie.data.curation.judge import DAMAGED, text_digest
from megatron_ernie.data.curation.pieces import Content, sums_of
from megatron_ernie.data.curation.plan import Part
from megatron_ernie.data.curation.spans import Document, group_by_size, read_span
from megatron_ernie.data.curation.work import Removal, Work
from megatron_ernie.data.indexing.prepared import SHARDS
from megatron_ernie.data.indexing.preparing import write_shard
from megatron_ernie.data.reading.records import Record
from megatron_ernie.errors import DamagedRecordError, OnDamage, UserError
from megatron_ernie.tokenizers.bundle import Tokenizers, open_tokenizers

REMOVED = "removed.jsonl"
_CLASSIFIED_AT_ONCE = 256
_EXCERPT = 100


class ShardPlan(NamedTuple):
    folder: Path
    name: str
    spans: list[int]
    reported: frozenset[int]
    """Those of its spans that no earlier folder has too."""

    @property
    def path(self) -> Path:
        return self.folder / SHARDS / self.name


class Verdict(NamedTuple):
    span: int
    document: Document
    where: str
    removal: Removal | None


def plan_shards(work: Work, parts: Sequence[Part]) -> list[ShardPlan]:
    """A folder's files of text come in the order of their contents' digests, as training reads raw ones."""
    spans, shards, seen = work.plan.spans, [], set[int]()
    numbers = {path: list(group) for path, group in groupby(range(len(spans)), lambda number: spans[number].path)}
    for part in parts:
        files = sorted((numbers[path] for path in part.files if path in numbers), key=lambda each: _order(work, each))
        ordered = (number for file in files for number in file)
        for count, group in enumerate(group_by_size(ordered, lambda number: spans[number].size, work.plan.chunk_bytes)):
            folder = work.config.prepare.out / part.folder
            shards.append(ShardPlan(folder, f"{count:05}", group, frozenset(group) - seen))
            seen.update(group)
    return shards


class _Tally:
    """The documents of a shard by their file and their fate, and a line for each that was removed."""

    def __init__(self, work: Work, shard: ShardPlan, removed: TextIO) -> None:
        self.spans, self.reported, self.removed = work.plan.spans, shard.reported, removed
        self.counts = Counter[tuple[str, ...]]()

    def add(self, span: int, where: str, removal: Removal | None, text: str) -> None:
        if span in self.reported:
            self.counts[str(self.spans[span].path), *(removal or ())[:2]] += 1
            if removal:
                line = {"where": where, **removal._asdict(), "excerpt": text[:_EXCERPT]}
                self.removed.write(json.dumps(line, ensure_ascii=False) + "\n")

    def add_unreadable(self, span: int, error: DamagedRecordError) -> None:
        self.add(span, str(self.spans[span].path), Removal(DAMAGED, "cannot be read", str(error)), "")


@dataclass(frozen=True)
class Writer:
    """Each process loads the tokenizers and the classifier when it first needs them."""

    work: Work
    shards: Sequence[ShardPlan]
    device: torch.device

    def write(self, number: int, draft: Path) -> Content:
        """Writes the shard in its place, and its list of removed documents in `draft`."""
        shard, config = self.shards[number], self.work.config
        with (draft / REMOVED).open("w", encoding="utf-8", errors="replace") as removed:
            tally = _Tally(self.work, shard, removed)
            write_shard(shard.folder, shard.name, self._kept(shard, tally), self._tokenizers, config.data)
        return {"counts": list(tally.counts.items()), "results": sums_of(shard.path.iterdir(), config.prepare.out)}

    @cached_property
    def _tokenizers(self) -> Tokenizers:
        tokenizers = open_tokenizers(self.work.tokenizers)
        for tokenizer in tokenizers.media().values():
            tokenizer.to(self.device)
        return tokenizers

    @cached_property
    def _classifier(self) -> Classifier:
        return Classifier(self.work.config.prepare.classifier, self.device)

    def _kept(self, shard: ShardPlan, tally: _Tally) -> Iterator[str | Record]:
        verdicts: Iterator[Verdict]
        verdicts = (each for span in shard.spans for each in self._verdicts(span, partial(tally.add_unreadable, span)))
        if self.work.config.prepare.classifier.model:
            verdicts = self._classified(verdicts)
        for span, document, where, removal in verdicts:
            tally.add(span, where, removal, document.text)
            if not removal:
                yield document.content

    def _verdicts(self, number: int, on_damage: OnDamage) -> Iterator[Verdict]:
        work, span = self.work, self.work.plan.spans[number]
        changed = UserError(f"{span.path} changed while it was being prepared. Start again in another prepare.out.")
        copies = copies_in(work, number)
        copy, original = next(copies, (-1, -1))
        documents = read_span(span, work.config.data.text_key, on_damage, work.first_lines[number])
        for document, noted in zip_longest(documents, work.notes(number)):
            if document is None or noted is None or document.place != noted[1].place:
                raise changed
            own, note = noted
            if not note.removal and not note.modalities and note.digest != text_digest(document.text):
                raise changed
            removal = note.removal
            if own == copy:
                removal = removal_of(work, note, original)
                copy, original = next(copies, (-1, -1))
            yield Verdict(number, document, work.where(own, note), removal)

    def _classified(self, verdicts: Iterator[Verdict]) -> Iterator[Verdict]:
        """It costs the most, so it comes last, and reads no copies."""
        while batch := list(islice(verdicts, _CLASSIFIED_AT_ONCE)):
            texts = {row: each.document.text for row, each in enumerate(batch) if not each.removal}
            texts = {row: text for row, text in texts.items() if text.strip()}
            flaws = dict(zip(texts, self._classifier.flaws(list(texts.values())), strict=True))
            for row, verdict in enumerate(batch):
                flaw = flaws.get(row)
                yield verdict._replace(removal=Removal("classifier", *flaw)) if flaw else verdict


def _order(work: Work, file: Sequence[int]) -> tuple[bool, str]:
    """For the spans of a file of text, the digest that a survey gives it. Media come last."""
    if work.plan.spans[file[0]].has_media:
        return True, ""
    hasher = hashlib.sha256()
    for span in file:
        with (work.scan(work.plan.chunk_of(span)) / "draws").open("rb") as draws:
            draws.seek(8 * work.scanned[span].first)
            hasher.update(draws.read(8 * work.scanned[span].documents))
    return False, hasher.hexdigest()
