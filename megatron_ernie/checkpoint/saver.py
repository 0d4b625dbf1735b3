"""Saving checkpoints in the background."""

import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from megatron_ernie.checkpoint.boxes import copy_to_host, global_metadata, local_plan, write_boxes, write_metadata
from megatron_ernie.checkpoint.manifest import FILE_NAME, TOKENIZER, Manifest, folder_for_step, is_whole, step_folders
from megatron_ernie.errors import UserError
from megatron_ernie.files import sync
from megatron_ernie.parallel.sharding import Box
from megatron_ernie.parallel.world import World
from megatron_ernie.tokenizers.text import TextTokenizer


class Saver:
    """Each rank writes its own `boxes`. Training waits only for their copy to the host.

    The plan is made once, here. While a save is under way, its thread has `world` to itself.
    """

    def __init__(self, root: Path, boxes: Sequence[Box], tokenizer: TextTokenizer, world: World, keep: int | None):
        self.root, self.boxes, self.tokenizer, self.world, self.keep = root, boxes, tokenizer, world, keep
        self.plan = local_plan(boxes)
        self.metadata = global_metadata(world.gather(self.plan))
        self.thread = ThreadPoolExecutor(1)
        self.saving: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.thread:
            self.wait()

    def save(self, manifest: Manifest) -> None:
        self.wait()
        self.saving = self.thread.submit(self._write, manifest, copy_to_host(self.boxes))

    def wait(self) -> None:
        """Until the last checkpoint is whole. If it failed, this raises on every rank."""
        saving, self.saving = self.saving, None
        if saving:
            saving.result()

    def _write(self, manifest: Manifest, boxes: list[Box]) -> None:
        folder = folder_for_step(self.root, manifest.position.step)
        with self._phase(folder):
            if self.world.leads:
                for unfinished in (path for path in step_folders(self.root) if not is_whole(path)):
                    shutil.rmtree(unfinished)
                folder.mkdir(parents=True)
        with self._phase(folder):
            written = write_boxes(folder, self.world.rank, self.plan, boxes)
        results = self.world.gather(written)
        with self._phase(folder):
            if self.world.leads:
                write_metadata(folder, self.metadata, results)
                self.tokenizer.save(folder / TOKENIZER)
                sync(*(folder / TOKENIZER).iterdir(), folder / TOKENIZER)
                manifest.write(folder)
                self._prune()

    def _prune(self) -> None:
        for folder in step_folders(self.root)[: -self.keep] if self.keep else ():
            (folder / FILE_NAME).unlink()  # First, so that a half-deleted checkpoint never looks whole.
            shutil.rmtree(folder)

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
