"""The `memory` section of the config."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from megatron_ernie.settings import Settings

Recompute = Literal["none", "selective", "full"]


class MemorySettings(Settings):
    """How a step spends its memory. Only `fp8_activations` changes the result."""

    fp8_activations: bool = False
    """Store what the blocks save for backward in FP8. Attention's operands and the router's input stay in bf16."""
    recompute: Recompute = "none"
    """What runs again in backward: with `selective` each block's experts or MLP, with `full` the whole block."""
    offload: bool = True
    """When an allocation fails, move just enough saved activations to the host, and go on."""
    budget_gib: PositiveFloat | None = None
    """The most that a rank's tensors may take. On a CPU it simulates a card of that size, which slows the step."""
    expert_rows: PositiveInt | None = None
    """Experts take larger batches of (token, expert) pairs in parts. By default twice the even load, or 4,096."""
    loss_rows: PositiveInt = 32_768
    """The output head takes more rows than this in parts."""
    expandable_segments: bool = True
    """Let CUDA's allocator remap pages, against fragmentation. A choice in `PYTORCH_ALLOC_CONF` comes first."""

    def expert_parts(self, choices: int | None, even_load: int) -> int:
        """In how many parts a rank's experts take `choices` pairs. None is the even load."""
        choices = even_load if choices is None else choices
        return max(1, -(-choices // (self.expert_rows or max(2 * even_load, 4096))))
