"""The one loop that trains the vision tokenizer, the audio codec and the refiner.

    with job.seeded("autoencoder"):
        model = Autoencoder()

    def losses(step):
        for items in step.by_shape():
            clean = step.stack(item.data for item in items)
            noise = step.stack(item.random.standard_normal(item.data.shape, np.float32) for item in items)
            yield {"loss": (model(clean + noise) - clean).square().flatten(1).mean(1)}

    fit(job, "images", settings, model, Pool(files, decode, job.seed, variants=8), losses)

Any number of ranks gives one rank's result within rounding, provided that no layer mixes the items of a batch.
"""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor, nn

from megatron_ernie.data.damage import check_stream
from megatron_ernie.data.draws import draw
from megatron_ernie.errors import UserError
from megatron_ernie.parallel.world import World
from megatron_ernie.stopping import StopRequest, catch_stop_signals
from megatron_ernie.tokenizers.fit_settings import MAY_CHANGE, FitSettings
from megatron_ernie.training.fitting.checkpoints import FitCheckpoints
from megatron_ernie.training.fitting.job import Job, Step
from megatron_ernie.training.fitting.learner import Learner
from megatron_ernie.training.fitting.pool import Data, Pool
from megatron_ernie.training.folder import hold
from megatron_ernie.training.records import Record, json_lines
from megatron_ernie.training.schedule import rate_factor
from megatron_ernie.training.settings import ScheduleSettings
from megatron_ernie.training.skips import Skips

FINAL_LR_FRACTION = 0.02

Metrics = dict[str, float]
Measure = Callable[[Step[Data]], Iterable[Mapping[str, Tensor]]]
"""Yields named values, each one for every item or already summed over items. They are summed by name over all yields
and ranks, and divided by the number of items."""


def fit(
    job: Job,
    phase: str,
    settings: FitSettings,
    network: nn.Module,
    train: Pool[Data],
    losses: Measure[Data],
    validation: tuple[Pool[Any], Measure[Any]] | None = None,
    discriminator: nn.Module | None = None,
    discriminator_lr: float | None = None,
    facts: Mapping[str, str] | None = None,
    prepare: Callable[[int], None] | None = None,
) -> None:
    """Train `network` in place, on the job's device. Called again, it goes on from the phase's checkpoint.

    `losses` runs under autocast. `network` descends its "loss". `discriminator` descends its "discriminator" in the
    steps that have one, which all ranks must agree on. Neither gets the other's gradient, so one pass over the fakes
    can serve both. Other names are only recorded. Validation runs in fp32 and in evaluation mode, and is skipped if its
    pool is empty. `facts` are hashes, by names such as "teacher weights", of what else must not change on resuming.
    `prepare` does what only the steps need. If any are left, it is called first, with the number of those saved.
    """
    # By the name of the loss that each descends.
    learners = {"loss": Learner(network.to(job.device), settings.lr, job.ranks)}
    if discriminator is not None:
        learners["discriminator"] = Learner(discriminator.to(job.device), discriminator_lr or settings.lr, job.ranks)
    checkpoints = FitCheckpoints(job.folder / phase, learners, _facts(job, settings, train, facts or {}), job.advice)
    with _explained(job):
        _Phase(job, phase, settings, learners, checkpoints, train, losses, validation).run(prepare)
    network.eval().zero_grad()


@dataclass(frozen=True)
class _Phase(Generic[Data]):
    job: Job
    name: str
    settings: FitSettings
    learners: dict[str, Learner]
    checkpoints: FitCheckpoints
    train: Pool[Data]
    losses: Measure[Data]
    validation: tuple[Pool[Any], Measure[Any]] | None

    def run(self, prepare: Callable[[int], None] | None) -> None:
        job, world, folder, steps = self.job, self.job.world, self.checkpoints.folder, self.settings.steps
        with ExitStack() as resources:
            with world.together():
                if world.leads:
                    resources.enter_context(hold(folder))
            done = self.checkpoints.resume(world)
            with world.together():
                records = [resources.enter_context(json_lines(folder / "metrics.jsonl", done))] if world.leads else []
                if prepare and done < steps:
                    prepare(done)
            if done:
                job.display.say(f"{self.name}: {done:,} of {steps:,} steps are saved in {folder}")
            with catch_stop_signals(job.limits.stop_after_minutes if done < steps else None) as stop:
                done = self._take_steps(done, records, stop)
        if world.any(stop.reason):
            raise stop.after(f"step {done} of {folder}")

    def _take_steps(self, done: int, records: list[Record], stop: StopRequest) -> int:
        """Those after `done`, until the last or a request to stop. Returns the step that is then saved."""
        job, settings, size = self.job, self.settings, self.settings.global_batch
        batches = [(each + 1, range(each * size, (each + 1) * size)) for each in range(done, settings.steps)]
        skips, began = Skips(job.limits.max_skipped, f"Delete {job.folder}, and try a lower lr."), time.perf_counter()
        with closing(_steps(job, draw(job.seed, self.name), self.train, batches)) as steps:
            for step in steps:
                damage = self._count_damage(step)
                metrics = _descend(step, self.losses, self.learners, settings, skips) | damage
                metrics |= {"items_per_s": size / (time.perf_counter() - began)} | self._validate(step.number)
                done, ending = step.number, job.world.any(stop.reason) or step.number == settings.steps
                with job.world.together():
                    for record in records:
                        record(metrics)
                    if job.world.leads and (ending or done % settings.checkpoint_every == 0):
                        self.checkpoints.save(done)
                job.display.fitting(self.name, metrics, settings.steps)
                if ending:
                    break
                began = time.perf_counter()
        return done

    def _count_damage(self, step: Step[Data]) -> Metrics:
        """Past `data.max_damaged`, the steps before this one are saved, and all ranks stop."""
        world, checkpoints = self.job.world, self.checkpoints
        own = self.train.count_replaced(item.sample for item in step.items if step.weight)
        damaged = checkpoints.damaged + world.share(sum(world.gather(own)))
        try:
            check_stream("data.train", step.number * step.count, damaged, self.job.max_damaged)
        except UserError:
            with world.together():
                if world.leads and step.number > 1:
                    checkpoints.save(step.number - 1)
            raise
        checkpoints.damaged = damaged
        return {"damaged_records": damaged} if damaged else {}

    def _validate(self, step: int) -> Metrics:
        if self.validation is None or (step % self.settings.valid_every and step < self.settings.steps):
            return {}
        self.learners["loss"].network.eval()
        return {f"valid/{name}": mean for name, mean in _evaluate(self.job, self.settings, *self.validation).items()}


