"""What each step of a run is to do, from its stages. No torch here."""

from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any

from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.training.schedule import rate_factor
from megatron_ernie.training.settings import ScheduleSettings, Sections, StageSettings

CARRIED = ("seq_len", "global_batch", "micro_batch", "bias_speed", "mtp_weight", "lr", "mixture", "parallel")
"""What a stage takes from the one before, unless it sets them."""


@dataclass(frozen=True)
class Stage:
    """A stage with all its settings filled in."""

    number: int
    steps: range
    seq_len: int
    global_batch: int
    micro_batch: int
    bias_speed: float
    mtp_weight: float
    lr: float
    mixture: dict[str, float] | None
    parallel: ParallelSettings
    ramp: tuple[int, int] | None
    schedule: ScheduleSettings | None
    """None goes on with the schedule of the stage before."""

    def batch_size(self, step: int) -> int:
        return _ramped(self.global_batch, self.ramp, step - self.steps.start)

    @property
    def positions(self) -> int:
        """That all its steps take from the data."""
        ramping = self.steps[: self.ramp[1] if self.ramp else 0]
        return self.seq_len * (
            sum(map(self.batch_size, ramping)) + (len(self.steps) - len(ramping)) * self.global_batch
        )


class Recipe:
    """A config without `stages` has one, which `train` describes."""

    def __init__(self, config: Sections) -> None:
        train, self.stages = config.train, list[Stage]()
        carried: dict[str, Any] = {"lr": config.optimizer.lr, "parallel": config.parallel}
        values = {name: carried[name] if name in carried else getattr(train, name) for name in CARRIED}
        first, whole = 1, StageSettings.model_construct(steps=train.steps, tokens=train.tokens)
        for number, given in enumerate(config.stages or [whole]):
            values |= {name: getattr(given, name) for name in CARRIED if getattr(given, name) is not None}
            ramp = given.ramp or (None if number else train.ramp)
            steps = given.steps or _steps_for(
                -(-(given.tokens or 0) // values["seq_len"]), values["global_batch"], ramp
            )
            schedule = given.schedule or (None if number else config.schedule)
            self.stages.append(Stage(number, range(first, first + steps), **values, ramp=ramp, schedule=schedule))
            first += steps
        self.total_steps, self._train, self._given = first - 1, train, config.stages

    def stage_at(self, step: int) -> Stage:
        """Past the end, the last."""
        return next((stage for stage in self.stages if step in stage.steps), self.stages[-1])

    def stages_from(self, step: int) -> list[Stage]:
        return self.stages[self.stage_at(step).number :]

    def positions_before(self, stage: Stage) -> int:
        return sum(each.positions for each in self.stages[: stage.number])

    def layout_key(self, stage: Stage) -> str:
        """The section of the config that gives `stage` its layout."""
        numbers = [number for number, given in enumerate(self._given[: stage.number + 1]) if given.parallel]
        return f"stages.{numbers[-1]}.parallel" if numbers else "parallel"

    def last_step(self, first: int) -> int:
        """Where a launch that begins with step `first` ends: at `train.stop_at`, or before another layout."""
        now = self.stage_at(first)
        changes = (stage.steps.start - 1 for stage in self.stages[now.number :] if stage.parallel != now.parallel)
        return min(next(changes, self.total_steps), self._train.stop_at or self.total_steps)

    def lr(self, step: int) -> float:
        """A schedule runs from the stage that names it up to the next stage that names one."""
        now = self.stage_at(step)
        schedule, first = [
            (each.schedule, each.steps.start) for each in self.stages[: now.number + 1] if each.schedule
        ][-1]
        later = (stage.steps.start for stage in self.stages[now.number + 1 :] if stage.schedule)
        return now.lr * rate_factor(schedule, step - first + 1, next(later, self.total_steps + 1) - first)

    def vision_level(self, step: int, tokenizers: int) -> float:
        """Where the run is in a series of vision tokenizers. At 1.3, the third has 30% and the second the rest."""
        switches = self._train.vision_switches
        if switches is None:
            quarter = self.total_steps / 4 / max(tokenizers - 1, 1)
            switches = tuple((int(quarter * odd), int(quarter * (odd + 1))) for odd in range(1, 2 * tokenizers - 2, 2))
        shares = (1 if step > end else max(step - start, 0) / max(end - start, 1) for start, end in switches)
        return min(sum(shares), tokenizers - 1)


def _ramped(size: int, ramp: tuple[int, int] | None, steps_done: int) -> int:
    start, steps = ramp or (size, 1)
    return start + (size - start) * min(steps_done, steps) // steps


def _steps_for(sequences: int, size: int, ramp: tuple[int, int] | None) -> int:
    """The fewest steps that take that many sequences."""
    totals = accumulate((_ramped(size, ramp, done) for done in count()), initial=0)
    steps, taken = next(each for each in enumerate(totals) if each[1] >= sequences or each[0] >= (ramp or (0, 0))[1])
    return steps + max(0, -(-(sequences - taken) // size))
