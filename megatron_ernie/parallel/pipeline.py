"""The executor of a pipeline schedule."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from megatron_ernie.parallel.group import Group, Pending
from megatron_ernie.parallel.schedule import Action, Compute, Exchange


class Stages(Protocol):
    """The work that a pipeline runs."""

    def buffer(self, micro_batch: int) -> Tensor:
        """An empty tensor like those that pass between stages."""

    def forward(self, stage: int, micro_batch: int, hidden: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """The next stage's input, if there is a next stage, and a scalar to minimise, if this stage has one."""

    def after_backward(self, stage: int, micro_batch: int) -> None: ...


class Pipeline:
    """Runs this rank's actions. Transfers proceed in the background; a pass waits only for its own input."""

    def __init__(self, group: Group, work: Stages) -> None:
        self.group, self.work = group, work
        self.inbox: dict[Compute, Tensor] = {}
        self.outbox: dict[Compute, Tensor] = {}
        self.in_flight: deque[tuple[Exchange, Pending[None]]] = deque()
        self.graphs: dict[tuple[int, int], tuple[Tensor | None, Tensor | None, Tensor | None]] = {}

    def run(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if isinstance(action, Exchange):
                self._post(action)
            elif action.backward:
                self._backward(action)
            else:
                self._forward(action)
        for _, wait in self.in_flight:
            wait()

    def _forward(self, action: Compute) -> None:
        hidden = self._receive(action)
        if hidden is not None:
            hidden.requires_grad_(torch.is_grad_enabled())
        output, loss = self.work.forward(action.stage, action.micro_batch, hidden)
        if output is not None:
            self.outbox[action._replace(stage=action.stage + 1)] = output.detach()
        if torch.is_grad_enabled():
            self.graphs[action.stage, action.micro_batch] = hidden, output, loss

    def _backward(self, action: Compute) -> None:
        hidden, output, loss = self.graphs.pop((action.stage, action.micro_batch))
        results = (output, self._receive(action)), (loss, None)
        if roots := [(root, grad) for root, grad in results if root is not None and root.requires_grad]:
            tensors, grads = zip(*roots, strict=True)
            torch.autograd.backward(tensors, grads)
        if hidden is not None:
            assert hidden.grad is not None
            self.outbox[action._replace(stage=action.stage - 1)] = hidden.grad
        self.work.after_backward(action.stage, action.micro_batch)

    def _post(self, exchange: Exchange) -> None:
        ranks = self.group.size
        sends = [(self.outbox.pop(user).contiguous(), user.stage % ranks) for user in exchange.sends]
        receives = []
        for user in exchange.receives:
            self.inbox[user] = self.work.buffer(user.micro_batch)
            receives.append((self.inbox[user], (user.stage + (1 if user.backward else -1)) % ranks))
        self.in_flight.append((exchange, self.group.send_receive(sends, receives)))

    def _receive(self, action: Compute) -> Tensor | None:
        # Earlier exchanges are waited for on the way, which frees what they sent.
        while any(action in exchange.receives for exchange, _ in self.in_flight):
            self.in_flight.popleft()[1]()
        return self.inbox.pop(action, None)
