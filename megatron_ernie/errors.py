"""The errors that users are meant to see."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, line or key, and the remedy."""


class DamagedRecordError(UserError):
    """One record cannot be used, and the others may be fine. The message names its file, line or member, and why.

    That is a bad line or row, a missing field or partner, a picture, clip or sound that cannot be decoded, or an item
    past a limit. It follows from the data alone, so every rank finds the same. A plain `UserError` is for what costs
    an unknown number of records or may pass: a wrong key or format, an archive that is cut short, a failing disk.
    """


OnDamage = Callable[[DamagedRecordError], None]
"""Every reader takes one as `on_damage`. It hears of each damaged record once, and when it returns, the
reader goes on with the next record. It may raise to end the reading."""


def refuse(error: DamagedRecordError) -> None:
    """The readers' default: the first damaged record is an error."""
    raise error


def ignore(error: DamagedRecordError) -> None:
    """For a pass over data whose damage another pass reports."""


@contextmanager
def skipping(on_damage: OnDamage) -> Iterator[None]:
    """Goes around the work on one record, such as decoding its media, and leaves it if the record is damaged."""
    try:
        yield
    except DamagedRecordError as error:
        on_damage(error)
