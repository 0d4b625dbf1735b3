"""Saving checkpoints in the background."""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from megatron_ernie.checkpoint.boxes import copy_to_host, global_metadata, local_plan, write_boxes, write_metadata
from megatron_ernie.checkpoint.manifest import TOKENIZERS, Manifest, folder_for_step, is_whole, step_folders
from megatron_ernie.checkpoint.settings import CheckpointSettings
from megatron_ernie.errors import UserError
from megatron_ernie.files import sync, write_atomically
from megatron_ernie.parallel.sharding import Box
from megatron_ernie.parallel.world import World
from megatron_ernie.tokenizers.bundle import Tokenizers

log = logging.getLogger(__name__)


@dataclass
class Saver:
    """Each rank writes its own `boxes` under `root`. Training waits only for their copy to the host.

    The plan is made once, here. While a save is under way, its thread has `world` to itself. A folder has a
    checkpoint's name only while it is whole: it is written and deleted under another.
    """

    root: Path
    boxes: Sequence[Box]
    tokenizers: Tokenizers
    world: World
    settings: CheckpointSettings
    on_saved: Callable[[], None]
    """Called on the leader."""

    def __post_init__(self) -> None:
        self.plan = local_plan(self.boxes)
        self.metadata = global_metadata(self.world.gather(self.plan))
        self.draft, self.trash = self.root / ".draft", self.root / ".trash"
        self.thread: threading.Thread | None = None
        self.failure: BaseException | None = None
        self.notes: Mapping[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def save(self, manifest: Manifest, notes: Mapping[str, str] | None = None) -> None:
        """The leader's `notes` are further files, as text by name."""
        self.wait()
        self.notes = notes or {}
        # Not an executor's thread, which the interpreter would wait for at exit, however stuck it is.
        self.thread = threading.Thread(target=self._try_write, args=(manifest, copy_to_host(self.boxes)), daemon=True)
        self.thread.start()

    def wait(self) -> None:
        """Until the last checkpoint is whole. If it failed, this raises on every rank."""
        thread, self.thread = self.thread, None
        if thread is None:
            return
        # Until its very end: a thread that is still freeing tensors when the interpreter exits aborts the process.
        thread.join(60 * self.settings.timeout_minutes)
        if thread.is_alive():
            raise UserError(
                f"a checkpoint in {self.root} is still not written after checkpoint.timeout_minutes="
                f"{self.settings.timeout_minutes:g}. Check that storage on all nodes. The earlier ones are intact."
            )
        if self.failure:
            raise self.failure

    def _try_write(self, manifest: Manifest, boxes: list[Box]) -> None:
        try:
            self._write(manifest, boxes)
        except BaseException as error:
            self.failure = error

    def _write(self, manifest: Manifest, boxes: list[Box]) -> None:
        folder = folder_for_step(self.root, manifest.position.step)
        with self._phase(folder):
            if broken := next((box for box in boxes if not np.isfinite(box.values.numpy()).all()), None):
                raise UserError(f"the run diverged: {broken.name} is not finite, so {folder.name} is not saved.")
            if self.world.leads:
                _remove(self.draft)
                self.draft.mkdir(parents=True)
        with self._phase(folder):
            written = write_boxes(self.draft, self.world.rank, self.plan, boxes)
        results = self.world.gather(written)
        with self._phase(folder):
            if self.world.leads:
                write_metadata(self.draft, self.metadata, results)
                self._commit(manifest, folder)
                self._prune()

    def _commit(self, manifest: Manifest, folder: Path) -> None:
        self.tokenizers.save(self.draft / TOKENIZERS)
        sync(*(self.draft / TOKENIZERS).rglob("*"), self.draft / TOKENIZERS)
        for name, text in self.notes.items():
            write_atomically(self.draft / name, text)
        manifest.write(self.draft)
        if folder.exists():  # It has lost its manifest, or the run would have gone on from it.
            folder.rename(self.root / f"damaged-{folder.name}-{int(time.time())}")
        self.draft.rename(folder)
        sync(self.root)
        self.on_saved()

    def _prune(self) -> None:
        keep = self.settings.keep
        for folder in list(filter(is_whole, step_folders(self.root)))[:-keep] if keep else ():
            try:
                _remove(self.trash)
                _remove(folder.rename(self.trash))
            except OSError as error:
                log.warning("the old checkpoint %s could not be deleted: %s.", folder, error.strerror)

    @contextmanager
    def _phase(self, folder: Path) -> Iterator[None]:
        with self.world.together():
            try:
                yield
            except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
                cause = error.__context__ if isinstance(error.__context__, OSError) else error
                raise UserError(
                    f"the checkpoint {folder} could not be written: {cause}. The earlier ones are intact."
                ) from error


def _remove(path: Path) -> None:
    """Of a link, only the link."""
    if path.is_symlink():
        path.unlink()
    elif path.exists():
        shutil.rmtree(path)
