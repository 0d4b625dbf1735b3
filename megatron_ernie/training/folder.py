"""The run folder: what lies where in it, and whose it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from megatron_ernie.checkpoint.manifest import TOKENIZERS, newest_checkpoint, step_folders, step_of
from megatron_ernie.config import config_text
from megatron_ernie.errors import UserError
from megatron_ernie.files import discard, publishing, write_atomically, writing
from megatron_ernie.formats import DamagedError, Format
from megatron_ernie.sequence.shapes import MEDIA_KINDS
from megatron_ernie.training.identity import Identity
from megatron_ernie.training.settings import Config, Sections

RUN = Format("run record", version=1, remedy="")
UNFORKABLE = ("model.", "tokenizers.", "run.resume_from", "train.skip_steps")
"""Changes that a fork of the last checkpoint would not help with."""


class RunRecord(BaseModel, frozen=True):
    identity: Identity
    data: str | None = None
    """A digest of the training data's content."""
    data_paths: list[str] = []
    has_saved: bool = False


@contextmanager
def hold(folder: Path) -> Iterator[None]:
    """Keep other jobs out of `folder`. A killed job's lock goes with its process."""
    lock = FileLock(folder / ".run.lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise UserError(f"another job is training in {folder}. Stop it, or use another run.dir.") from error
    except OSError as error:
        raise UserError(f"run.dir={folder} cannot be used as a folder: {error.strerror}. Use another.") from error
    try:
        yield
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.refiner = path / "refiner"
        self.record = path / "run.json"

    def tokenizer(self, kind: str) -> Path:
        return self.path / TOKENIZERS / kind

    def fitting(self, kind: str) -> Path:
        """Where the training of a tokenizer or of the refiner keeps its metrics and its checkpoints."""
        return self.path / "fitting" / kind

    @property
    def started(self) -> bool:
        """Whether there is anything to lose."""
        return bool(step_folders(self.checkpoints)) or (self.metrics.is_file() and self.metrics.stat().st_size > 0)

    @property
    def holds_rl(self) -> bool:
        return any(key.startswith("rl.") for key in self._read().identity.settings)

    @property
    def saved_step(self) -> int:
        checkpoint = newest_checkpoint(self.checkpoints)
        return step_of(checkpoint) if checkpoint else 0

    @contextmanager
    def claim(self, config: Sections) -> Iterator[None]:
        """Hold the folder, if it is free or holds this very run."""
        if any(not entry.name.startswith(".") for entry in self.path.glob("*")):
            self._read()
        with hold(self.path):
            if self.started:
                self._check_resumable(config)
            else:
                self._write(RunRecord(identity=Identity.of(config)))
            yield

    def check_data(self, fingerprint: str) -> None:
        if self.started and (record := self._read()).data != fingerprint:
            raise UserError(
                f"the content of data.train is not what the run in {self.path} trained on, which was that of "
                f"{', '.join(record.data_paths)}. {self._remedy()}"
            )

    def begin(self, config: Config, data_fingerprint: str) -> None:
        """Record the config with which the run now starts or goes on. Where this launch stops is not part of it."""
        paths = [source.path for source in config.data.train]
        self._update(identity=Identity.of(config), data=data_fingerprint, data_paths=paths)
        train = config.train.model_copy(update={"stop_at": None, "stop_after_minutes": None})
        with writing(self.config):
            write_atomically(self.config, config_text(config.model_copy(update={"train": train})))

    def keep(self, target: Path, save: Callable[[Path], None] | None) -> None:
        """Make the folder `target` hold what `save` writes, never a part of it. Without `save`, remove it."""
        with writing(target):
            if save is None:
                discard(target)
                return
            with publishing(target) as draft:
                save(draft)

    def mark_saved(self) -> None:
        self._update(has_saved=True)

    def _check_resumable(self, config: Sections) -> None:
        record = self._read()
        unused = tuple(f"tokenizers.{kind}." for kind in MEDIA_KINDS if not self.tokenizer(kind).is_dir())
        for key, account in record.identity.conflicts(Identity.of(config), self.saved_step):
            if key == "run.resume_from" and config.run.resume_from:
                account = "holds a run already, and run.resume_from forks one."
            if not key.startswith(unused):
                raise UserError(f"{self.path} {account} {self._remedy(not key.startswith(UNFORKABLE))}")
        if not self.saved_step and (record.has_saved or step_folders(self.checkpoints)):
            raise UserError(
                f"the run in {self.path} has no whole checkpoint left to go on from. Put one back into "
                f"{self.checkpoints}, or choose another run.dir."
            )

    def _remedy(self, forkable: bool = True) -> str:
        fork = f"; to go on there from this run's last checkpoint, add run.resume_from={self.path}"
        return f"Choose another run.dir{fork if forkable and self.saved_step else ''}."

    def _read(self) -> RunRecord:
        try:
            return RUN.read(self.record).parse(RunRecord)
        except DamagedError as error:
            problem = f"has a damaged {self.record.name}" if self.started else "holds files that are not a run"
            raise UserError(f"run.dir={self.path} {problem}. {self._remedy()}") from error

    def _update(self, **changes: Any) -> None:
        self._write(self._read().model_copy(update=changes))

    def _write(self, record: RunRecord) -> None:
        with writing(self.record):
            RUN.write(self.record, record)
