"""The checkpoints of a tokenizer's or the refiner's training: one file each, of which the newest two are kept."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

from megatron_ernie.errors import UserError
from megatron_ernie.files import writing
from megatron_ernie.formats import DamagedError, Format
from megatron_ernie.parallel.world import World
from megatron_ernie.training.fitting.learner import Learner

log = logging.getLogger(__name__)

FITTING = Format("fitting checkpoint", version=1, remedy="Delete it to train anew.")
"""A record of the step and of the facts that decided it, followed by safetensors."""
KEEP = 2


class FitCheckpoints:
    def __init__(self, folder: Path, learners: Mapping[str, Learner], facts: Mapping[str, Any], advice: str) -> None:
        self.folder, self.facts, self.advice = folder, facts, advice
        self.tensors = {
            f"{role}.{name}": tensor for role, learner in learners.items() for name, tensor in learner.state().items()
        }
        self.damaged = 0
        """The samples so far whose file could not be decoded. It is saved and loaded with the tensors."""

    def save(self, step: int) -> None:
        file = self.folder / f"step-{step:09d}.checkpoint"
        copies = {name: tensor.cpu().contiguous().clone() for name, tensor in self.tensors.items()}
        record = {"step": step, "facts": self.facts} | ({"damaged": self.damaged} if self.damaged else {})
        with writing(file, "The earlier ones are intact. Make room, and run again."):
            FITTING.write(file, record, payload=safetensors.torch.save(copies))
            for old in self._files()[:-KEEP]:
                old.unlink()

    def resume(self, world: World) -> int:
        """Fill all ranks' learners from the newest, and return its step. Without any, that is 0."""
        with world.together():
            step = self._recover() if world.leads else 0
        with world.together():
            step = step if world.leads else self._load()
        world.agree({"the saved step": step}, "Put run.dir on storage that all nodes share.")
        return step

    def _load(self) -> int:
        if not (files := self._files()):
            return 0
        record = FITTING.read(files[-1])
        self._check(record.content["facts"])
        for name, stored in safetensors.torch.load(record.payload).items():
            self.tensors[name].copy_(stored.view_as(self.tensors[name]))
        self.damaged = record.content.get("damaged", 0)
        return int(record.content["step"])

    def _recover(self) -> int:
        """For the one rank that may write. It sets a damaged newest aside, if there is one before it."""
        try:
            return self._load()
        except DamagedError:
            if len(files := self._files()) == 1:
                raise
        with writing(files[-1]):
            aside = files[-1].rename(self.folder / f"damaged-{files[-1].name}")
        log.warning("%s is damaged. It is now %s, and the one before it is used.", files[-1], aside.name)
        return self._load()

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("step-*.checkpoint"))

    def _check(self, facts: Mapping[str, Any]) -> None:
        for key, before in facts.items():
            if before != (now := self.facts.get(key)):
                change = f"other {key}" if " " in key else f"{key}={before}, not {now}"
                raise UserError(
                    f"{self.folder} holds a training with {change}, and it can be neither changed nor extended. "
                    f"Go back to that, or delete {self.folder.parent} to train anew. {self.advice}".rstrip()
                )
