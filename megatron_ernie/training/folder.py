"""The run folder: whose it is, and what may change when its run resumes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from megatron_ernie.checkpoint.manifest import TOKENIZER, newest_checkpoint
from megatron_ernie.config import config_text
from megatron_ernie.errors import UserError
from megatron_ernie.files import write_atomically
from megatron_ernie.training.settings import Config

VERSION = 1

MAY_CHANGE = (
    *("run.dir", "run.device", "parallel.", "checkpoint.", "logging.", "data.train", "data.valid", "data.cache_dir"),
    *("train.steps", "train.tokens", "train.stop_at", "train.micro_batch", "train.valid_"),
)
"""Keys, by their beginnings, that leave the steps already taken as they were. Training data is compared by content."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.tokenizer = path / TOKENIZER
        self._record = path / "run.json"
        self._lock = path / ".run.lock"

    @property
    def started(self) -> bool:
        """Whether there is anything to lose."""
        has_metrics = self.metrics.is_file() and self.metrics.stat().st_size > 0
        return has_metrics or newest_checkpoint(self.checkpoints) is not None

    @contextmanager
    def claim(self, config: Config) -> Iterator[None]:
        """Hold the folder, if it is free or holds this very run. A killed job's lock goes with its process."""
        lock = FileLock(self._lock, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self._record.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise UserError(f"run.dir={self.path} holds files that are not a run. Choose a new or empty folder.")
            lock.acquire()
        except Timeout as error:
            raise UserError(f"another job is training in {self.path}. Stop it, or choose another run.dir.") from error
        except OSError as error:
            raise UserError(f"run.dir={self.path} cannot be used as a folder: {error.strerror}.") from error
        try:
            if self.started:
                self._check_settings(config)
            else:
                self._write_record(config, None)
            yield
        finally:
            lock.release()

    def check_data(self, fingerprint: str) -> None:
        if self.started and self._read_record()["data"] != fingerprint:
            raise UserError(f"the data of data.train is not what the run in {self.path} trained on. {self._remedy}")

    def begin(self, config: Config, data_fingerprint: str) -> None:
        """Record the config with which the run now starts or goes on."""
        self._write_record(config, data_fingerprint)
        write_atomically(self.path / "config.yaml", config_text(config))

    def _check_settings(self, config: Config) -> None:
        before, now = self._read_record()["settings"], _fixed(config)
        if changed := [key for key in before if before[key] != now.get(key)]:
            key = changed[0]
            raise UserError(f"{self.path} holds a run with {key}={before[key]}, not {now.get(key)}. {self._remedy}")

    @property
    def _remedy(self) -> str:
        return f"Choose another run.dir; to go on there from this run's weights, add run.resume_from={self.path}."

    def _write_record(self, config: Config, data_fingerprint: str | None) -> None:
        record = {"version": VERSION, "data": data_fingerprint, "settings": _fixed(config)}
        write_atomically(self._record, json.dumps(record, indent=2))

    def _read_record(self) -> dict:
        try:
            record = json.loads(self._record.read_bytes())
            if record["version"] > VERSION:
                raise UserError(f"{self.path} was written by a newer megatron-ernie. Upgrade to resume it.")
            return {key: record[key] for key in ("data", "settings")}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self._record} is damaged. {self._remedy}") from error


def _fixed(config: Config) -> dict[str, object]:
    return {
        key: value
        for key, value in config.flat().items()
        if key == "data.valid_fraction" or not key.startswith(MAY_CHANGE)
    }
