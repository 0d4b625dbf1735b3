"""What makes a run this run, and so what may change when it resumes."""

import math
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple, Self

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from megatron_ernie.training.recipe import Recipe
from megatron_ernie.training.settings import Sections

MAY_CHANGE = (
    *("run.dir", "run.device", "run.timeout_minutes", "parallel.", "checkpoint.", "logging.", "services.", "serve."),
    *("data.train", "data.valid", "data.cache_", "data.max_damaged", "stages", "refiner."),
    *("train.steps", "train.tokens", "train.stop_", "train.skip_steps", "train.max_skipped"),
    *("train.micro_batch", "train.valid_"),
    *("memory.recompute", "memory.offload", "memory.budget_gib", "memory.expert_rows", "memory.loss_rows"),
    "memory.expandable_segments",
    *("rl.valid_", "rl.samplers", "rl.max_batch", "rl.cache_", "rl.workers", "rl.timeout_", "rl.max_failures"),
    "rl.cluster.",
)
"""Keys, by their beginnings, that leave the steps already taken as they were, or that are compared in their own way."""


class Conflict(NamedTuple):
    key: str
    account: str
    """What follows the name of the run folder in a sentence."""


class Identity(BaseModel, frozen=True):
    settings: dict[str, Any]
    stages: list[dict[str, Any]]
    skip_steps: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, config: Sections) -> Self:
        # As a list, because the order of the patterns matters.
        flat = config.flat() | {"optimizer.lr_factors": [list(item) for item in config.optimizer.lr_factors.items()]}
        fixed = {key: flat[key] for key in flat if key == "data.valid_fraction" or not key.startswith(MAY_CHANGE)}
        # A stage's length is fixed by the next one's first step.
        free = ("number", "steps", "micro_batch", "parallel")
        stages = [
            {"first step": stage.steps.start} | {key: value for key, value in vars(stage).items() if key not in free}
            for stage in Recipe(config).stages
        ]
        return cls(settings=fixed, stages=to_jsonable_python(stages), skip_steps=config.train.skip_steps)

    def conflicts(self, now: Self, step: int) -> Iterator[Conflict]:
        """Where `now` would have taken the steps up to `step` in another way."""
        for key, value in self.settings.items():
            if value != now.settings.get(key):
                yield Conflict(key, f"holds a run with {key}={value}, not {now.settings.get(key)}.")
        for number, (then, later) in enumerate(zip_longest(self.stages, now.stages, fillvalue=dict[str, Any]())):
            begun = min(then.get("first step", math.inf), later.get("first step", math.inf)) <= step
            for key in (key for key in then | later if begun and then.get(key) != later.get(key)):
                change = f"stages.{number} with the {key} {then.get(key)}, not {later.get(key)}"
                yield Conflict("stages", f"has trained on {change}. Only stages that have not begun can change.")
        for changed in sorted(self._skipped(step) ^ now._skipped(step)):
            account = f"has step {changed} behind it, at which train.skip_steps now differs."
            yield Conflict("train.skip_steps", f"{account} To take it again, fork a checkpoint from before it.")

    def _skipped(self, step: int) -> set[int]:
        return {each for first, last in self.skip_steps for each in range(first, min(last, step) + 1)}
