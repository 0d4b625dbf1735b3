"""Cards and networks, and how long a step is likely to take on them."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from megatron_ernie.errors import UserError
from megatron_ernie.memory.room import GIB
from megatron_ernie.parallel.device import PEAK_TFLOPS
from megatron_ernie.training.footprint.parts import ACROSS, WITHIN
from megatron_ernie.training.footprint.step import Step

PRODUCT_SHARE = 0.5
"""Of the card's bf16 peak, for all products and the kernels between them."""
FP8_SHARE = 0.6
"""The same where the routed experts are in FP8."""
FP32_SHARE = 0.05
LINK_SHARE = 0.7
LAYER_SECONDS = 0.001
"""For each layer and micro-batch: launches, latencies and the host's sync."""
RESERVED_GIB = 1.5, 5
"""Of a card's memory, alone and among others: for CUDA, NCCL's buffers and partly used pages."""

AXIS = {"tp": "tp", "pp": "pp", "cp": "cp", ACROSS: "ep", WITHIN: "ep"}
"""By the name of a group. All others hold copies of weights, and count as dp."""


class Card(NamedTuple):
    memory_gib: float
    memory_rate: float
    """GB/s."""
    link_rate: float
    """GB/s each way, to the other cards of its node."""
    capability: int


CARDS = {
    "H100": Card(79.2, 3350, 450, 90),
    "H200": Card(139.8, 4800, 450, 90),
    "H800": Card(79.2, 3350, 200, 90),
    "A100": Card(79.2, 2039, 300, 80),
    "B200": Card(178.4, 8000, 900, 100),
    "L40S": Card(44.4, 864, 32, 89),
    "RTX 4090": Card(23.5, 1008, 32, 89),
}


class Timing(NamedTuple):
    seconds: float
    idle: float
    """The share of the step in which the mean pipeline rank waits for the others."""
    sent: dict[str, float]
    """By axis, the most bytes that a rank sends."""


@dataclass(frozen=True)
class Cluster:
    gpus: int
    card: str
    gpus_per_node: int
    network_gbit: float
    """For each GPU, each way."""
    memory_gib: float

    @property
    def usable(self) -> float:
        """The bytes of a card that tensors can have."""
        return max(0, self.memory_gib - RESERVED_GIB[self.gpus > 1]) * GIB

    def time(self, step: Step) -> Timing:
        layout, sent = step.layout, Counter[str]()
        ranks = [self._busy(step, index) for index in range(layout.pp)]
        for _, _, by_axis in ranks:
            sent |= by_axis
        passes = step.micro_batches * layout.vp
        slots = max(passes + layout.pp - 1, layout.vp * layout.pp + step.micro_batches - 1)
        busy = [seconds for seconds, _, _ in ranks]
        pipeline = max(busy) * slots / passes
        return Timing(pipeline + max(after for _, after, _ in ranks), 1 - fmean(busy) / pipeline, dict(sent))

    def assumptions(self, precision: str) -> str:
        card = CARDS[self.card]
        return (
            f"Step times are estimates, and none has been compared with a GPU. They assume products at "
            f"{_product_share(precision):.0%} of {PEAK_TFLOPS[self.card]} TFLOP/s; weights and gradients moving at "
            f"{card.memory_rate:,} GB/s once a micro-batch; {LAYER_SECONDS * 1e3:g} ms more for each layer and "
            f"micro-batch; {LINK_SHARE:.0%} of {card.link_rate} GB/s inside a node of {self.gpus_per_node} and of "
            f"{self.network_gbit:g} Gbit/s for each GPU between nodes; and no overlap of transfers with compute. "
            f"Memory and bytes assume uniformly random routing, and one causal document in each sequence. "
            f"{RESERVED_GIB[self.gpus > 1]:g} GiB of each card are left for CUDA and NCCL."
        )

    def _busy(self, step: Step, index: int) -> tuple[float, float, Counter[str]]:
        """A pipeline rank's seconds in its passes and in ZeRO's transfers, and its bytes by axis."""
        (_, dense, sparse, last), state = step.contents(index), step.states[index]
        layers = dense + sparse + last * step.setup.model.mtp_depth
        seconds = step.flops(index) / (PEAK_TFLOPS[self.card] * 1e12 * _product_share(step.setup.precision))
        overhead = state.streamed / (CARDS[self.card].memory_rate * 1e9) + LAYER_SECONDS * layers
        seconds, after, by_axis = seconds + step.micro_batches * overhead, 0.0, Counter[str]()
        for name, size in step.sent(index).items():
            by_axis[AXIS.get(name, "dp")] += round(size)
            if name in AXIS:
                seconds += size / self._rate(step, name, 1)
            else:
                after += size / self._rate(step, name, state.copies.get(name, 1))
        return seconds, after, by_axis

    def _rate(self, step: Step, group: str, copies: int) -> float:
        """Bytes a second."""
        layout, link = step.layout, CARDS[self.card].link_rate * 1e9
        spans = {"tp": layout.tp, "cp": layout.tp * layout.cp, WITHIN: 1, "pp": self.gpus, ACROSS: layout.ep}
        span = spans.get(group, self.gpus // layout.pp)
        if self.gpus <= self.gpus_per_node or self.gpus_per_node % span == 0:
            return LINK_SHARE * link
        # A ring uses the network cards of all its members in a node.
        return LINK_SHARE * min(link, self.network_gbit * 1e9 / 8 * max(1, copies * self.gpus_per_node / span))


def find_card(name: str) -> str:
    """Its key in `CARDS`, whatever the case and the spaces."""
    by_spelling = {card.replace(" ", ""): card for card in CARDS}
    if (card := by_spelling.get(name.upper().replace(" ", ""))) is None:
        raise UserError(f"--card {name} is not known. Give the nearest of {', '.join(by_spelling)}, and --memory-gib.")
    return card


def _product_share(precision: str) -> float:
    return {"fp32": FP32_SHARE, "fp8": FP8_SHARE}.get(precision, PRODUCT_SHARE)
