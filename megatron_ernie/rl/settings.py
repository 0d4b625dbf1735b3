"""The config of `ernie rl`: that of `ernie train`, and two more sections."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from megatron_ernie.data.settings import SourceSettings
from megatron_ernie.rl.calculator import CLOSE
from megatron_ernie.settings import Settings
from megatron_ernie.training.settings import MAX_MICRO_BATCH_TOKENS, Config, Share


class WpsmSettings(Settings):
    """The weight of correct, confident responses to queries that the model has mastered."""

    damping: Share = 0.5
    """The share of its weight that such a response loses. 0 turns WPSM off."""
    entropy: NonNegativeFloat = 0.3
    """A response is confident if its mean entropy, in nats, is under this."""
    accuracy: Share = 0.7
    """A query is mastered if its recent accuracy is over this."""


class HintSettings(Settings):
    """AHRL: the beginning of a task's solution follows its prompt, for longer the harder the task is."""

    share: Share = 0
    """How much of the solution the first step reveals. 0 turns hints off."""
    decay: NonNegativeFloat = 0.1
    """After t steps the share is smaller by exp(-`decay` x t x the first model's pass rate on that task)."""


class ClusterSettings(Settings):
    """A Ray cluster of yours for the samplers, rewards and environments. The trainer stays where you start it."""

    address: str | None = None
    """`HOST:PORT` of its head. The first rank's machine must be one of its nodes."""
    samplers: PositiveInt = 1
    """Sampler replicas. The run goes on with fewer while there is no room for all."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Of the samplers. `auto` gives each a GPU if the cluster has any when the run joins it."""
    sampler_cpus: PositiveInt = 1
    """CPUs that each sampler holds, and threads that it uses."""
    wait_seconds: PositiveFloat = 300
    """How long the run waits for a first sampler, for a free CPU, and for a sampler that has gone silent."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        # Ray takes some other addresses, such as `local`, as an order to start a cluster.
        found = re.fullmatch(
            r"(?:[\w-]{1,63}(?:\.[\w-]{1,63})*|\[[\da-fA-F:]+\]):(\d{1,5})", self.address or "", re.ASCII
        )
        if self.address is not None and not (found and 0 < int(found[1]) < 2**16):
            raise ValueError(
                f"rl.cluster.address={self.address} is not HOST:PORT. ernie rl starts no cluster: give the address "
                "that `ray start --head` printed."
            )
        return self


class RLSettings(Settings):
    """`ernie rl` samples `group` responses to each of a step's `train.global_batch` queries."""

    group: int = Field(default=8, ge=2)
    """Responses to each query, whose rewards are compared."""
    max_tokens: PositiveInt = 256
    """The most tokens that the model writes in a response. With its prompt, it must also fit in `train.seq_len`."""
    temperature: PositiveFloat = 1.0
    """Of sampling, of validation, and of all log-probabilities in the objective."""
    reward: str = "match"
    """`match`, `exact`, or your own `function(response, task)`, as `module:function` or `file.py:function`."""
    environment: str | None = None
    """`calculator`, or your own `function(turn, task)`, which answers each turn that ends with `turn_end`."""
    turn_end: str = Field(default=CLOSE, min_length=1)
    """The text with which the model calls the environment."""
    turns: PositiveInt = 8
    """The most turns that the model takes."""
    updates: PositiveInt = 1
    """Optimizer updates in a step, each on its own share of the queries."""
    clip: tuple[Share, NonNegativeFloat] = (3e-4, 4e-4)
    """How far a response's ratio may fall and rise. It matters only with several `updates`."""
    mismatch: tuple[NonNegativeFloat, PositiveFloat] = (0.5, 5.0)
    """MISC: a token counts only while its probability in the trainer, over that in the sampler, is in this range."""
    wpsm: WpsmSettings = WpsmSettings()
    hints: HintSettings = HintSettings()
    replay: bool = True
    """Whether the trainer uses the experts that the sampler chose."""
    in_flight: PositiveInt = 1
    """How many steps' rollouts are sampled at once. 1 is synchronous RL."""
    buffer: Literal["u-rb", "april"] = "u-rb"
    """`u-rb` trains on the queries in their order. `april` takes those that end first, which favours short ones."""
    valid_samples: PositiveInt = 4
    """Responses to each validation task."""
    samplers: tuple[Annotated[str, Field(pattern=r"^(cpu|cuda:\d+)$")], ...] = ()
    """A device for each sampler replica, such as `[cuda:6, cuda:7]`. By default one shares the first rank's."""
    max_batch: PositiveInt = 256
    """Responses that a replica writes at once."""
    cache_tokens: PositiveInt | None = None
    """Positions in a replica's KV cache. By default, `max_batch` x `train.seq_len`, or what fits."""
    workers: PositiveInt = 2
    """Processes for your own reward and environment."""
    timeout_seconds: float = Field(default=30, gt=0, le=86_400)
    """The time that one call of your own reward or environment may take."""
    max_failures: NonNegativeInt = 8
    """Calls in a step that may raise or time out before the run stops. Their responses are left out."""
    cluster: ClusterSettings = ClusterSettings()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.samplers and self.cluster.address:
            raise ValueError("rl.samplers names devices of this machine. On a cluster, set rl.cluster.samplers.")
        if not self.mismatch[0] < 1 < self.mismatch[1]:
            raise ValueError(f"rl.mismatch={list(self.mismatch)} must lie on both sides of 1, as [0.5, 5] does.")
        if self.environment == "calculator" and self.turn_end != CLOSE:
            raise ValueError(f"rl.turn_end is set, but the calculator answers only {CLOSE}. Remove it.")
        return self


class SftSettings(Settings):
    """Without `model.init_from`, `ernie rl` first trains a model on the tasks' solutions, in RUN/sft."""

    data: SourceSettings | None = None
    """Its tasks or chats. By default, those of `data.train`."""
    steps: PositiveInt = 1000
    """As in `train`."""
    global_batch: PositiveInt = 8
    """As in `train`."""
    lr: PositiveFloat = 1e-3
    """As in `optimizer`."""
    weight_decay: NonNegativeFloat = 0.1
    """As in `optimizer`."""
    warmup_steps: NonNegativeInt = 100
    """As in `schedule`. Then the rate decays to 0 by a cosine."""


class RLConfig(Config):
    rl: RLSettings = RLSettings()
    sft: SftSettings = SftSettings()

    @model_validator(mode="after")
    def _check_rl(self) -> Self:
        train, data = self.train, self.data
        unused: dict[str, Any] = {"stages": self.stages, "elastic.enabled": self.elastic.enabled}
        unused |= {f"train.{key}": getattr(train, key) for key in ("tokens", "ramp", "mixture")}
        unused["a weight in data.train"] = data.train[0].weight
        if key := next((key for key, value in unused.items() if value), None):
            raise ValueError(f"{key} has no meaning in ernie rl. Remove it.")
        if self.rl.updates > train.global_batch:
            raise ValueError(
                f"rl.updates={self.rl.updates} is more than the train.global_batch={train.global_batch} queries that "
                "they share. Lower it."
            )
        if self.rl.cache_tokens and self.rl.cache_tokens < train.seq_len:
            raise ValueError(
                f"rl.cache_tokens={self.rl.cache_tokens} cannot hold a sequence of train.seq_len={train.seq_len}. "
                "Raise it."
            )
        if train.seq_len * train.micro_batch > MAX_MICRO_BATCH_TOKENS:
            raise ValueError(f"train.seq_len x train.micro_batch is over {MAX_MICRO_BATCH_TOKENS:,}. Lower one.")
        return self
