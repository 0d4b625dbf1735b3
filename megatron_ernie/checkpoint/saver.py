"""Saving checkpoints in the background."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
import torch

from megatron_ernie.checkpoint.boxes import Written, file_name, write_boxes, write_index
from megatron_ernie.checkpoint.manifest import (
    CHECKPOINT,
    FILE_NAME,
    TOKENIZERS,
    Manifest,
    folder_for_step,
    step_folders,
    step_of,
)
from megatron_ernie.checkpoint.settings import CheckpointSettings
from megatron_ernie.errors import UserError
from megatron_ernie.files import discard, draft_of, publishing, remove, writing
from megatron_ernie.parallel.sharding import Box
from megatron_ernie.parallel.world import World
from megatron_ernie.tokenizers.bundle import Tokenizers

log = logging.getLogger(__name__)

KEPT = "kept"
"""A checkpoint that holds a file of this name is never pruned."""


@dataclass
class Saver:
    """Each rank writes its own `boxes` under `root`. Training waits only for their copy to the host.

    While a save is under way, its thread has `world` to itself. A folder has a checkpoint's name only while it is
    whole: it is written and deleted under another.
    """

    root: Path
    boxes: Sequence[Box]
    tokenizers: Tokenizers
    world: World
    settings: CheckpointSettings
    on_saved: Callable[[], None]
    """Called on the leader."""

    def __post_init__(self) -> None:
        self.thread: threading.Thread | None = None
        self.failure: BaseException | None = None
        self.deadline = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    @property
    def has_failed(self) -> bool:
        """Whether `wait` would raise at once. Ranks learn of it at different moments, so they must agree on it."""
        is_stuck = self.thread is not None and self.thread.is_alive() and time.monotonic() > self.deadline
        return is_stuck or self.failure is not None

    def save(self, manifest: Manifest, notes: Mapping[str, str] | None = None) -> None:
        """The leader's `notes` are further files, as text by name."""
        self.wait()
        if self.world.leads:
            # It is slow to import, so only now. Not in the thread, where it could clash with an import of a step.
            import_module("megatron_ernie.checkpoint.metadata")
        layout = torch.contiguous_format
        copies = [replace(box, values=box.values.to("cpu", copy=True, memory_format=layout)) for box in self.boxes]
        # Not an executor's thread, which the interpreter would wait for at exit, however stuck it is.
        self.thread = threading.Thread(target=self._try_write, args=(manifest, copies, notes or {}), daemon=True)
        self.deadline = time.monotonic() + 60 * self.settings.timeout_minutes
        self.thread.start()

    def wait(self) -> None:
        """Until the last checkpoint is whole. If it failed, this raises on every rank."""
        thread, self.thread = self.thread, None
        if thread is None:
            return
        # Until its very end: a thread that is still freeing tensors when the interpreter exits aborts the process.
        thread.join(self.deadline - time.monotonic())
        if thread.is_alive():
            raise UserError(
                f"a checkpoint in {self.root} is still not written after checkpoint.timeout_minutes="
                f"{self.settings.timeout_minutes:g}. Check that storage on all nodes. The earlier ones are intact."
            )
        if self.failure:
            raise self.failure

    def _try_write(self, manifest: Manifest, boxes: list[Box], notes: Mapping[str, str]) -> None:
        try:
            # No rank reports a failure, and so ends the job, before the leader has removed the draft.
            with self.world.together(), ExitStack() as publication:
                self._write(manifest, boxes, notes, publication)
        except BaseException as error:
            self.failure = error

    def _write(self, manifest: Manifest, boxes: list[Box], notes: Mapping[str, str], publication: ExitStack) -> None:
        folder = folder_for_step(self.root, manifest.position.step)
        with self._phase(folder):
            if broken := next((box for box in boxes if not np.isfinite(box.values.numpy()).all()), None):
                raise UserError(f"the run diverged: {broken.name} is not finite, so {folder.name} is not saved.")
            if self.world.leads:
                for left_by_a_kill in self.root.glob(".step-*"):
                    remove(left_by_a_kill)
                publication.enter_context(publishing(folder))
        with self._phase(folder):
            written = write_boxes(draft_of(folder), self.world.rank, boxes)
        everything = self.world.gather(written)
        with self._phase(folder):
            if self.world.leads:
                self._complete(draft_of(folder), manifest, chain(*everything), notes)
                publication.close()
                self.on_saved()
                self._prune()

    def _complete(self, draft: Path, manifest: Manifest, written: Iterable[Written], notes: Mapping[str, str]) -> None:
        from megatron_ernie.checkpoint.metadata import write_metadata

        write_metadata(draft, write_index(draft, written))
        self.tokenizers.save(draft / TOKENIZERS)
        for name, text in notes.items():
            (draft / name).write_text(text, encoding="utf-8")
        in_the_index = {draft / file_name(rank) for rank in range(self.world.size)}
        CHECKPOINT.write(draft / FILE_NAME, manifest, covers=set(draft.rglob("*")) - in_the_index)
        if self.settings.keeps_for_good(manifest.position.step):
            (draft / KEPT).touch()

    def _prune(self) -> None:
        keep = self.settings.keep
        for folder in step_folders(self.root)[:-keep] if keep else ():
            try:
                if not (self.settings.keeps_for_good(step_of(folder)) or (folder / KEPT).exists()):
                    discard(folder)
            except OSError as error:
                log.warning("the old checkpoint %s could not be deleted: %s.", folder, error.strerror)

    @contextmanager
    def _phase(self, folder: Path) -> Iterator[None]:
        remedy = "The earlier checkpoints are intact. Make room or mend the storage, and run the same command again."
        with self.world.together(), writing(folder, remedy):
            yield
