"""An optional trace of some steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import profile, record_function


class StepProfiler:
    """Traces the `steps` into one Chrome trace at `path`."""

    def __init__(self, path: Path, steps: range) -> None:
        self.path, self.steps = path, steps

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step not in self.steps:
            yield
            return
        if step == self.steps[0]:
            self.profile = profile(activities=torch.profiler.supported_activities(), acc_events=True)
            self.profile.start()
        with record_function(f"step {step}"):
            yield
        if step == self.steps[-1]:
            self.profile.stop()
            self.path.parent.mkdir(exist_ok=True)
            self.profile.export_chrome_trace(str(self.path))
