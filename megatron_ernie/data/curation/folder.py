"""`prepare.out`: whose it is, and what may change when its work resumes."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from megatron_ernie.data.corpus import Corpus
from megatron_ernie.data.curation.plan import Inputs
from megatron_ernie.data.curation.settings import PrepareConfig
from megatron_ernie.data.reading.formats import PREPARATION
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.errors import UserError
from megatron_ernie.files import write_atomically

VERSION = 1

_MAY_CHANGE = ("prepare.out", "prepare.workers", "prepare.device", "prepare.check_disk")
_DATA_KEYS = ("data.train", "data.text_key", "data.dropout_variants", "data.media_variants", "data.mirror_images")
_TO_TRAIN_A_TOKENIZER = ("data.valid_fraction", "tokenizers.text.", "prepare.seed")


class Record(BaseModel, frozen=True):
    """What makes a folder this preparation's."""

    kind: Literal["megatron-ernie preparation"] = "megatron-ernie preparation"
    version: int
    settings: dict[str, Any]
    inputs: dict[str, str]
    """The stamp of each file, and the fingerprint of each named tokenizer."""
    state: Literal["open", "working", "done"]
    """It is open to any change while no result is at stake: after a flaw in the input, which has to be mended."""


def record_of(config: PrepareConfig, inputs: Inputs, fingerprints: Mapping[str, str]) -> Record:
    flat = config.flat()
    keys = _DATA_KEYS if "text" in fingerprints else (*_DATA_KEYS, *_TO_TRAIN_A_TOKENIZER)
    steps = [key for key in flat if key.startswith("prepare.") and key not in (*_MAY_CHANGE, "prepare.seed")]
    stamps = {str(path): each.stamp for path, each in (inputs.files | inputs.benchmarks).items()}
    return Record(
        version=VERSION,
        settings={key: value for key, value in flat.items() if key in steps or key.startswith(keys)},
        inputs=stamps | {f"the {kind} tokenizer": each for kind, each in fingerprints.items()},
        state="working",
    )


class OutFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.work, self._file = path, path / ".preparing", path / PREPARATION

    @property
    def is_done(self) -> bool:
        """Whether it was finished, and training would still find all of it."""
        with suppress(UserError):
            return self._read().state == "done" and bool(Corpus(DataSettings(train=self.path)))  # type: ignore[arg-type]
        return False

    @contextmanager
    def claim(self, record: Record) -> Iterator[None]:
        """Hold the folder, if it is free or holds this very work. A killed job's lock goes with its process."""
        lock = FileLock(self.path / ".preparing.lock", timeout=0)
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
            if self.work.exists() or any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                self._read()
            try:
                lock.acquire()
            except Timeout as error:
                raise UserError(
                    f"another job is preparing {self.path}. Stop it, or use another prepare.out."
                ) from error
        try:
            with self.writing():
                if self._file.exists() and (earlier := self._read()).state != "open":
                    self._check_same(earlier, record)
                else:
                    self._write(record)
            yield
        finally:
            lock.release()

    def reopen(self) -> None:
        """Allow changes, unless work has begun that they would spoil. Scans are named by what they depend on."""
        if not (self.work / "tokenizers").exists() and (record := self._read()).state == "working":
            self._write(record.model_copy(update={"state": "open"}))

    def finish(self) -> None:
        self._write(self._read().model_copy(update={"state": "done"}))
        if self.work.exists():
            shutil.rmtree(self.work)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Cannot write in prepare.out={self.path}: {error.strerror or error}. It must be a folder with room "
                "and permission, which all nodes share. The same command then goes on where this one stopped."
            ) from error

    def _check_same(self, earlier: Record, now: Record) -> None:
        remedy = "Undo the change to go on, or choose another prepare.out."
        for name in earlier.inputs | now.inputs:
            if earlier.inputs.get(name) != now.inputs.get(name) and earlier.settings == now.settings:
                how = "is new" if name not in earlier.inputs else "has changed" if name in now.inputs else "is gone"
                raise UserError(f"{name} {how} since the work in {self.path} began. {remedy}")
        for key in earlier.settings | now.settings:
            if (before := earlier.settings.get(key)) != (after := now.settings.get(key)):
                raise UserError(f"{self.path} was begun with {key}={before}, not {after}. {remedy}")

    def _read(self) -> Record:
        try:
            record = Record.model_validate_json(self._file.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(
                f"prepare.out={self.path} holds files that `ernie data prepare` did not write, or its "
                f"{self._file.name} is damaged. Choose a new or empty folder."
            ) from error
        if record.version != VERSION:
            raise UserError(f"{self.path} was begun by another version of megatron-ernie. Choose another prepare.out.")
        return record

    def _write(self, record: Record) -> None:
        write_atomically(self._file, record.model_dump_json(indent=2))
