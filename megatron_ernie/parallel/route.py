"""Sending each row once to every rank that needs it, and summing what comes back. EP and CP both rest on this."""

import torch
from torch import Tensor

from ernie_kernels import Packing
from megatron_ernie.parallel.group import Group, Pending


class Route:
    def __init__(self, group: Group, wanted: Tensor, send_counts: list[int], receive_counts: list[int]) -> None:
        """`wanted` is bool [rows, ranks], and `send_counts` its column sums."""
        self.group, self.rows, self.packing = group, len(wanted), Packing(wanted)
        self.send_counts, self.receive_counts = send_counts, receive_counts

    def send(self, *tensors: Tensor) -> Pending[tuple[Tensor, ...]]:
        """For each of `tensors` [rows, width], the rows meant for this rank, by sender and then in their own order."""
        packed = (self.packing.pack(tensor, sum(self.send_counts)) for tensor in tensors)
        flights = [self.group.all_to_all(rows, self.send_counts, self.receive_counts) for rows in packed]
        return lambda: tuple(wait() for wait in flights)

    def collect(self, *tensors: Tensor) -> Pending[tuple[Tensor, ...]]:
        """The transpose of `send`: return each received row to its sender, who sums a row's copies in fp32."""
        flights = [self.group.all_to_all(rows, self.receive_counts, self.send_counts) for rows in tensors]
        return lambda: tuple(self.packing.sum(wait()) for wait in flights)


def mark_columns(columns: Tensor, width: int) -> Tensor:
    """bool [rows, width]: true at the `columns` [rows, k] of each row. Those out of range mark nothing."""
    spare = torch.where((columns >= 0) & (columns < width), columns, width).long()
    marks = torch.zeros(len(columns), width + 1, dtype=torch.bool, device=columns.device)
    return marks.scatter_(1, spare, True)[:, :width]
