"""Finding the layouts of a stage that fit, best first."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

from megatron_ernie.analysis.planner.cluster import CARDS, Cluster, Timing
from megatron_ernie.errors import UserError
from megatron_ernie.memory.room import GIB, format_bytes
from megatron_ernie.memory.settings import MemorySettings, Recompute
from megatron_ernie.model.layout import AXES, layout_problem, valid_layouts
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.training.footprint.parts import Setup
from megatron_ernie.training.footprint.state import LEAST_BYTES, State, Weights
from megatron_ernie.training.footprint.step import Held, Step, class_shares
from megatron_ernie.training.memory import check_fp8, remedy
from megatron_ernie.training.recipe import Stage
from megatron_ernie.training.settings import Config

VIRTUAL = {1, 2, 3, 4}
LEAST_ROWS = 512
"""CP is tried only while it leaves each rank that many rows of a micro-batch."""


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
        budget = config.memory.budget_gib
        self.usable = min(cluster.usable, budget * GIB) if budget else cluster.usable
        modes = get_args(Recompute)
        self.memories = [
            config.memory.model_copy(update={"recompute": mode})
            for mode in modes[modes.index(config.memory.recompute) :]
        ]
        """The config's own, then those that recompute more."""
        self._weights: dict[tuple[int, int], Weights] = {}
        self._states: dict[tuple[object, ...], list[State]] = {}
        if (least := LEAST_BYTES * config.model.parameters(vocab_size) / cluster.gpus) > self.usable:
            raise self._refusal("the weights alone need at least", Held(least, 0, 0, 0))

    def best(self, stage: Stage, count: int) -> list[Plan]:
        """The `count` fastest that fit, and the config's if it does. Each recomputes as little as it can."""
        layouts = [layout for layout in self._layouts(stage) if self._state_of(stage, layout) <= self.usable]
        timed = sorted(((self._time(stage, layout), layout) for layout in layouts), key=lambda each: each[0])
        plans: list[Plan] = []
        for least, layout in timed:
            # Recomputation only adds time, so none of the rest can enter the list.
            if len(plans) == count and least >= plans[-1].timing.seconds:
                break
            if (plan := self.fit(stage, layout)).peak <= self.usable:
                plans = sorted([*plans, plan], key=lambda each: each.timing.seconds)[:count]
        if not layout_problem(stage.parallel, self.config.model, self.cluster.gpus):
            own = self.fit(stage, stage.parallel)
            if own.peak <= self.usable and not any(plan.configured for plan in plans):
                plans = sorted([*plans, own], key=lambda each: each.timing.seconds)
        if not plans:
            lightest = sorted(self._layouts(stage), key=functools.partial(self._state_of, stage))[: len(layouts) + 1]
            least_plan = min((self.fit(stage, layout) for layout in lightest), key=lambda each: each.peak)
            raise self._refusal(
                f"at {stage.seq_len:,} positions the leanest needs", least_plan.held[least_plan.fullest]
            )
        return plans

    def fit(self, stage: Stage, layout: ParallelSettings) -> Plan:
        """With the least recomputation that makes it fit, or else with the most."""
        for memory in self.memories:
            step = self.step(stage, layout, memory)
            if all(sum(step.held(index)) <= self.usable for index in range(layout.pp)):
                break
        return Plan(stage, step, self.cluster.time(step), [step.held(index) for index in range(layout.pp)])

    def step(self, stage: Stage, layout: ParallelSettings, memory: MemorySettings) -> Step:
        setup = self._setup(stage, layout, memory)
        return Step(setup, stage, self.cluster.gpus, self._states_of(setup))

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

    def _layouts(self, stage: Stage) -> Iterator[ParallelSettings]:
        """Those worth timing: TP stays inside a node, and no rank is left with next to nothing to do."""
        rows, kept = stage.seq_len * min(stage.micro_batch, stage.global_batch), _besides_axes(stage.parallel)
        sensible = [
            layout.model_copy(update=kept)
            for layout in self._valid
            if layout.cp == 1 or rows >= LEAST_ROWS * layout.tp * layout.cp
        ]
        busy = [each for each in sensible if self.cluster.gpus <= stage.global_batch * each.tp * each.pp * each.cp]
        yield from busy or sensible

    @functools.cached_property
    def _valid(self) -> list[ParallelSettings]:
        layouts = valid_layouts(self.config.model, self.cluster.gpus, VIRTUAL)
        return [layout for layout in layouts if layout.tp <= self.cluster.gpus_per_node]

    def _time(self, stage: Stage, layout: ParallelSettings) -> float:
        return self.cluster.time(self.step(stage, layout, self.memories[0])).seconds

    def _setup(self, stage: Stage, layout: ParallelSettings, memory: MemorySettings) -> Setup:
        config, node = self.config, min(self.cluster.gpus, self.cluster.gpus_per_node)
        precision = config.train.precision
        return Setup(config.model, self.vocab_size, precision, layout, memory, node, True, class_shares(stage))

    def _state_of(self, stage: Stage, layout: ParallelSettings) -> float:
        return max(state.held for state in self._states_of(self._setup(stage, layout, self.memories[0])))

    def _states_of(self, setup: Setup) -> list[State]:
        layout = setup.layout
        if (split := (layout.tp, layout.ep)) not in self._weights:
            self._weights[split] = Weights(setup, self.config.train.freeze)
        if (key := (*split, layout.pp, layout.vp, layout.stage_layers)) not in self._states:
            self._states[key] = self._weights[split].states(layout, self.cluster.gpus)
        return self._states[key]

    def _refusal(self, lead: str, held: Held) -> UserError:
        config, cluster = self.config.model_copy(update={"memory": self.memories[-1]}), self.cluster
        return UserError(
            f"no layout fits {cluster.gpus:,} x {cluster.card}: {lead} {format_bytes(sum(held))} on a rank, which has "
            f"{format_bytes(self.usable)}, and {remedy(config, held, self.vocab_size)}"
        )


def _besides_axes(layout: ParallelSettings) -> dict[str, Any]:
    """What the config sets, and any other layout keeps."""
    return layout.model_dump(exclude={*AXES, "stage_layers"}, exclude_defaults=True)
