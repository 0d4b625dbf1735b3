"""`ernie data prepare`."""

from megatron_ernie.cli.log import tolerate_lost_output
from megatron_ernie.cli.options import ConfigFile, Overrides
from megatron_ernie.config import read_config
from megatron_ernie.data.curation.settings import PrepareConfig
from megatron_ernie.stopping import catch_stop_signals
from megatron_ernie.training.progress import Display


def prepare(config: ConfigFile, overrides: Overrides = None) -> None:
    """Clean data, and tokenize it to shards. It filters, deduplicates and decontaminates. The same command resumes.

    On several nodes: torchrun --nnodes N ... -m megatron_ernie data prepare CONFIG
    """
    settings = read_config(PrepareConfig, config, overrides or ())
    tolerate_lost_output()
    from megatron_ernie.data.curation import run
    from megatron_ernie.parallel.world import join_world

    with join_world() as world, Display(silent=not world.leads) as display, catch_stop_signals(interrupts=True) as stop:
        try:
            run.prepare(settings, world, display)
        except KeyboardInterrupt:
            display.say(f"Stopped by {stop.reason}. The same command goes on from the chunks that are done.")
