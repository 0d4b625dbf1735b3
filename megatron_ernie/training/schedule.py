"""Learning-rate schedules."""

import math

from megatron_ernie.training.settings import ScheduleSettings


def rate_factor(schedule: ScheduleSettings, step: int, steps: int) -> float:
    """The share of the peak rate for update number `step` of `steps`, counting from 1."""
    if step <= schedule.warmup_steps:
        return step / schedule.warmup_steps
    start = schedule.warmup_steps
    if schedule.kind == "wsd":
        start = max(start, steps - round(schedule.decay_fraction * steps))
    if step <= start:
        return 1.0
    done = (step - start) / (steps - start)
    left = 1 - done if schedule.kind == "wsd" else (1 + math.cos(math.pi * done)) / 2
    return schedule.final_lr_fraction + (1 - schedule.final_lr_fraction) * left
