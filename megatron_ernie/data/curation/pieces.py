"""A piece of the work is a folder that appears all at once, with checksums. So what is there and intact is done."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from megatron_ernie.errors import UserError
from megatron_ernie.files import publishing
from megatron_ernie.formats import Format, Sum

PIECE = Format("work of `ernie data prepare`", version=1, remedy="Run the same command again.")
_RECORD = "piece.json"

Content = dict[str, Any]
"""What a piece says of itself. Under "results" it may have the `sums_of` files that it wrote in `prepare.out`."""


def provide(piece: Path, fill: Callable[[Path], Content], out: Path) -> str | None:
    """Have `fill` write the piece into an empty folder, unless it is intact. Returns the damage, if there was any."""
    damage = None
    piece.parent.mkdir(parents=True, exist_ok=True)
    # A node may still be at work for a job whose leader is lost.
    with FileLock(piece.with_suffix(".lock")):
        if piece.exists() and not (damage := _find_damage(piece, out)):
            return None
        with publishing(piece) as draft:
            PIECE.write(draft / _RECORD, fill(draft), covers=draft.rglob("*"))
    return damage


def content_of(piece: Path) -> Content:
    return PIECE.read(piece / _RECORD).content


def sums_of(paths: Iterable[Path], out: Path) -> dict[str, Sum]:
    return {path.relative_to(out).as_posix(): Sum.of(path) for path in sorted(paths) if path.is_file()}


def first_changed(sums: Mapping[str, Sequence[Any]], out: Path) -> Path | None:
    files = ((out / name, tuple(written)) for name, written in sums.items())
    return next((file for file, written in files if not file.is_file() or Sum.of(file) != written), None)


def _find_damage(piece: Path, out: Path) -> str | None:
    try:
        record = PIECE.read(piece / _RECORD)
        record.verify()
    except UserError:  # Also a version that has changed, since the preparation's own record has this one.
        return str(piece)
    changed = first_changed(record.content.get("results", {}), out)
    return str(changed) if changed else None
