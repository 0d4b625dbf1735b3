"""What a run's config and metrics say of its course. No torch here."""

import json
import math
from array import array
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_ernie.config import read_config
from megatron_ernie.errors import UserError
from megatron_ernie.files import user_path
from megatron_ernie.rl.settings import RLConfig
from megatron_ernie.training.folder import RunFolder
from megatron_ernie.training.recipe import Recipe
from megatron_ernie.training.settings import Config

MOST_POINTS = 300
KEPT = (
    *("loss/", "valid/loss/", "tokens", "mfu", "lr", "grad_norm", "vision_level", "skipped"),
    *("reward", "entropy", "valid/accuracy"),
)
"""Metrics, by their beginnings."""


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray

    def thinned(self) -> tuple["Curve", np.ndarray, np.ndarray]:
        """The means of at most `MOST_POINTS` runs of steps, and each run's least and greatest, so that spikes show."""
        starts = np.arange(0, len(self.steps), math.ceil(len(self.steps) / MOST_POINTS))
        sizes = np.diff(starts, append=len(self.steps))
        means = Curve(*(np.add.reduceat(each, starts) / sizes for each in self))
        return means, np.minimum.reduceat(self.values, starts), np.maximum.reduceat(self.values, starts)


NO_CURVE = Curve(np.zeros(0), np.zeros(0))


class History:
    """It reads the folder once, and a trainer may be writing to it."""

    def __init__(self, path: Path) -> None:
        self.folder = folder = RunFolder(user_path(path))
        if not folder.record.is_file():
            problem = "is not a run folder" if folder.path.exists() else "does not exist"
            raise UserError(f"{path} {problem}. Give the run.dir of `ernie train`.")
        if not folder.config.is_file():
            raise UserError(f"the run {path} has not begun to train its model, so there is nothing to show yet.")
        self.config = read_config(RLConfig if folder.holds_rl else Config, folder.config)
        self.recipe = Recipe(self.config)
        self.curves = _read_curves(folder.metrics) if folder.metrics.exists() else {}
        self.step = int(max((curve.steps[-1] for curve in self.curves.values()), default=0))

    @property
    def stage_starts(self) -> list[int]:
        """The first step of each stage that has begun, but for the first."""
        return [stage.steps.start for stage in self.recipe.stages[1:] if stage.steps.start <= self.step]

    @property
    def skipped(self) -> list[int]:
        steps, flags = self.curves.get("skipped", NO_CURVE)
        return steps[flags > 0].astype(int).tolist()

    @property
    def switches(self) -> list[tuple[int, int]]:
        """The steps [after, by] in which each later vision tokenizer took over, as far as the run has come."""
        steps, levels = self.curves.get("vision_level", NO_CURVE)
        rising, spans = np.flatnonzero(np.diff(levels) > 0), []
        for level in np.unique(np.ceil(levels[rising + 1])):
            own = rising[np.ceil(levels[rising + 1]) == level]
            spans.append((int(steps[own[0]]), int(steps[own[-1] + 1])))
        return spans


def _read_curves(path: Path) -> dict[str, Curve]:
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):  # noqa: B007 (the message needs it)
                # A line without an end is still being written.
                metrics = json.loads(line) if line.endswith(b"\n") and line.strip() else {}
                for name, value in metrics.items():
                    if name.startswith(KEPT):
                        points[name].extend((metrics["step"], value))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path}, line {number} is not a line of metrics. Mend or delete that line.") from error
    return {name: Curve(*np.frombuffer(pairs).reshape(-1, 2).T) for name, pairs in points.items()}
