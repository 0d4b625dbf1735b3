"""The part of an elastic model that runs."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Subnet:
    """None leaves that dimension whole."""

    layers: int | None = None
    """How many run. `ModelSettings.kept_layers` says which."""
    experts: Tensor | None = None
    """bool [MoE layers, experts], on the model's device: those that the routers may choose."""
    experts_per_token: int | None = None


WHOLE = Subnet()
