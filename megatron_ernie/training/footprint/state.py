"""What each pipeline rank holds and sends for its weights, from the shardings of the real model."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from megatron_ernie.model.backbone import Backbone
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.parallel.sharding import Placement
from megatron_ernie.parallel.world import World
from megatron_ernie.parallel.zero import ALIGNMENT, round_up
from megatron_ernie.training.footprint.parts import Setup
from megatron_ernie.training.selection import freeze

LEAST_BYTES = 4
"""Of a parameter, over all ranks and on any layout: its master weight."""


class Kind(NamedTuple):
    """What the weights of one bucket have in common."""

    unit: str
    group: str
    parts: int
    """Into how many the ranks of a stage divide it. The others hold copies."""
    width: int
    trained: bool


@dataclass
class State:
    """Bytes, of one rank."""

    held: float = 0
    """Weights, gradients and AdamW's state."""
    streamed: float = 0
    """What each micro-batch reads and writes of them."""
    sent: Counter[str] = field(default_factory=Counter)
    copies: dict[str, int] = field(default_factory=dict)
    """The size of each group in `sent`."""


class Weights:
    """The model is built on the meta device, in one stage, on the fewest ranks that have the TP and EP of `setup`."""

    def __init__(self, setup: Setup, frozen: tuple[str, ...], rank: int = 0) -> None:
        self.settings, self.fp8 = setup.model, setup.precision == "fp8"
        layout = ParallelSettings(tp=setup.layout.tp, ep=setup.layout.ep, ranks_per_node=1)
        ranks = math.lcm(layout.tp, layout.ep)
        mesh = Mesh(layout, World(rank % ranks, ranks), torch.device("meta"), setup.model.kv_heads)
        dtype = torch.float32 if setup.precision == "fp32" else torch.bfloat16
        model = Backbone(setup.model, setup.vocab_size, Placement(mesh, dtype))
        freeze(model, frozen)
        self.elements = Counter[tuple[int, Kind]]()
        """By the layer that they go with, which is -1 for the inputs and `layers` for the heads."""
        self.routed = Counter[int]()
        for unit, weights in model.units().items():
            for name, weight in weights.items():
                copies, layer = weight.sharding.copies, self._layer_of(name)
                kind = Kind(unit, copies.name, ranks // copies.size, weight.itemsize, weight.requires_grad)
                self.elements[layer, kind] += round_up(weight.numel(), ALIGNMENT)
                self.routed[layer] += weight.numel() * (".experts." in name)

    def states(self, layout: ParallelSettings, ranks: int) -> list[State]:
        """For each pipeline rank."""
        model, states = self.settings, [State() for _ in range(layout.pp)]
        home = {
            layer: n % layout.pp for n, layers in enumerate(layout.layers_by_stage(model.layers)) for layer in layers
        }
        home |= {-1: 0, model.layers: layout.pp - 1}
        at_both_ends = layout.pp > 1 and (model.tie_embeddings or model.mtp_depth > 0)
        buckets = Counter[tuple[int, Kind]]()
        for (layer, kind), elements in self.elements.items():
            buckets[home[layer], kind] += elements
        for (index, kind), elements in buckets.items():
            copies = ranks // layout.pp // kind.parts
            if kind.unit == "embedding" and at_both_ends:
                for state in (states[0], states[-1]):
                    _add_bucket(state, kind._replace(group="end copies"), elements, 2 * copies)
            else:
                _add_bucket(states[index], kind, elements, copies)
        for layer, elements in self.routed.items() if self.fp8 else ():
            states[home[layer]].held += 2 * elements  # In FP8, as they are and transposed.
        return states

    def _layer_of(self, name: str) -> int:
        top, _, rest = name.partition(".")
        if top in ("layers", "code_heads"):
            number = int(rest.partition(".")[0])
            return number if top == "layers" else number + self.settings.layers - self.settings.audio_levels
        return -1 if top in ("embedding", "inputs") else self.settings.layers


def _add_bucket(state: State, kind: Kind, elements: int, copies: int) -> None:
    share = round_up(elements, ALIGNMENT * copies) // copies
    state.held += share * (copies * (kind.width + 4 * kind.trained) + 4 * (kind.width < 4) + 8 * kind.trained)
    state.streamed += elements * (2 * kind.width + 8 * kind.trained)
    state.sent[kind.group] += share * (copies - 1) * (4 + kind.width) * kind.trained
    state.copies[kind.group] = copies
