"""The config of `ernie train`, and its sections that belong to the trainer."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from megatron_ernie.checkpoint.settings import CheckpointSettings
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.memory.settings import MemorySettings
from megatron_ernie.model.refiner_settings import RefinerSettings
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.parallel.settings import TIMEOUT_MINUTES, ParallelSettings
from megatron_ernie.sequence.shapes import AudioShape, VisionShape
from megatron_ernie.settings import Settings, UserPath, as_list
from megatron_ernie.tokenizers.service.settings import ServeSettings, ServicesSettings
from megatron_ernie.tokenizers.settings import TokenizerSettings

MAX_MICRO_BATCH_TOKENS = 2**20
"""A micro-batch is joined into one sequence, and a mask's tile lists grow with the square of its length."""

Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class RunSettings(Settings):
    """Where a run lives."""

    dir: UserPath
    """The run folder, on storage that all nodes share. If it holds this run already, the run resumes."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides the initial weights and the order of the data."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes the GPU if the machine has one."""
    timeout_minutes: PositiveFloat = TIMEOUT_MINUTES
    """How long a rank may be frozen or cut off, or keep others waiting in a step, before the job ends and names it."""
    resume_from: UserPath | None = None
    """Another run, or one of its checkpoints, to fork: its weights, optimizer state, step and tokenizers."""


class ModelSection(ModelSettings):
    """The backbone. Its vocabulary is the tokenizer's."""

    init_from: UserPath | None = None
    """A run, checkpoint, export or import whose weights, architecture and tokenizers to start from."""
    vision: VisionShape | None = Field(default=None, exclude=True)
    audio: AudioShape | None = Field(default=None, exclude=True)


class TrainSettings(Settings):
    """The length of the run and the size of a step. Batches count sequences."""

    steps: PositiveInt | None = None
    """Optimizer steps in all. Give this, `tokens` or `stages`."""
    tokens: PositiveInt | None = None
    """Tokens in all, rounded up to whole steps."""
    stop_at: PositiveInt | None = None
    """Save and exit after this step. The schedule is not changed."""
    stop_after_minutes: PositiveFloat | None = None
    """Save and exit after the first step that ends this long after the launch."""
    skip_steps: tuple[tuple[PositiveInt, PositiveInt], ...] = ()
    """Steps whose data to pass over without training, as numbers or as [first, last]: `[950, [1200, 1210]]`."""
    max_skipped: NonNegativeInt = 4
    """Steps in a row that may be skipped because the loss or the gradient is not finite. One more stops the run."""
    seq_len: PositiveInt = 2048
    """Positions in a packed sequence."""
    global_batch: PositiveInt = 8
    """Sequences in a step, over all ranks. It need not divide by anything."""
    ramp: tuple[PositiveInt, PositiveInt] | None = None
    """[sequences, steps]: the batch begins with that many sequences, and grows to `global_batch` in that many steps."""
    micro_batch: PositiveInt = 1
    """Sequences in one pass through the model. It changes speed and memory, not the result."""
    mixture: dict[str, NonNegativeFloat] | None = None
    """Shares of the positions by class, such as `{text: 2, image>text: 1, text>image: 3}`, or by entry of the data."""
    precision: Literal["auto", "fp32", "bf16", "fp8"] = "auto"
    """`auto` is bf16 where that is fast, else fp32. `fp8` is bf16 with FP8 routed experts, emulated on a CPU."""
    bias_speed: NonNegativeFloat = 1e-3
    """How far a router's bias moves each step. The paper's long runs use 1e-4; short ones need 1e-3 to 1e-2."""
    mtp_weight: NonNegativeFloat = 0.3
    """The weight of the multi-token prediction loss, which is a mean over the depths."""
    vision_switches: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] | None = None
    """For each later vision tokenizer, the steps [after, by] in which it takes over. By default, all by mid-run."""
    freeze: tuple[str, ...] = ()
    """Patterns, such as `layers.*.mlp.experts.*`, of the weights and router biases that do not change."""
    valid_every: PositiveInt = 500
    """Steps between validations. The last step is validated too."""
    valid_sequences: PositiveInt | None = 256
    """The most sequences to validate on. Null takes all."""

    _as_lists = field_validator("freeze", mode="before")(as_list)

    @field_validator("skip_steps", mode="before")
    @classmethod
    def _as_ranges(cls, value: Any) -> Any:
        return [entry if isinstance(entry, list | tuple) else (entry, entry) for entry in as_list(value)]

    def skips(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.skip_steps)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if backward := next(([first, last] for first, last in self.skip_steps if first > last), None):
            raise ValueError(f"{backward} in train.skip_steps ends before it begins. Swap the two.")
        steps = [step for switch in self.vision_switches or () for step in switch]
        if steps != sorted(steps):
            raise ValueError(f"the steps in train.vision_switches must not decrease, and are {steps}.")
        return self


