"""How a job is spread over its ranks."""

import math

from pydantic import NonNegativeInt, PositiveInt

from megatron_ernie.settings import Settings

TIMEOUT_MINUTES = 10


class ParallelSettings(Settings):
    """The layout. Data parallelism, with ZeRO-1, takes the ranks that remain. No layout changes the result."""

    tp: PositiveInt = 1
    """Tensor parallelism, always with sequence parallelism."""
    pp: PositiveInt = 1
    """Pipeline parallelism."""
    vp: PositiveInt = 1
    """Virtual stages on each pipeline rank."""
    cp: PositiveInt = 1
    """Context parallelism."""
    ep: PositiveInt = 1
    """Expert parallelism, over the ranks of one pipeline stage."""
    stage_layers: tuple[NonNegativeInt, ...] | None = None
    """The number of layers in each of the pp x vp stages. By default they are spread evenly."""
    ranks_per_node: PositiveInt | None = None
    """Ranks that share fast links. A token crosses to each such node once. By default, torchrun's ranks per node."""

    @property
    def least_ranks(self) -> int:
        """The layout runs on any multiple of it."""
        return math.lcm(self.tp * self.cp, self.ep) * self.pp

    def layers_by_stage(self, layers: int) -> list[range]:
        """The layers of each stage. Stage s runs on pipeline rank s % pp."""
        stages = self.pp * self.vp
        # The last stage also has the loss, so it is never among those with a layer more.
        counts = self.stage_layers or [layers // stages + (stage < layers % stages) for stage in range(stages)]
        return [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(stages)]
