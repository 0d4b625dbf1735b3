"""The run folder: whose it is, and what may change when its run resumes."""

import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from megatron_ernie.checkpoint.manifest import TOKENIZERS, newest_checkpoint, step_folders, step_of
from megatron_ernie.config import config_text
from megatron_ernie.errors import UserError
from megatron_ernie.files import sync, write_atomically
from megatron_ernie.sequence.shapes import MEDIA_KINDS
from megatron_ernie.training.recipe import Recipe
from megatron_ernie.training.settings import Config, Sections

VERSION = 1

MAY_CHANGE = (
    *("run.dir", "run.device", "parallel.", "checkpoint.", "logging.", "data.train", "data.valid", "data.cache_"),
    *("train.steps", "train.tokens", "train.stop_at", "train.micro_batch", "train.valid_", "stages", "refiner."),
    *("train.stop_after_minutes", "train.max_skipped", "train.skip_steps"),
    *("memory.recompute", "memory.offload", "memory.budget_gib", "memory.expert_rows", "memory.loss_rows"),
    *("memory.expandable_segments", "services.", "serve."),
    *("rl.valid_", "rl.samplers", "rl.max_batch", "rl.cache_", "rl.workers", "rl.timeout_", "rl.max_failures"),
    *("rl.cluster.", "run.timeout_minutes"),
)
"""Keys, by their beginnings, that leave the steps already taken as they were. Training data is compared by content."""


