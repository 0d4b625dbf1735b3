"""Before RL: the model to start from, which may first have to be trained, and the launch on tasks."""

import json
from contextlib import ExitStack
from pathlib import Path

from megatron_ernie.data.settings import SourceSettings
from megatron_ernie.files import write_atomically, writing
from megatron_ernie.parallel.world import World
from megatron_ernie.rl import arithmetic
from megatron_ernie.rl.settings import RLConfig
from megatron_ernie.rl.tasks import Tasks
from megatron_ernie.training import run
from megatron_ernie.training.folder import RunFolder
from megatron_ernie.training.launch import origin
from megatron_ernie.training.launch.launch import Launch, claim_folder
from megatron_ernie.training.launch.plan import make_plan
from megatron_ernie.training.progress import Display
from megatron_ernie.training.settings import Config

SFT = "sft"
"""In the run folder, the run that trains the first model."""


def open_launch(config: RLConfig, tasks: Tasks, world: World, display: Display, resources: ExitStack) -> Launch:
    """As `ernie train` begins, but with tasks in place of streams, and the tokenizers of the model it starts from."""
    plan = make_plan(config, world, display, default_source=config.run.dir / SFT)
    assert plan.source
    checkpoint, folder, tokenizers = claim_folder(plan, resources), plan.folder, plan.source.tokenizers
    with world.together():
        if world.leads and not folder.started:
            folder.keep(folder.tokenizer("text"), tokenizers.text.save)
            for kind, tokenizer in tokenizers.media().items():
                folder.keep(folder.tokenizer(kind), tokenizer.save)
    plan = plan.with_tokenizers(tokenizers)
    world.agree({"the content of data.train": tasks.fingerprint}, "Give all nodes the same files.")
    steps, queries = plan.recipe.total_steps, config.train.global_batch
    about_tasks = (
        f"{steps:,} steps of {queries:,} queries x {config.rl.group} responses, or "
        f"{steps * queries / len(tasks.train):,.2f} epochs of {len(tasks.train):,} tasks"
    )
    return Launch(plan, checkpoint, tokenizers, tasks.fingerprint, [about_tasks])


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
        run.train_on_corpus(_sft_config(config), world, display)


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
