"""The second pass over the input: what is left goes through the classifier, and into shards."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice, zip_longest
from pathlib import Path
from typing import NamedTuple, TextIO

import torch

from megatron_ernie.data.cache import is_whole, seal
from megatron_ernie.data.curation.classifier import Classifier
from megatron_ernie.data.curation.duplicates import copies_in, removal_of
from megatron_ernie.data.curation.judge import text_digest
from megatron_ernie.data.curation.notes import Removal, Work
from megatron_ernie.data.curation.plan import Part, group_spans
from megatron_ernie.data.curation.spans import Document, read_span
from megatron_ernie.data.indexing.preparing import has_shard, write_shard
from megatron_ernie.data.reading.records import Record
from megatron_ernie.errors import UserError
from megatron_ernie.files import publishing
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


class Verdict(NamedTuple):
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
        for count, group in enumerate(group_spans(spans, ordered, work.plan.chunk_bytes)):
            folder = work.config.prepare.out / part.folder
            shards.append(ShardPlan(folder, f"{count:05}", group, frozenset(group) - seen))
            seen.update(group)
    return shards


@dataclass(frozen=True)
class Writer:
    """Each process loads the tokenizers and the classifier when it first needs them."""

    work: Work
    shards: Sequence[ShardPlan]
    device: torch.device

    def is_done(self, number: int) -> bool:
        return is_whole(self.work.entry("written", number)) and has_shard(*self.shards[number][:2])

    def write(self, number: int) -> None:
        """Writes the shard, and beside the other work its list of removed documents and its counts."""
        shard, counts = self.shards[number], Counter[tuple[str, ...]]()
        with publishing(self.work.entry("written", number)) as draft:
            with (draft / REMOVED).open("w", encoding="utf-8", errors="replace") as removed:
                kept = self._kept(shard, counts, removed)
                write_shard(shard.folder, shard.name, kept, self._tokenizers, self.work.config.data)
            seal(draft, {"counts": list(counts.items())})

    @cached_property
    def _tokenizers(self) -> Tokenizers:
        tokenizers = open_tokenizers(self.work.folder / "tokenizers")
        for tokenizer in tokenizers.media().values():
            tokenizer.to(self.device)
        return tokenizers

    @cached_property
    def _classifier(self) -> Classifier:
        return Classifier(self.work.config.prepare.classifier, self.device)

    def _kept(self, shard: ShardPlan, counts: Counter[tuple[str, ...]], removed: TextIO) -> Iterator[str | Record]:
        verdicts = ((span, verdict) for span in shard.spans for verdict in self._verdicts(span))
        for span, (document, where, removal) in self._classified(verdicts):
            if span in shard.reported:
                counts[str(self.work.plan.spans[span].path), *(removal or ())[:2]] += 1
                if removal:
                    line = {"where": where, **removal._asdict(), "excerpt": document.text[:_EXCERPT]}
                    removed.write(json.dumps(line, ensure_ascii=False) + "\n")
            if not removal:
                yield document.content

    def _verdicts(self, number: int) -> Iterator[Verdict]:
        work, span = self.work, self.work.plan.spans[number]
        changed = UserError(f"{span.path} changed while it was being prepared. Start again in another prepare.out.")
        copies = copies_in(work, number)
        copy, original = next(copies, (-1, -1))
        documents = read_span(span, work.config.data.text_key, work.first_lines[number])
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
            yield Verdict(document, work.where(own, note), removal)

    def _classified(self, verdicts: Iterator[tuple[int, Verdict]]) -> Iterator[tuple[int, Verdict]]:
        """It costs the most, so it comes last, and reads no copies."""
        if not self.work.config.prepare.classifier.model:
            yield from verdicts
        while batch := list(islice(verdicts, _CLASSIFIED_AT_ONCE)):
            texts = {row: each.document.text for row, (_, each) in enumerate(batch) if not each.removal}
            texts = {row: text for row, text in texts.items() if text.strip()}
            flaws = dict(zip(texts, self._classifier.flaws(list(texts.values())), strict=True))
            for row, (span, verdict) in enumerate(batch):
                flaw = flaws.get(row)
                yield span, verdict._replace(removal=Removal("classifier", *flaw)) if flaw else verdict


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
