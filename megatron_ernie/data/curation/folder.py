"""`prepare.out`: whose it is, and what may change when its work resumes."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from megatron_ernie.data.curation.pieces import first_changed
from megatron_ernie.data.curation.plan import Inputs
from megatron_ernie.data.curation.settings import PrepareConfig
from megatron_ernie.data.draws import digest
from megatron_ernie.data.reading.formats import PREPARATION
from megatron_ernie.errors import UserError
from megatron_ernie.files import writing
from megatron_ernie.formats import DamagedError, Format, Sum

log = logging.getLogger(__name__)

RECORD = Format("record of a preparation", version=1, remedy="Delete its folder, or choose another prepare.out.")

_MAY_CHANGE = ("prepare.out", "prepare.workers", "prepare.device", "prepare.check_disk")
_DATA_KEYS = ("data.train", "data.text_key", "data.dropout_variants", "data.media_variants", "data.mirror_images")
_TO_TRAIN_A_TOKENIZER = ("data.valid_fraction", "tokenizers.text.", "prepare.seed")


class Record(BaseModel, frozen=True):
    """What makes a folder this preparation's."""

    settings: dict[str, Any]
    inputs: dict[str, str]
    """The stamp of each file, and the fingerprint of each named tokenizer."""
    state: Literal["open", "working", "done"] = "working"
    """It is open to any change while no result is at stake: after a flaw in the input, which has to be mended."""
    results: dict[str, Sum] = {}
    """Once it is done, of all its files."""

    @property
    def key(self) -> str:
        return digest(self.settings, self.inputs)


def record_of(config: PrepareConfig, inputs: Inputs, fingerprints: Mapping[str, str]) -> Record:
    flat = config.flat()
    keys = _DATA_KEYS if "text" in fingerprints else (*_DATA_KEYS, *_TO_TRAIN_A_TOKENIZER)
    steps = [key for key in flat if key.startswith("prepare.") and key not in (*_MAY_CHANGE, "prepare.seed")]
    stamps = {str(path): each.stamp for path, each in (inputs.files | inputs.benchmarks).items()}
    return Record(
        settings={key: value for key, value in flat.items() if key in steps or key.startswith(keys)},
        inputs=stamps | {f"the {kind} tokenizer": each for kind, each in fingerprints.items()},
    )


def writing_in(out: Path) -> AbstractContextManager[None]:
    return writing(
        out,
        "prepare.out must be a folder with room and permission, which all nodes share. The same command then goes on "
        "where this one stopped.",
    )


class OutFolder:
    """The leader's hold on it, for the work that `record` describes."""

    def __init__(self, path: Path, record: Record) -> None:
        self.path, self.record, self.work, self._file = path, record, path / ".preparing", path / PREPARATION
        self.is_done = False
        """Whether it was finished before, and is intact."""

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder, if it is free or holds this very work. A killed job's lock goes with its process."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._file.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            raise UserError(
                f"prepare.out={self.path} holds files that `ernie data prepare` did not write. Choose a new or empty "
                "folder."
            )
        try:
            lock = FileLock(self.path / ".preparing.lock", timeout=0).acquire()
        except Timeout as error:
            raise UserError(f"another job is preparing {self.path}. Stop it, or use another prepare.out.") from error
        with lock:
            if (earlier := self._earlier()) and earlier.state != "open":
                self._check_same(earlier)
            if earlier and earlier.state == "done":
                if changed := first_changed(earlier.results, self.path):
                    log.warning("%s is damaged, so the data is prepared again.", changed)
                self.is_done = not changed
            if not self.is_done:
                self.work.mkdir(exist_ok=True)
                self._write(state="working")
            yield

    def reopen(self) -> None:
        """Allow changes, unless there are shards that they would spoil."""
        if all(entry == self._file or entry.name.startswith(".") for entry in self.path.iterdir()):
            self._write(state="open")

    def mark_done(self, results: Mapping[str, Sum]) -> None:
        self._write(state="done", results={name: Sum(*each) for name, each in results.items()})

    def _earlier(self) -> Record | None:
        try:
            return RECORD.read(self._file).parse(Record) if self._file.exists() else None
        except DamagedError:
            # Pieces are named by what they depend on, so unfinished work is safe without its record.
            if not self.work.exists():
                raise
            log.warning("%s is damaged, and is written again.", self._file)
            return None

    def _check_same(self, earlier: Record) -> None:
        now, remedy = self.record, "Undo the change to go on, or choose another prepare.out."
        for key in earlier.settings | now.settings:
            if (before := earlier.settings.get(key)) != (after := now.settings.get(key)):
                raise UserError(f"{self.path} was begun with {key}={before}, not {after}. {remedy}")
        for name in earlier.inputs | now.inputs:
            if earlier.inputs.get(name) != now.inputs.get(name):
                how = "is new" if name not in earlier.inputs else "has changed" if name in now.inputs else "is gone"
                raise UserError(f"{name} {how} since the work in {self.path} began. {remedy}")

    def _write(self, **changes: object) -> None:
        RECORD.write(self._file, self.record.model_copy(update=changes))
