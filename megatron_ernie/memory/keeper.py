"""The model's one door to the memory settings: recomputation, FP8 storage and offload."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from operator import call
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from megatron_ernie.memory.compress import Compressor, Restore
from megatron_ernie.memory.offload import Offload
from megatron_ernie.memory.room import GIB, Room
from megatron_ernie.memory.settings import MemorySettings

Compute = Callable[[Tensor], Tensor]


class Keeper:
    """Without a device, or on a CPU without a budget, memory is not watched.

    From a micro-batch's sequences and length, `reserve` gives the most bytes that a block or a head allocates.
    """

    def __init__(
        self,
        settings: MemorySettings,
        device: torch.device | None = None,
        resident: Iterable[Tensor] = (),
        reserve: Callable[[int, int], int] = lambda *_: 0,
    ) -> None:
        budget = None if settings.budget_gib is None else int(settings.budget_gib * GIB)
        self.settings, self.reserve = settings, reserve
        self.room = Room(device, budget, resident) if device and (budget or device.type == "cuda") else None
        self.offload = Offload(self.room) if self.room and settings.offload else None
        self.compressor: Compressor | None = None
        self.noted: list[Tensor] | None = None
        """While a part runs that will run again, the experts that it chooses."""
        self.recalled: list[Tensor] | None = None
        """While it runs again, the same."""

    @property
    def moved_gib(self) -> float:
        """To the host, in the latest step."""
        return self.offload.moved / GIB if self.offload else 0.0

    @contextmanager
    def step(self, sequences: int, length: int) -> Iterator[None]:
        """Around all passes of a step, whose largest micro-batch has that size."""
        with ExitStack() as stack:
            if self.room:
                stack.enter_context(self.room.step())
            if self.offload:
                stack.enter_context(self.offload.step(self.reserve(sequences, length)))
            yield

    def begin(self, due: int) -> None:
        """A forward pass begins, whose backward is action number `due` of the schedule."""
        if self.offload:
            self.offload.due = due

    def expect(self, load: float = 1.0) -> None:
        """A block is about to run, or experts are, with `load` times the rows of even routing."""
        if self.offload and self.recalled is None:
            self.offload.expect(load)

    def block(self, module: nn.Module, compute: Compute, hidden: Tensor) -> Tensor:
        """`compute(hidden)`, which is a whole block with the weights of `module`."""
        self.expect()
        if self.settings.recompute == "full":
            return self._twice(module, compute, hidden)
        if not (self.settings.fp8_activations and torch.is_grad_enabled()):
            return compute(hidden)
        self.compressor = Compressor(self.offload.keep if self.offload else _keep_in_place)
        try:
            with saved_tensors_hooks(self.compressor.pack, call):
                return compute(hidden)
        finally:
            self.compressor = None

    def feed_forward(self, module: nn.Module, compute: Compute, x: Tensor) -> Tensor:
        """`compute(x)`, which is a block's experts or MLP."""
        if self.settings.recompute != "selective":
            return compute(x)
        if self.compressor:
            self.compressor.spare(x)
        return self._twice(module, compute, x)

    def note_choice(self, expert_ids: Tensor) -> None:
        if self.noted is not None:
            self.noted.append(expert_ids)

    def recall_choice(self) -> Tensor | None:
        """While a part runs again, the experts that it chose the first time."""
        return self.recalled.pop() if self.recalled else None

    def exactly(self, compute: Callable[..., Tensor], *inputs: object) -> Tensor:
        """`compute(*inputs)`. Nothing that it saves is stored in FP8."""
        if not self.compressor:
            return compute(*inputs)
        self.compressor.sparing = True
        result = compute(*inputs)
        self.compressor.sparing = False
        return result

    def remade(self, compute: Compute, x: Tensor) -> Tensor:
        """`compute(x)`, which is cheap and saves `x`. Where that is in FP8, backward makes the result again from it."""
        result = compute(x)
        if self.compressor:
            self.compressor.remake(result, compute, x)
        return result

    def widened(self, tensor: Tensor) -> Tensor:
        """`tensor` in fp32. Where others are stored in FP8, both are stored as `tensor` is."""
        wide = tensor.float()
        if self.compressor:
            self.compressor.spare(tensor)
            self.compressor.spare(wide, source=tensor)
        return wide

    def _twice(self, module: nn.Module, compute: Compute, x: Tensor) -> Tensor:
        return _Recompute.apply(self, compute, x, *module.parameters()) if torch.is_grad_enabled() else compute(x)


class _Recompute(torch.autograd.Function):
    """Saves only its input and the routing. Backward runs the whole part again, and then its backward.

    Never stopping early, all ranks repeat the same collectives at the same point. The weights are arguments only so
    that there is a backward pass when the input needs no gradient.
    """

    @staticmethod
    def forward(ctx: Any, keeper: Keeper, compute: Compute, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.keeper, ctx.compute, keeper.noted = keeper, compute, []
        try:
            result = compute(x)
            ctx.save_for_backward(x, *keeper.noted)
        finally:
            keeper.noted = None
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        keeper, (x, *choices) = ctx.keeper, ctx.saved_tensors
        x, keeper.recalled = x.detach().requires_grad_(ctx.needs_input_grad[2]), choices
        keeper.begin(due=-1)
        try:
            with torch.enable_grad():
                result = ctx.compute(x)
        finally:
            keeper.recalled = None
        torch.autograd.backward(result, grad)
        return None, None, x.grad, *[None] * len(ctx.needs_input_grad[3:])


def _keep_in_place(tensor: Tensor) -> Restore:
    data = tensor.data  # An output that held its own graph would never be freed.
    return lambda: data


PLAIN = Keeper(MemorySettings())
