"""Damaged records: counting and naming them, and the share of them past which a run stops."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from megatron_ernie.data.reading.formats import Format, format_of
from megatron_ernie.errors import DamagedRecordError, OnDamage, UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

MOST_NAMED = 20
HOPELESS = 1000
"""A file that begins with this many damaged records is not read any further."""
HEAD_START = 1000
"""A stream's share is judged as if this many sound records had come first, so that no unlucky start stops a run."""

_REMEDY = (
    "`ernie data inspect` lists them all. Mend or remove them, or raise data.max_damaged (--max-damaged in ernie eval)."
)


@dataclass
class Damage:
    """What reading some files found."""

    sound: int = 0
    damaged: int = 0
    named: list[str] = field(default_factory=list)
    """The messages of the first damaged records."""

    @classmethod
    def total(cls, parts: Iterable["Damage"]) -> "Damage":
        total = cls()
        for part in parts:
            total.sound += part.sound
            total.damaged += part.damaged
            total.named += part.named[: MOST_NAMED - len(total.named)]
        return total

    def sift(self, path: Path, read: Callable[[OnDamage], Iterable[T]]) -> Iterator[T]:
        """The sound records that `read` finds in `path`. A file of records that are all damaged is a mistake."""
        sound, damaged = self.sound, self.damaged
        first: list[DamagedRecordError] = []

        def refuse_if_hopeless() -> None:
            # A .txt file, like a folder of media, may well be a single record among millions.
            if first and self.sound == sound and format_of(path) not in (Format.TEXT, Format.MEDIA):
                raise UserError(f"{first[0]} No record of {path} that was tried can be used.")

        def note(error: DamagedRecordError) -> None:
            first[:] = first or [error]
            self.damaged += 1
            self.named += [str(error)][: MOST_NAMED - len(self.named)]
            if self.damaged - damaged == HOPELESS:
                refuse_if_hopeless()

        for record in read(note):
            self.sound += 1
            yield record
        refuse_if_hopeless()

    def check(self, label: str, most: float) -> None:
        records = self.sound + self.damaged
        if self.damaged > most * records:
            raise UserError(f"{_excess(label, self.damaged, records, most)} The first: {self.named[0]} {_REMEDY}")

    def warn(self, label: str) -> None:
        if self.damaged:
            others = ["`ernie data inspect` lists the others."] * (self.damaged > len(self.named))
            heading = f"{label}: skipping {self.damaged:,} of {self.sound + self.damaged:,} records, as damaged:"
            log.warning("%s", "\n  ".join([heading, *self.named, *others]))


def check_stream(label: str, records: int, damaged: int, most: float) -> None:
    """Of the `records` that a stream has given so far, `damaged` could not be decoded."""
    if damaged > most * (records + HEAD_START):
        raise UserError(f"{_excess(f'{label}, as decoded so far', damaged, records, most)} {_REMEDY}")


def _excess(label: str, damaged: int, records: int, most: float) -> str:
    return (
        f"{label}: {damaged:,} of {records:,} records ({damaged / records:.2%}) are damaged, which is more than "
        f"data.max_damaged={most:g} allows."
    )
