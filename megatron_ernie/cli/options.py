"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated, TypeVar

from typer import Argument, Option

from megatron_ernie.config import read_config
from megatron_ernie.settings import Settings
from megatron_ernie.training.folder import RunFolder

S = TypeVar("S", bound=Settings)

ConfigFile = Annotated[Path, Argument(metavar="CONFIG", help="A YAML file, such as one of `ernie example`.")]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Settings that replace the file's, such as train.steps=100."),
]
ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A run folder, a checkpoint, an export or an import.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="auto: the GPU, if there is one.")]
Precision = Annotated[str, Option(metavar="auto|fp32|bf16|fp8", help="auto: fp32 on a CPU, else bf16.")]
Tp = Annotated[int, Option(metavar="N", help="Tensor parallelism, under torchrun.")]
Layers = Annotated[int | None, Option(metavar="N", help="Keep only this many layers.")]
Experts = Annotated[int | None, Option(metavar="N", help="Keep only each layer's N most used experts.")]
ExpertsPerToken = Annotated[int | None, Option(metavar="N", help="Route each token to only this many experts.")]
Ep = Annotated[int, Option(metavar="N", help="Expert parallelism, under torchrun.")]


def read_run_config(kind: type[S], config: Path, overrides: Overrides) -> S:
    """A run's own config speaks of the folder that it lies in, also after that was moved or copied."""
    folder = RunFolder(config.parent)
    home = [f"run.dir={folder.path.absolute()}"] if config == folder.config and folder.record.exists() else []
    return read_config(kind, config, [*home, *(overrides or ())])
