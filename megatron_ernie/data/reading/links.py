"""Data sets that are made of links.

Hugging Face's cache and git-annex keep each content once, in a store and under its digest, and make every file a link.
"""

import re
from collections.abc import Iterable
from pathlib import Path

_DIGEST = re.compile("[0-9a-f]{30}")


def identity(path: Path) -> Path:
    """The same for all names of one file or folder.

    Files that share their content in a store stay apart: Megatron shards of equal lengths have the same .idx, and two
    folders of pictures may have the same metadata.jsonl.
    """
    real = path.resolve()
    is_stored = real.name != path.name and _DIGEST.search(real.name) and real.is_file()
    return path.parent.resolve() / path.name if is_stored else real


def distinct(entries: Iterable[Iterable[Path]]) -> list[Path]:
    """The files of all the entries. One that is named several times counts once."""
    return list({identity(path): path for paths in entries for path in paths}.values())


def stores_of(folder: Path) -> tuple[str, ...]:
    """The beginnings of the real paths in the stores that `folder` may belong to.

    They are not resolved, or a data set could bring a link of such a name.
    """
    above = (folder.resolve() / "file").parents
    annexes = [top / ".git/annex/objects" for top in above]
    # A repository in Hugging Face's cache has blobs of its own, and shares the large ones with its neighbours.
    blobs = [home / "blobs" for top in above if top.name == "snapshots" for home in top.parents[:2]]
    return tuple(f"{store}/" for store in annexes + blobs)
