"""The leader's part of a run: choosing each step's responses, and measuring the model."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from statistics import fmean

from megatron_ernie.checkpoint.manifest import Manifest
from megatron_ernie.inference.prompt import Reader
from megatron_ernie.rl.buffer import Buffer
from megatron_ernie.rl.cluster import open_cluster
from megatron_ernie.rl.controller import Controller
from megatron_ernie.rl.experience import Response
from megatron_ernie.rl.pools import Samplers, Workers
from megatron_ernie.rl.processes import LocalWorkers
from megatron_ernie.rl.queries import Progress, Queries
from megatron_ernie.rl.rollout import Group
from megatron_ernie.rl.sampler import Blueprint, LocalSamplers
from megatron_ernie.rl.settings import RLConfig
from megatron_ernie.rl.tasks import Query, Tasks
from megatron_ernie.training.launch.launch import Launch
from megatron_ernie.training.launch.plan import Plan
from megatron_ernie.training.step.trainer import Metrics

FILE_NAME = "queries.json"
"""In a checkpoint, whose version and checksums cover it."""


class Coach:
    def __init__(self, launch: Launch, tasks: Tasks, resources: ExitStack) -> None:
        plan, config, checkpoint = launch.plan, launch.plan.config, launch.checkpoint
        assert isinstance(config, RLConfig)
        assert plan.source
        blueprint = Blueprint(config, plan.source.folder, plan.precision)
        stored = blueprint.open()
        self.config, self.settings, self.display = config, config.rl, plan.display
        for tokenizer in stored.tokenizers.media().values():
            tokenizer.to(plan.device)
        goes_on = checkpoint and Manifest.read(checkpoint).stream == launch.stream_name
        noted = (checkpoint / FILE_NAME).read_bytes() if checkpoint and goes_on else "{}"
        progress = Progress.model_validate_json(noted)
        self.queries = Queries(tasks.train, Reader(stored), config, progress)
        self.valid = tasks.valid[: config.train.valid_sequences]
        self.queries.check([*tasks.train, *self.valid])
        self.controller = Controller(config, stored.tokenizer, *_open_pools(plan, blueprint, resources))
        self.buffer = Buffer(self.queries, self.controller)

    def next_step(self) -> tuple[list[list[Response]], Metrics]:
        """The responses for each update, and what was measured on them."""
        groups, shares = self.buffer.take(), [list[Response]() for _ in range(self.settings.updates)]
        for number, group in enumerate(groups):
            mastered = self.queries.note(group) > self.settings.wpsm.accuracy
            pairs = zip(group.scored, group.advantages(), strict=True)
            shares[number % len(shares)] += [Response(each, gain, mastered and each.correct) for each, gain in pairs]
        metrics = _measure(groups)
        metrics["loss/text"] = metrics["entropy"]  # The cross-entropy of the model's own samples.
        metrics["tokens"] = sum(rollout.positions for group in groups for rollout in group.rollouts)
        if self.settings.hints.share:
            metrics["hint_tokens"] = fmean(group.hint for group in groups)
        return shares, metrics

    def validate(self) -> Metrics:
        groups = self._try(self.valid, self.settings.valid_samples, "Validating")
        return {f"valid/{name}": value for name, value in _measure(groups).items()}

    def measure_pass_rates(self) -> None:
        """Once in a run, if it has hints."""
        progress = self.queries.progress
        if self.settings.hints.share and not progress.pass_rates:
            groups = self._try(self.queries.queries, self.settings.group, "Measuring pass rates for hints")
            progress.pass_rates = [group.accuracy for group in groups]

    def notes(self) -> dict[str, str]:
        return {FILE_NAME: self.queries.progress.model_dump_json()}

    def _try(self, queries: Sequence[Query], samples: int, activity: str) -> list[Group]:
        """In parts of a few steps' size, which bounds the media that are held."""
        groups, size = list[Group](), 4 * max(self.config.train.global_batch, self.settings.max_batch // samples)
        for start in range(0, len(queries), size):
            part = [self.queries.trial(each, n, samples) for n, each in enumerate(queries[start : start + size], start)]
            self.controller.start(part)
            self.controller.finish(part)
            for rollout in (rollout for group in part for rollout in group.rollouts):
                rollout.prompt, rollout.experts = rollout.prompt._replace(before=[]), None
            groups += part
            if len(queries) > 4 * size:
                self.display.working(activity, len(groups) / len(queries))
        return groups


def _open_pools(plan: Plan, blueprint: Blueprint, resources: ExitStack) -> tuple[Samplers, Workers]:
    settings = blueprint.config.rl
    if settings.cluster.address:
        return open_cluster(blueprint, plan.display.say, resources)
    workers = resources.enter_context(closing(LocalWorkers(settings.workers, settings.timeout_seconds)))
    return LocalSamplers(blueprint, plan.device, resources), workers


def _measure(groups: Sequence[Group]) -> Metrics:
    """A sampled token's mean surprise is the mean entropy, so that needs no pass of the trainer."""
    if not groups:
        return {}
    scored = [rollout for group in groups for rollout in group.scored]
    log_probs = [each for rollout in scored for each in rollout.log_probs]
    return {
        "reward": fmean(reward for group in groups for reward in group.rewards),
        "accuracy": fmean(rollout.correct for rollout in scored),
        "entropy": -fmean(log_probs),
        "response_tokens": len(log_probs) / len(scored),
        "failures": sum(len(group.rollouts) for group in groups) - len(scored),
    }
