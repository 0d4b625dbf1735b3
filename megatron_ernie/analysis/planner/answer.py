"""The planner's answer, as records and as text."""

import logging
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from megatron_ernie.analysis.planner.cluster import Cluster
from megatron_ernie.analysis.planner.search import Plan, Planner
from megatron_ernie.analysis.planner.subject import complete
from megatron_ernie.analysis.planner.trace import Check, check
from megatron_ernie.memory.offload import SLACK
from megatron_ernie.memory.room import GIB, format_bytes
from megatron_ernie.model.layout import AXES, layout_problem
from megatron_ernie.training.recipe import Stage
from megatron_ernie.training.settings import Config

log = logging.getLogger(__name__)

TOLERANCE = 0.1
SENT = ("tp", "pp", "cp", "ep", "dp")
WIDTH = 120


class Answer:
    """For each of `stages`, its `count` best plans, and the trace of the first."""

    def __init__(self, config: Config, cluster: Cluster, stages: Sequence[Stage], count: int) -> None:
        self.config, self.vocab_size = complete(config)
        self.cluster, self.planner = cluster, Planner(self.config, self.vocab_size, cluster)
        self.plans = [self.planner.best(stage, count) for stage in stages]
        self.checks = [check(self.config, best.stage, best.step, best.fullest) for best, *_ in self.plans]
        for stage, traced in zip(stages, self.checks, strict=True):
            if abs(traced.estimated_peak / traced.traced_peak - 1) > TOLERANCE:
                log.warning("stage %d: the estimates are off. %s", stage.number, _describe(traced))

    def records(self) -> Iterator[dict[str, Any]]:
        """By stage, and best first within each."""
        for plans, traced in zip(self.plans, self.checks, strict=True):
            for plan in plans:
                yield {
                    "stage": plan.stage.number,
                    "seq_len": plan.stage.seq_len,
                    **_degrees(plan),
                    "recompute": plan.step.setup.memory.recompute,
                    "memory_gib": plan.peak / GIB,
                    "memory_gib_by_pipeline_rank": [sum(held) / GIB for held in plan.held],
                    "memory_gib_by_use": {use: size / GIB for use, size in plan.held[plan.fullest]._asdict().items()},
                    "idle_share": plan.timing.idle,
                    "bytes_sent": {axis: plan.timing.sent.get(axis, 0) for axis in SENT},
                    "estimated_step_seconds": plan.timing.seconds,
                    "configured": plan.configured,
                    "overrides": self.planner.overrides(plan),
                    "trace": traced._asdict() if plan is plans[0] else None,
                }

    def text(self) -> str:
        model, cluster, precision = self.config.model, self.cluster, self.config.train.precision
        total, active = (model.parameters(self.vocab_size, active) for active in (False, True))
        lines = [
            f"{total / 1e9:,.3f}B parameters, {active / 1e9:,.3f}B active; {', '.join(model.modalities)}; {precision}",
            f"{cluster.gpus:,} x {cluster.card}, each with {format_bytes(self.planner.usable)} for tensors",
        ]
        for plans, traced in zip(self.plans, self.checks, strict=True):
            lines += ["", *self._stage(plans), _describe(traced)]
        return "\n".join([*lines, "", textwrap.fill(cluster.assumptions(precision), WIDTH)])

    def _stage(self, plans: list[Plan]) -> Iterator[str]:
        stage = plans[0].stage
        yield f"Stage {stage.number}: {stage.global_batch:,} sequences of {stage.seq_len:,}"
        header = [*_degrees(plans[0]), "recompute", "GiB", "idle", *(f"{axis} GB" for axis in SENT), "est. s", ""]
        table = [header, *map(_row, plans)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        yield from ("  ".join(map(str.rjust, row, widths)).rstrip() for row in table)
        if problem := layout_problem(stage.parallel, self.config.model, self.cluster.gpus):
            yield f"The config's layout cannot run here: {problem}."
        elif (own := self.planner.fit(stage, stage.parallel)).peak > self.planner.usable:
            yield f"The config's layout does not fit: it needs {format_bytes(own.peak)} even with full recomputation."
        for plan in (plan for plan in plans if plan is plans[0] or plan.configured):
            uses = ", ".join(f"{use} {size / GIB:.1f}" for use, size in plan.held[plan.fullest]._asdict().items())
            yield f"{'Best' if plan is plans[0] else 'Configured'}: {' '.join(self.planner.overrides(plan))}"
            yield f"  GiB by pipeline rank: {' '.join(f'{sum(held) / GIB:.1f}' for held in plan.held)}"
            yield f"  GiB on the fullest: {uses}"
            if (spare := self.planner.usable - plan.peak) < SLACK * self.planner.usable:
                yield f"  Uneven routing may not fit the {format_bytes(spare)} left. For more, lower --memory-gib."


def _degrees(plan: Plan) -> dict[str, int]:
    return {axis: getattr(plan.step.layout, axis) for axis in AXES} | {"dp": plan.step.dp}


def _row(plan: Plan) -> list[str]:
    timing = plan.timing
    return [
        *map(str, _degrees(plan).values()),
        plan.step.setup.memory.recompute,
        f"{plan.peak / GIB:.1f}",
        f"{timing.idle:.0%}",
        *(f"{timing.sent.get(axis, 0) / 1e9:,.1f}" for axis in SENT),
        f"{timing.seconds:,.2f}",
        "configured" * plan.configured,
    ]


def _describe(traced: Check) -> str:
    return (
        f"Trace of the best on rank {traced.rank}, in a short step: "
        f"peak {format_bytes(traced.traced_peak)} (estimate {format_bytes(traced.estimated_peak)}), "
        f"sent {format_bytes(traced.traced_sent)} (estimate {format_bytes(traced.estimated_sent)})"
    )
