"""Estimating the disk that the work needs, from a sample of the input."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from megatron_ernie.data.curation.provision import Named
from megatron_ernie.data.curation.spans import Document, Span, read_span
from megatron_ernie.data.curation.work import Work
from megatron_ernie.data.indexing.catalog import describe
from megatron_ernie.data.indexing.preparing import estimate_bytes
from megatron_ernie.errors import DamagedRecordError, UserError, ignore
from megatron_ernie.tokenizers.text import train_text_tokenizer

_TEXT_PLACES, _MEDIA_PLACES = 16, 128
"""Media need more: a folder of small pictures may be a sliver of the input and much of the result."""
_SAMPLE_BYTES = 2**15
_STAND_IN_VOCABULARY = 2**12
_NOTE_BYTES, _KEY_BYTES = 160, 900
"""Of one document: its note, and what finding its copies adds."""


class Estimate(NamedTuple):
    result: int
    scratch: int
    """More while the work goes on."""


def estimate_disk(work: Work, named: Named) -> Estimate:
    """As if nothing were removed. A text tokenizer that is yet to be trained is stood in for by a smaller one."""
    config, result, documents = work.config, 0.0, 0.0
    samples = [
        sample
        for has_media, count in ((False, _TEXT_PLACES), (True, _MEDIA_PLACES))
        for sample in _samples([span for span in work.plan.spans if span.has_media == has_media], count, work, named)
    ]
    settings = config.tokenizers.text
    small = settings.model_copy(
        update={"vocab_size": min(settings.vocab_size, _STAND_IN_VOCABULARY), "phrase_length": None}
    )
    text = named.text or train_text_tokenizer(["...", *(each.text for _, sample in samples for each in sample)], small)
    tokenizers = named.beside(text)
    for scale, sample in samples:
        result += scale * estimate_bytes((each.content for each in sample), tokenizers, config.data)
        documents += scale * len(sample)
    return Estimate(round(result), round(documents * (_NOTE_BYTES + config.prepare.duplicates.enabled * _KEY_BYTES)))


def check_room(estimate: Estimate, out: Path) -> None:
    written = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    needed, free = sum(estimate) - written, shutil.disk_usage(out).free
    if needed > free:
        raise UserError(
            f"prepare.out={out} needs about {in_units(needed)} more, and its disk has {in_units(free)} free. Make "
            "room, choose another disk, or lower data.dropout_variants or data.media_variants. If the steps will "
            "remove enough, set prepare.check_disk=false."
        )


def in_units(size: float) -> str:
    power = min(4, max(1, (len(str(round(size))) - 1) // 3))
    return f"{size / 1000**power:,.1f} {' kMGT'[power]}B"


def _samples(spans: Sequence[Span], count: int, work: Work, named: Named) -> Iterator[tuple[float, list[Document]]]:
    """The first documents of the spans at `count` evenly spaced bytes, each with how many times its like there are."""
    total, passed = sum(span.size for span in spans), 0
    for span in spans:
        places = (passed + span.size) * count // max(total, 1) - passed * count // max(total, 1)
        passed += span.size
        sample, size = [], 0
        for document in read_span(span, work.config.data.text_key, ignore) if places else ():
            size += document.size
            if _is_usable(document, named):
                sample.append(document)
            if size >= places * _SAMPLE_BYTES and len(sample) >= 2:
                break
        if size:
            yield total * places / count / size, sample


def _is_usable(document: Document, named: Named) -> bool:
    if isinstance(document.content, str):
        return True
    modalities = None
    with suppress(DamagedRecordError):  # The scan removes and reports a damaged file.
        modalities = [item.header.modality for item in describe(document.content).items]
    named.require(dict.fromkeys(modalities or (), str(document.place)))
    return modalities is not None
