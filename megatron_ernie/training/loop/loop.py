"""The loop around the trainer's step: it takes batches from a course, records metrics, saves, and stops when asked."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from megatron_ernie.parallel.device import peak_flops
from megatron_ernie.stopping import StopRequest
from megatron_ernie.training.loop.course import Course
from megatron_ernie.training.loop.feed import Unfed
from megatron_ernie.training.loop.profiler import StepProfiler
from megatron_ernie.training.loop.state import State
from megatron_ernie.training.records import Record
from megatron_ernie.training.skips import Skips
from megatron_ernie.training.step.trainer import Metrics

DIVERGED = "Fork an earlier one with run.resume_from, and a lower optimizer.lr or train.skip_steps."


class Loop:
    def __init__(self, state: State, course: Course[Any], records: list[Record]) -> None:
        self.state, self.course, self.records = state, course, records
        self.plan, self.config = state.plan, state.plan.config
        self.skips, self.profiler = Skips(self.config.train.max_skipped, DIVERGED), _profiler(state)

    def take_steps(self, stop: StopRequest) -> None:
        """Until the last, or a request to stop, or a failure of the data. Whichever it is, all steps are then saved."""
        state, course = self.state, self.course
        with state.saver, closing(course.batches()) as batches:
            try:
                for step in self.plan.steps:
                    with self.profiler.step(step):
                        metrics = self._pass_over() if self.config.train.skips(step) else self._learn(step, batches)
                    self._record(step, metrics)
                    if state.trainer.mesh.any(stop.reason or state.saver.has_failed):
                        break
                    # Saving the same weights again and again would push out those from before a divergence.
                    if self.config.checkpoint.is_due(step) and state.has_learned:
                        state.save(course.notes())
            except Unfed:
                state.save(course.notes())
                raise
            state.save(course.notes())

    def _learn(self, step: int, batches: Iterator[Any]) -> Metrics:
        began = time.perf_counter()
        batch, waited = next(batches), time.perf_counter() - began
        metrics, seconds = self.course.learn(batch, step), time.perf_counter() - began
        self.skips.count(step, metrics)
        self.state.advance()
        if metrics.pop("skipped"):
            return {"skipped": 1}
        tokens, pairs = int(metrics.pop("tokens")), metrics.pop("pairs")
        self.state.count_learned(tokens)
        if not metrics["offloaded_gib"]:
            del metrics["offloaded_gib"]
        if self.config.model.vision:
            metrics["vision_level"] = self.state.position.vision_level
        metrics |= {"tokens_per_s": tokens / seconds, "data_wait": waited / seconds}
        return metrics | self._utilization(metrics.get("trained_tokens", tokens), pairs, seconds)

    def _pass_over(self) -> Metrics:
        self.course.pass_over()
        self.state.advance()
        return {"skipped": 1}

    def _record(self, step: int, metrics: Metrics) -> None:
        """Validate, if that is due. The step gets its line even if that fails."""
        baseline = self.course.baseline if step == self.plan.steps.start else {}
        metrics = {"step": step, **metrics, **baseline, "tokens": self.state.position.tokens}
        try:
            if step % self.config.train.valid_every == 0 or step == self.plan.recipe.stage_at(step).steps[-1]:
                metrics |= self.course.validate()
        finally:
            for record in self.records:
                record(metrics)
        self.plan.display.step(metrics, self.plan.steps[-1])

    def _utilization(self, tokens: float, pairs: float, seconds: float) -> Metrics:
        """Only on a card whose peak is known."""
        if not (peak := peak_flops(self.plan.device)):
            return {}
        flops = self.config.model.training_flops(self.plan.vocab_size, tokens, pairs)
        return {"mfu": flops / seconds / (peak * self.plan.world.size)}


def _profiler(state: State) -> StepProfiler:
    """The first rank of each pipeline stage traces."""
    plan, (first, last) = state.plan, state.plan.config.logging.profile_steps or (0, 0)
    stop = min(last + 1, plan.steps.stop) if state.trainer.mesh.stage.index == 0 else 0
    file = plan.folder.path / "profile" / f"steps-{first}-{last}-rank-{plan.world.rank}.json"
    return StepProfiler(file, range(max(first, plan.steps.start), stop))