class OptimizerSettings(Settings):
    """AdamW on fp32 master weights."""

    lr: PositiveFloat = 1e-3
    """The peak learning rate."""
    lr_factors: dict[str, PositiveFloat] = Field(default={})
    """Factors on `lr` by pattern of a weight's name, such as `{embedding: 0.1}`. The first match counts."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """The decay rates of the two moments."""
    eps: PositiveFloat = 1e-8
    """Added to the root of the second moment."""
    weight_decay: NonNegativeFloat = 0.1
    """Applies to matrices, not to the gains of norms."""
    clip: PositiveFloat | None = 1.0
    """The largest gradient norm. Null turns clipping off."""


class ScheduleSettings(Settings):
    """The learning rate over the run."""

    kind: Literal["wsd", "cosine"] = "wsd"
    """After the warm-up, `wsd` holds the peak and then decays linearly; `cosine` decays all the way."""
    warmup_steps: NonNegativeInt = 100
    """Steps of linear rise."""
    decay_fraction: Share = 0.2
    """For `wsd`, the last part of the run over which the rate decays."""
    final_lr_fraction: Share = 0.1
    """The last step's rate, as a share of the peak."""


class StageSettings(Settings):
    """A list of stages, in place of `train.steps`. What one does not set is as in the stage before, or in `train`."""

    steps: PositiveInt | None = None
    """The stage's length. Give this or `tokens`."""
    tokens: PositiveInt | None = None
    """Rounded up to whole steps."""
    seq_len: PositiveInt | None = None
    """As in `train`."""
    global_batch: PositiveInt | None = None
    """As in `train`."""
    ramp: tuple[PositiveInt, PositiveInt] | None = None
    """As in `train`, for this stage alone."""
    micro_batch: PositiveInt | None = None
    """As in `train`."""
    bias_speed: NonNegativeFloat | None = None
    """As in `train`."""
    mtp_weight: NonNegativeFloat | None = None
    """As in `train`."""
    lr: PositiveFloat | None = None
    """As in `optimizer`."""
    schedule: ScheduleSettings | None = None
    """A new schedule, with the keys of `schedule`. It runs until a later stage names another."""
    mixture: dict[str, NonNegativeFloat] | None = None
    """As in `train`."""
    parallel: ParallelSettings | None = None
    """A new layout, with the keys of `parallel`. The run stops before it, to be started again on fitting ranks."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.steps or self.tokens):
            raise ValueError("a stage needs a length. Set either its steps or its tokens.")
        if self.steps and self.tokens:
            raise ValueError("its steps and its tokens are both set. Remove one, or override it with null.")
        return self


class BalanceSettings(Settings):
    """Each modality's loss is weighted by the mean of all modalities' running losses over its own."""

    decay: Beta = 0.98
    """How much of a running loss each step keeps."""
    bound: float = Field(default=4, ge=1)
    """Weights stay between 1 / `bound` and `bound`. 1 turns the balance off."""


class ElasticSettings(Settings):
    """Elastic training: some steps train only a part of the model, so that such parts work when they are cut out."""

    enabled: bool = False
    """Whether any step does."""
    depth_chance: Share = 0.25
    """The share of steps that run fewer layers."""
    least_depth: float = Field(default=0.5, gt=0, le=1)
    """The least share of the layers that such a step runs."""
    width_chance: Share = 0.2
    """The share of steps that route among only some experts."""
    width: float = Field(default=0.5, gt=0, le=1)
    """The share of each layer's experts that such a step keeps, drawn at random."""
    sparsity_chance: Share = 0.2
    """The share of steps whose top-k is drawn from 1 to k - 1."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model_fields_set and "enabled" not in self.model_fields_set:
            raise ValueError(f"elastic.{min(self.model_fields_set)} is set, but not elastic.enabled. Set that too.")
        return self


class LoggingSettings(Settings):
    """Records besides metrics.jsonl."""

    tensorboard: bool = True
    """Write the metrics to `tensorboard/` in the run folder."""
    wandb_project: str | None = None
    """Also send the config and the metrics to this Weights & Biases project."""
    profile_steps: tuple[PositiveInt, PositiveInt] | None = None
    """The first and last step to trace into `profile/` in the run folder, for Perfetto."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            raise ValueError(f"logging.profile_steps={list(self.profile_steps)} ends before it begins. Swap the two.")
        return self


