"""Whole RL steps with U-RB, synchronous RL and APRIL: sampling with the real engine, rewards, and the update.

The model's weights are random, so the benchmark decides where each response ends. Lengths are log-normal, and mostly a
property of the query, as they are where some problems need long reasoning. All three start cold, and what is still in
flight at the end counts for nothing.
"""

import json
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from benchmarks.measure import OURS, SMALL_MODEL, Options, Result
from megatron_ernie.parallel.world import World
from megatron_ernie.rl.launch import open_launch, train_first_model
from megatron_ernie.rl.pools import Sample, Samplers, Turn
from megatron_ernie.rl.run import TaskCourse
from megatron_ernie.rl.settings import RLConfig
from megatron_ernie.rl.tasks import Tasks
from megatron_ernie.training.loop.state import State
from megatron_ernie.training.progress import Display

STEPS, QUERIES, GROUP, IN_FLIGHT = 48, 4, 4, 8
MEDIAN, LONGEST, BETWEEN_QUERIES, WITHIN_A_QUERY = 10, 400, 1.1, 0.5
"""Of a response's tokens. The last two are deviations of their logarithm."""
U_RB, SYNCHRONOUS, APRIL = f"{OURS} (U-RB)", "synchronous", "APRIL"
BUFFERS: dict[str, dict[str, Any]] = {
    U_RB: {"in_flight": IN_FLIGHT},
    SYNCHRONOUS: {},
    APRIL: {"in_flight": IN_FLIGHT, "buffer": "april"},
}


@dataclass
class LongTailed:
    """A pool of samplers that ends each turn at a length drawn for it."""

    pool: Samplers

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self.pool.load(weights)

    def submit(self, turns: Mapping[int, Turn]) -> None:
        self.pool.submit({key: turn._replace(max_tokens=self._length(turn)) for key, turn in turns.items()})

    def poll(self) -> dict[int, Sample]:
        return self.pool.poll()

    def _length(self, turn: Turn) -> int:
        spread = Random(str(turn.ids)).gauss(0, BETWEEN_QUERIES) + Random(turn.seed).gauss(0, WITHIN_A_QUERY)
        return min(math.ceil(MEDIAN * math.exp(spread)), LONGEST)


@dataclass
class Contender:
    run: TaskCourse
    seconds: float = 0
    order: list[str] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)

    def step(self, number: int) -> None:
        run, began = self.run, time.perf_counter()
        assert run.coach
        shares, _ = run.coach.next_step()
        run.learner.step(shares, number)
        run.coach.controller.samplers.load(run.learner.weights())
        self.seconds += time.perf_counter() - began
        self.order += [response.rollout.query.task.prompt for response in shares[0]]
        self.lengths += [len(response.rollout.own) for response in shares[0]]


def configure(folder: Path, name: str, device: str, **sections: Any) -> RLConfig:
    common = {
        "run": {"dir": folder / name, "device": device},
        "data": {"train": folder / "tasks.jsonl", "cache_dir": folder / "cache"},
        "train": {"steps": STEPS, "global_batch": QUERIES, "seq_len": 512, "micro_batch": 8},
        "optimizer": {"lr": 1e-6},
        "logging": {"tensorboard": False},
    }
    return RLConfig.model_validate(common | sections)


def open_contenders(folder: Path, device: str, resources: ExitStack) -> dict[str, Contender]:
    (folder / "tasks.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{n}?", "answer": n}) + "\n" for n in range(999))
    )
    # It differs within nearly every group, so that all responses are trained on.
    (folder / "reward.py").write_text("def reward(response, task):\n    return sum(map(ord, response)) % 100 / 100\n")
    world, display, contenders = World(), Display(silent=True), {}
    first = configure(folder, "first", device, model=SMALL_MODEL, sft={"steps": 1, "global_batch": 1, "lr": 1e-9})
    train_first_model(first, tasks := Tasks(first.data), world, display)
    for name, buffer in BUFFERS.items():
        settings = {"group": GROUP, "reward": f"{folder}/reward.py:reward", "workers": 1} | buffer
        config = configure(folder, name, device, model={"init_from": folder / "first" / "sft"}, rl=settings)
        run = TaskCourse(config.rl, tasks, resources, State(open_launch(config, tasks, world, display, resources)))
        assert run.coach
        run.coach.controller.samplers = LongTailed(run.coach.controller.samplers)
        contenders[name] = Contender(run)
    return contenders


def run(options: Options) -> Iterator[Result]:
    with TemporaryDirectory() as folder, ExitStack() as resources:
        contenders = open_contenders(Path(folder), options.device.type, resources)
        for step in range(1, STEPS + 1):
            for contender in contenders.values():  # In turns, so that a change in the machine's load hits all alike.
                contender.step(step)
    notes = {}
    for name, each in contenders.items():
        order = "the synchronous order" if each.order == contenders[SYNCHRONOUS].order else "ANOTHER order"
        notes[name] = f"{order}, {fmean(each.lengths):.1f} tokens a response"
    seconds = {name: each.seconds / sum(each.lengths) * 1000 for name, each in contenders.items()}
    # It trains on other responses, so it is no peer.
    notes[APRIL] += f", {1000 / seconds.pop(APRIL):,.0f} tokens/s"
    case = f"1,000 trained tokens in steps of {QUERIES} queries x {GROUP}, with {IN_FLIGHT} steps in flight"
    yield Result(case, seconds, 1000, "tokens/s", notes)