class Record(BaseModel, frozen=True):
    """What makes a folder this run's."""

    kind: Literal["megatron-ernie run"]
    version: int
    settings: dict[str, Any] = {}
    stages: list[dict[str, Any]] = []
    skip_steps: tuple[tuple[int, int], ...] = ()
    data: str | None = None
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
        raise UserError(f"{folder} cannot be used as a folder: {error.strerror}. Use another run.dir.") from error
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
        """Where the training of a tokenizer or of the refiner keeps its metrics and its checkpoint."""
        return self.path / "fitting" / kind

    @property
    def started(self) -> bool:
        """Whether there is anything to lose."""
        return bool(step_folders(self.checkpoints)) or (self.metrics.is_file() and self.metrics.stat().st_size > 0)

    @property
    def holds_rl(self) -> bool:
        return any(key.startswith("rl.") for key in self._read().settings)

    @property
    def saved_step(self) -> int:
        checkpoint = newest_checkpoint(self.checkpoints)
        return step_of(checkpoint) if checkpoint else 0

    @contextmanager
    def claim(self, config: Sections) -> Iterator[None]:
        """Hold the folder, if it is free or holds this very run."""
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
            if any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                self._read()
        with hold(self.path):
            if self.started:
                self._check_resumable(config)
            else:
                self._write(Record(kind="megatron-ernie run", version=VERSION, settings=_fixed(config)))
            yield

    def check_data(self, fingerprint: str) -> None:
        if self.started and self._read().data != fingerprint:
            raise UserError(f"the data of data.train is not what the run in {self.path} trained on. {self._remedy()}")

    def begin(self, config: Config, data_fingerprint: str) -> None:
        """Record the config with which the run now starts or goes on. Where this launch stops is not part of it."""
        plan = {"data": data_fingerprint, "stages": _stages(config), "skip_steps": config.train.skip_steps}
        self._write(self._read().model_copy(update=plan))
        train = config.train.model_copy(update={"stop_at": None, "stop_after_minutes": None})
        lasting = config.model_copy(update={"train": train})
        with self.writing():
            write_atomically(self.config, config_text(lasting))

    def keep(self, target: Path, save: Callable[[Path], None] | None) -> None:
        """Make the folder `target` hold what `save` writes, never a part of it. Without `save`, remove it."""
        draft = target.with_name(f".{target.name}.draft")
        with self.writing():
            shutil.rmtree(draft, ignore_errors=True)
            if save:
                save(draft)
                sync(*draft.iterdir())
            shutil.rmtree(target, ignore_errors=True)
            if save:
                draft.rename(target)

    def mark_saved(self) -> None:
        self._write(self._read().model_copy(update={"has_saved": True}))

    def _check_resumable(self, config: Sections) -> None:
        record, now = self._read(), _fixed(config)
        unused = tuple(f"tokenizers.{kind}." for kind in MEDIA_KINDS if not self.tokenizer(kind).is_dir())
        before = {key: value for key, value in record.settings.items() if not key.startswith(unused)}
        if key := next((key for key, value in before.items() if value != now.get(key)), None):
            if key == "run.resume_from" and now[key]:
                raise UserError(
                    f"{self.path} holds a run already, and run.resume_from forks one. Choose another run.dir."
                )
            remedy = self._remedy(forkable=not key.startswith(("model.", "tokenizers.", "run.resume_from")))
            raise UserError(f"{self.path} holds a run with {key}={record.settings[key]}, not {now.get(key)}. {remedy}")
        for number, pair in enumerate(zip_longest(record.stages, _stages(config), fillvalue=dict[str, Any]())):
            before, after = (stage if stage.get("first step", math.inf) <= self.saved_step else {} for stage in pair)
            if record.stages and (
                key := next((key for key in before | after if before.get(key) != after.get(key)), None)
            ):
                raise UserError(
                    f"{self.path} has trained on stages.{number} with the {key} {pair[0].get(key)}, not "
                    f"{pair[1].get(key)}. Only stages that have not begun can change. {self._remedy()}"
                )
        then, now_skipped = (_up_to(self.saved_step, each.skip_steps) for each in (record, config.train))
        if step := min(then ^ now_skipped, default=0):
            raise UserError(
                f"train.skip_steps differs at step {step}, which {self.path} has behind it. To take that step again, "
                "choose another run.dir, and name a checkpoint from before it in run.resume_from."
            )
        if not self.saved_step and (record.has_saved or step_folders(self.checkpoints)):
            raise UserError(
                f"the run in {self.path} has no whole checkpoint left to go on from. Put one back into "
                f"{self.checkpoints}, or choose another run.dir."
            )

    def _remedy(self, forkable: bool = True) -> str:
        fork = f"; to go on there from this run's last checkpoint, add run.resume_from={self.path}"
        return f"Choose another run.dir{fork if forkable and self.saved_step else ''}."

    def _read(self) -> Record:
        try:
            record = Record.model_validate_json(self.record.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(
                f"run.dir={self.path} holds files that are not a run, or its run.json is damaged. {self._remedy()}"
            ) from error
        if record.version > VERSION:
            raise UserError(f"{self.path} was written by a newer megatron-ernie. Upgrade to resume it.")
        return record

    def _write(self, record: Record) -> None:
        with self.writing():
            write_atomically(self.record, record.model_dump_json(indent=2))

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"run.dir={self.path} cannot be used as a folder: {error.strerror}.") from error


def _up_to(step: int, ranges: tuple[tuple[int, int], ...]) -> set[int]:
    return {each for first, last in ranges for each in range(first, min(last, step) + 1)}


def _stages(config: Sections) -> list[dict[str, Any]]:
    """What decides each stage's steps. Its length is fixed by the next one's first step."""
    free = ("number", "steps", "micro_batch", "parallel")
    return [
        to_jsonable_python({"first step": stage.steps.start} | {k: v for k, v in vars(stage).items() if k not in free})
        for stage in Recipe(config).stages
    ]


def _fixed(config: Sections) -> dict[str, Any]:
    # As a list, because the order of the patterns matters.
    flat = config.flat() | {"optimizer.lr_factors": [list(item) for item in config.optimizer.lr_factors.items()]}
    return {key: flat[key] for key in flat if key == "data.valid_fraction" or not key.startswith(MAY_CHANGE)}