class Sections(Settings):
    """A config that need not describe a run's length: enough to train a tokenizer or a refiner."""

    run: RunSettings
    data: DataSettings
    tokenizers: TokenizerSettings = TokenizerSettings()
    model: ModelSection = ModelSection()
    train: TrainSettings
    parallel: ParallelSettings = ParallelSettings()
    memory: MemorySettings = MemorySettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    stages: tuple[StageSettings, ...] = ()
    balance: BalanceSettings = BalanceSettings()
    elastic: ElasticSettings = ElasticSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    logging: LoggingSettings = LoggingSettings()
    refiner: RefinerSettings = RefinerSettings()
    services: ServicesSettings = ServicesSettings()
    serve: ServeSettings = ServeSettings()

    @model_validator(mode="before")
    @classmethod
    def _fill_sections(cls, values: Any) -> Any:
        """A section that is absent or empty is one with no keys, so that a missing key is reported by its full name."""
        if not isinstance(values, dict):
            return values
        if "rl" in values and "rl" not in cls.model_fields:
            raise ValueError("this config has an rl section, so this command cannot use it. Run it with: ernie rl")
        empty = (name for name in cls.model_fields if values.get(name) is None)
        return {**values, **{name: () if name == "stages" else {} for name in empty}}


class Config(Sections):
    @model_validator(mode="after")
    def _check(self) -> Self:
        train = self.train
        lengths = {"train.steps": train.steps, "train.tokens": train.tokens, "stages": self.stages}
        given = [key for key, value in lengths.items() if value]
        if not given:
            raise ValueError("the run has no length. Set train.steps or train.tokens.")
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} are both set. Remove one, or override it with null.")
        seq_len, sequences = train.seq_len, (train.micro_batch, train.global_batch)
        for number, stage in enumerate(self.stages or [None]):
            if stage:
                seq_len = stage.seq_len or seq_len
                sequences = stage.micro_batch or sequences[0], stage.global_batch or sequences[1]
            section = f"stages.{number}" if stage else "train"
            owner, ramp = (section, stage.ramp) if stage and (stage.ramp or number) else ("train", train.ramp)
            if ramp and ramp[0] > sequences[1]:
                raise ValueError(
                    f"{owner}.ramp={list(ramp)} begins above {section}.global_batch={sequences[1]}, to which it should "
                    "grow. A ramp is [sequences, steps]."
                )
            if seq_len * min(sequences) > MAX_MICRO_BATCH_TOKENS:
                raise ValueError(
                    f"{section}.seq_len={seq_len} x {section}.micro_batch={sequences[0]} is more than the limit of "
                    f"{MAX_MICRO_BATCH_TOKENS:,} tokens in a pass. Lower one of them."
                )
        return self