@torch.no_grad()
def _evaluate(job: Job, settings: FitSettings, pool: Pool[Data], measure: Measure[Data]) -> Metrics:
    """The means of `measure` over the first `valid_items` of one epoch of `pool`."""
    samples, size = range(min(len(pool), settings.valid_items)), settings.global_batch
    batches = [(0, samples[start : start + size]) for start in samples[::size]]
    with closing(_steps(job, draw(job.seed, "validation"), pool, batches)) as steps:
        sums = _add({name: total * step.weight for name, total in _sums(measure, step).items()} for step in steps)
    return _sum_over_ranks({name: total / len(samples) for name, total in sums.items()}, job.world)


@contextmanager
def _explained(job: Job) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"the GPU of rank {job.world.rank} ran out of memory for the training in {job.folder}. "
            "Lower its global_batch, or use more ranks."
        ) from error


def _facts(job: Job, settings: FitSettings, train: Pool[Any], others: Mapping[str, str]) -> dict[str, Any]:
    """What decides the steps. A name with a space in it is that of a hash."""
    facts = {key: value for key, value in settings.flat().items() if key.rpartition(".")[2] not in MAY_CHANGE}
    with job.world.together():
        if not len(train):
            raise UserError(f"data.train holds no files of the kind that {job.folder} is to train on. Add some.")
        # The first that differs is reported, and some settings follow from the data.
        facts = {"training data": train.fingerprint(), **facts, "run.seed": job.seed, **others}
    job.world.agree(settings.flat() | facts, "Start all nodes with the same config and files.")
    return facts


def _steps(
    job: Job, key: int, pool: Pool[Data], batches: Sequence[tuple[int, range]]
) -> Generator[Step[Data], None, None]:
    """From each step's number and samples."""
    with closing(pool.batches(Step.share(samples, job.world) for _, samples in batches)) as loaded:
        for number, samples in batches:
            with job.world.together():
                data = next(loaded)
            yield Step(job, key, number, samples, data)


def _descend(
    step: Step[Data], losses: Measure[Data], learners: dict[str, Learner], settings: FitSettings, skips: Skips
) -> Metrics:
    job = step.job
    # A forward pass may move them, as it does a codebook.
    buffers = [(each, each.clone()) for learner in learners.values() for each in learner.network.train().buffers()]
    # The cache of casts changes how gradients round, and any loading thread that leaves an autocast would empty it.
    with torch.autocast(job.device.type, torch.bfloat16, enabled=job.dtype == torch.bfloat16, cache_enabled=False):
        shares = {name: total * (step.weight / step.count) for name, total in _sums(losses, step).items()}
    active = [name for name in learners if name == "loss" or name in shares]
    for name in active:
        learners[name].backward(shares[name], keep_graph=name != active[-1])
    norms = {"grad_norm" if name == "loss" else f"{name}/grad_norm": learners[name].reduce() for name in active}
    metrics = _sum_over_ranks(shares | {name: norm * job.world.leads for name, norm in norms.items()}, job.world)
    skipped = not math.isfinite(sum(metrics[name] for name in (*active, *norms)))
    skips.count(step.number, metrics | {"skipped": skipped})
    if skipped:
        for buffer, before in buffers:
            buffer.copy_(before)
        return {"step": step.number, "skipped": 1}
    schedule = ScheduleSettings(
        warmup_steps=settings.warmup_steps, decay_fraction=settings.decay_fraction, final_lr_fraction=FINAL_LR_FRACTION
    )
    factor = rate_factor(schedule, step.number, settings.steps)
    for name in active:
        learners[name].update(factor)
    return {"step": step.number, **metrics, "lr": settings.lr * factor}


def _sums(measure: Measure[Data], step: Step[Data]) -> dict[str, Tensor]:
    return _add({name: values.float().sum() for name, values in part.items()} for part in measure(step))


def _sum_over_ranks(values: dict[str, Tensor], world: World) -> Metrics:
    """By name, because ranks with different kinds of items may have different names."""
    local = torch.stack(list(values.values())).tolist() if values else []
    return world.share(_add(world.gather(dict(zip(values, local, strict=True)))))


def _add(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    totals: dict[str, Any] = {}
    for part in parts:
        for name, value in part.items():
            totals[name] = totals[name] + value if name in totals else value
    return totals
