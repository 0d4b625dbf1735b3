"""Finding the layouts of a stage that fit, best first."""

import functools
import math
from dataclasses import dataclass, replace
from operator import attrgetter, itemgetter
from typing import Any, get_args

from megatron_ernie.analysis.planner.cluster import CARDS, Cluster, Timing
from megatron_ernie.errors import UserError
from megatron_ernie.memory.room import GIB, format_bytes
from megatron_ernie.memory.settings import MemorySettings, Recompute
from megatron_ernie.model.layout import AXES, layout_problem, valid_layouts
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.training.footprint.limits import check_fp8, remedy
from megatron_ernie.training.footprint.parts import Setup
from megatron_ernie.training.footprint.state import LEAST_BYTES, State, Weights
from megatron_ernie.training.footprint.step import Held, Step, class_shares
from megatron_ernie.training.recipe import Stage
from megatron_ernie.training.settings import Config

VIRTUAL = {1, 2, 3, 4}
LEAST_ROWS = 512
"""CP is tried only while it leaves each rank that many rows of a micro-batch."""
_SECONDS = attrgetter("timing.seconds")


@dataclass(frozen=True)
class Plan:
    stage: Stage
    step: Step
    timing: Timing
    held: list[Held]
    """By pipeline rank."""

    @property
    def fullest(self) -> int:
        return max(range(len(self.held)), key=lambda index: sum(self.held[index]))

    @property
    def peak(self) -> float:
        return sum(self.held[self.fullest])

    @property
    def configured(self) -> bool:
        """Whether this is the config's own layout."""
        return self.step.layout.flat() == self.stage.parallel.flat()


class Planner:
    """For a config that `subject.complete` has filled in."""

    def __init__(self, config: Config, vocab_size: int, cluster: Cluster) -> None:
        self.config, self.vocab_size, self.cluster = config, vocab_size, cluster
        check_fp8(config, config.train.precision, cluster.card, CARDS[cluster.card].capability)
        self.usable = min(cluster.usable, (config.memory.budget_gib or math.inf) * GIB)
        modes = get_args(Recompute)
        self._memories = [
            config.memory.model_copy(update={"recompute": mode})
            for mode in modes[modes.index(config.memory.recompute) :]
        ]
        """The config's own, then those that recompute more."""
        node = min(cluster.gpus, cluster.gpus_per_node)
        self._setup = Setup(
            config.model, vocab_size, config.train.precision, config.parallel, config.memory, node, True
        )
        self._weights: dict[tuple[int, int], Weights] = {}
        self._states: dict[tuple[object, ...], list[State]] = {}
        if (least := LEAST_BYTES * config.model.parameters(vocab_size) / cluster.gpus) > self.usable:
            raise self._refusal("the weights alone need at least", Held(least, 0, 0, 0))

    def best(self, stage: Stage, count: int) -> list[Plan]:
        """The `count` fastest that fit, and the config's if it does. Each recomputes as little as it can."""
        layouts = self._layouts(stage)
        light = [layout for layout in layouts if self._state_bytes(layout) <= self.usable]
        timed = [(self.cluster.time(self._step(stage, each, self.config.memory)).seconds, each) for each in light]
        plans: list[Plan] = []
        for least, layout in sorted(timed, key=itemgetter(0)):
            # Recomputation only adds time, so none of the rest can enter the list.
            if len(plans) == count and least >= plans[-1].timing.seconds:
                break
            if (plan := self.fit(stage, layout)).peak <= self.usable:
                plans = sorted([*plans, plan], key=_SECONDS)[:count]
        if not layout_problem(stage.parallel, self.config.model, self.cluster.gpus):
            own = self.fit(stage, stage.parallel)
            if own.peak <= self.usable and not any(plan.configured for plan in plans):
                plans = sorted([*plans, own], key=_SECONDS)
        if not plans:
            lightest = sorted(layouts, key=self._state_bytes)[: len(light) + 1]
            leanest = min((self.fit(stage, layout) for layout in lightest), key=attrgetter("peak"))
            raise self._refusal(f"at {stage.seq_len:,} positions the leanest needs", leanest.held[leanest.fullest])
        return plans

    def fit(self, stage: Stage, layout: ParallelSettings) -> Plan:
        """With the least recomputation that makes it fit, or else with the most."""
        for memory in self._memories:
            step = self._step(stage, layout, memory)
            held = [step.held(index) for index in range(layout.pp)]
            if max(map(sum, held)) <= self.usable:
                break
        return Plan(stage, step, self.cluster.time(step), held)

    def overrides(self, plan: Plan) -> list[str]:
        """What to add to `ernie train CONFIG`."""
        config, layout = self.config, plan.step.layout
        prefix = f"stages.{plan.stage.number}.parallel" if config.stages else "parallel"
        values = {axis: getattr(layout, axis) for axis in AXES}
        if counts := layout.stage_layers or plan.stage.parallel.stage_layers:
            values["stage_layers"] = f"[{','.join(map(str, counts))}]" if layout.stage_layers else "null"
        if config.stages:
            values |= _besides_axes(layout)
        recompute = plan.step.setup.memory.recompute
        changed = [f"memory.recompute={recompute}"] * (recompute != config.memory.recompute)
        return [f"{prefix}.{key}={value}" for key, value in values.items()] + changed

    def _layouts(self, stage: Stage) -> list[ParallelSettings]:
        """Those worth timing: TP stays inside a node, and no rank is left with next to nothing to do."""
        rows, kept = stage.seq_len * min(stage.micro_batch, stage.global_batch), _besides_axes(stage.parallel)
        sensible = [
            layout.model_copy(update=kept)
            for layout in self._valid
            if layout.cp == 1 or rows >= LEAST_ROWS * layout.tp * layout.cp
        ]
        busy = [each for each in sensible if self.cluster.gpus <= stage.global_batch * each.tp * each.pp * each.cp]
        return busy or sensible

    @functools.cached_property
    def _valid(self) -> list[ParallelSettings]:
        layouts = valid_layouts(self.config.model, self.cluster.gpus, VIRTUAL)
        return [layout for layout in layouts if layout.tp <= self.cluster.gpus_per_node]

    def _step(self, stage: Stage, layout: ParallelSettings, memory: MemorySettings) -> Step:
        setup = replace(self._setup, layout=layout, memory=memory, shares=class_shares(stage))
        return Step(setup, stage, self.cluster.gpus, self._states_of(layout))

    def _state_bytes(self, layout: ParallelSettings) -> float:
        return max(state.held for state in self._states_of(layout))

    def _states_of(self, layout: ParallelSettings) -> list[State]:
        if (split := (layout.tp, layout.ep)) not in self._weights:
            self._weights[split] = Weights(replace(self._setup, layout=layout), self.config.train.freeze)
        if (key := (*split, layout.pp, layout.vp, layout.stage_layers)) not in self._states:
            self._states[key] = self._weights[split].states(layout, self.cluster.gpus)
        return self._states[key]

    def _refusal(self, lead: str, held: Held) -> UserError:
        config, cluster = self.config.model_copy(update={"memory": self._memories[-1]}), self.cluster
        return UserError(
            f"no layout fits {cluster.gpus:,} x {cluster.card}: {lead} {format_bytes(sum(held))} on a rank, which has "
            f"{format_bytes(self.usable)}, and {remedy(config, held, self.vocab_size)}"
        )


def _besides_axes(layout: ParallelSettings) -> dict[str, Any]:
    """What the config sets, and any other layout keeps."""
    return layout.model_dump(exclude={*AXES, "stage_layers"}, exclude_defaults=True)
