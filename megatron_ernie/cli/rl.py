"""`ernie rl`."""

from megatron_ernie.cli.log import tolerate_lost_output
from megatron_ernie.cli.options import ConfigFile, Overrides, read_run_config
from megatron_ernie.memory.allocator import use_expandable_segments
from megatron_ernie.rl.settings import RLConfig


def rl(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model on the rewards of its own answers. If none is named, SFT comes first. The same command resumes.

    On several ranks: torchrun --nproc-per-node N -m megatron_ernie rl CONFIG
    """
    settings = read_run_config(RLConfig, config, overrides)
    tolerate_lost_output()
    if settings.memory.expandable_segments:
        use_expandable_segments()
    from megatron_ernie.rl import run

    run.train(settings)
