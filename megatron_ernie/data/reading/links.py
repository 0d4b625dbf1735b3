"""Where a data set's links may lead, and data sets that are made of links.

Hugging Face's cache and git-annex keep each content once, in a store and under its digest, and make every file a link.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from megatron_ernie.errors import UserError
from megatron_ernie.media.file import modality_of

LINKED_FOLDERS = "ERNIE_LINKED_FOLDERS"
"""The variable that lists where else links may lead. A data set that was downloaded cannot set it."""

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


class Bounds:
    """Those of the data set in `folder`: that folder, its stores, the `others`, and the folders that the user allows.

    Leaving them is no damage to skip: that would cost a user who linked a folder of pictures all of them.
    """

    def __init__(self, folder: Path, *others: Path) -> None:
        linked = [Path(each) for each in os.environ.get(LINKED_FOLDERS, "").split(os.pathsep) if each]
        homes = (os.path.realpath(each).rstrip("/") + "/" for each in (folder, *others, *linked))
        self.beginnings = *homes, *stores_of(folder)

    def check(self, real: str, complaint: str) -> None:
        if not f"{real}/".startswith(self.beginnings):
            raise UserError(
                f"{complaint}, to {real}. If the link is yours, set {LINKED_FOLDERS} to the folder that it leads to."
            )

    def check_folder(self, folder: Path) -> None:
        self.check(os.path.realpath(folder), f"a link leads {folder} outside its data set")

    def check_file(self, file: Path) -> None:
        """It may also be a link to any file that is data of its kind, as `ln -s /big/*.jsonl .` makes."""
        if not file.is_symlink():
            return
        real = Path(os.path.realpath(file))
        # Any text passes for a document, and programs keep their keys in hidden folders.
        may_be_secret = _kind(real) == ".txt" and "/." in str(real)
        if may_be_secret or not (_kind(real) == _kind(file) or _DIGEST.search(real.name)):
            self.check(str(real), f"a link leads {file} outside its data set")


def _kind(file: Path) -> str:
    return modality_of(file.name) or file.suffix.lower()
