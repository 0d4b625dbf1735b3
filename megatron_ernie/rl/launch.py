"""Before RL: the model to start from, which may first have to be trained, and the launch on tasks."""

import json
from contextlib import ExitStack
from pathlib import Path

from megatron_ernie.checkpoint.stored import StoredModel, open_model
from megatron_ernie.data.settings import SourceSettings
from megatron_ernie.files import write_atomically, writing
from megatron_ernie.parallel.world import World
from megatron_ernie.rl import arithmetic
from megatron_ernie.rl.settings import RLConfig
from megatron_ernie.rl.tasks import Tasks
from megatron_ernie.training import run
from megatron_ernie.training.folder import RunFolder
from megatron_ernie.training.launch import origin
from megatron_ernie.training.launch.launch import Launch
from megatron_ernie.training.progress import Display
from megatron_ernie.training.settings import Config

SFT = "sft"
"""In the run folder, the run that trains the first model."""


def train_first_model(config: RLConfig, tasks: Tasks, world: World, display: Display) -> None:
    """If the run has nothing to start from. Like any run, it resumes."""
    folder = RunFolder(config.run.dir)
    with world.together():
        needed = not (config.model.init_from or origin.find_checkpoint(config, folder))
        if needed and world.leads:
            with folder.claim(config), writing(folder.path):
                _write_synthetic(config, tasks)
    if world.share(needed):
        display.say(f"model.init_from names no model, so SFT comes first, in {folder.path / SFT}")
        run.run_to_end(lambda resources: Launch(_sft_config(config), world, display, resources), run.Run)


def _sft_sources(config: RLConfig) -> tuple[SourceSettings, ...]:
    return (config.sft.data,) if config.sft.data else config.data.train


def _synthetic_file(config: RLConfig) -> Path:
    return config.run.dir / "synthetic-arithmetic.jsonl"


def _write_synthetic(config: RLConfig, tasks: Tasks) -> None:
    if any(source.path == arithmetic.NAME for source in _sft_sources(config)):
        write_atomically(_synthetic_file(config), "".join(f"{json.dumps(each)}\n" for each in tasks.synthetic()))


def _sft_config(config: RLConfig) -> Config:
    sft, file = config.sft, {"path": str(_synthetic_file(config))}
    sources = [each.model_copy(update=file) if each.path == arithmetic.NAME else each for each in _sft_sources(config)]
    changes = {
        "run": {"dir": config.run.dir / SFT},
        "data": {"train": tuple(sources), "valid": (), "valid_fraction": 0.0},
        "train": {"steps": sft.steps, "global_batch": sft.global_batch, "stop_at": None, "skip_steps": ()},
        "schedule": {"kind": "cosine", "warmup_steps": sft.warmup_steps, "final_lr_fraction": 0.0},
        "optimizer": {"lr": sft.lr, "weight_decay": sft.weight_decay},
    }
    sections = {name: getattr(config, name) for name in Config.model_fields}
    return Config(**sections | {name: sections[name].model_copy(update=keys) for name, keys in changes.items()})


class RLLaunch(Launch):
    """It has tasks in place of streams, and the tokenizers of the model that it starts from."""

    config: RLConfig
    source: StoredModel

    def __init__(self, config: RLConfig, tasks: Tasks, world: World, display: Display, resources: ExitStack) -> None:
        self.tasks, self.fingerprint = tasks, tasks.fingerprint
        super().__init__(config, world, display, resources)

    def _find_source(self, config: Config) -> StoredModel:
        return super()._find_source(config) or open_model(self.folder.path / SFT)

    def _open(self, resources: ExitStack) -> None:
        self._claim_folder(resources)
        source, folder = self.source.tokenizers, self.folder
        with self.world.together():
            if self.world.leads and not folder.started:
                folder.keep(folder.tokenizer("text"), source.text.save)
                for kind, tokenizer in source.media().items():
                    folder.keep(folder.tokenizer(kind), tokenizer.save)
        self._adopt(source)
        self.world.agree({"the content of data.train": self.fingerprint}, "Give all nodes the same files.")
        self._find_start()

    def _describe_data(self) -> None:
        train, settings, tasks = self.config.train, self.config.rl, self.tasks
        epochs = self.recipe.total_steps * train.global_batch / len(tasks.train)
        self.display.say(
            f"{self.recipe.total_steps:,} steps of {train.global_batch:,} queries x {settings.group} responses, or "
            f"{epochs:,.2f} epochs of {len(tasks.train):,} tasks"
        )
