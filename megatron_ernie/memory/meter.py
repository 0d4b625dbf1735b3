"""Counting the bytes of tensors where no allocator does: on a CPU, and in a trace."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class OpMode(TorchDispatchMode):
    """Sees each op below autograd, in forward and backward. Nothing is compiled, so the compiler is not imported."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class Meter(OpMode):
    """Counts what ops allocate while it is entered, until that is freed. Past `limit` it fails as a full card does."""

    def __init__(self, limit: int | None = None) -> None:
        super().__init__()
        self.limit, self.peak = limit, 0
        self._sizes: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}
        self._used = 0
        self._freed: list[int] = []
        """Appended to by whichever thread drops a tensor last, which may be one of gloo's."""

    @property
    def used(self) -> int:
        while self._freed:
            self._used -= self._sizes.pop(self._freed.pop())[1]
        return self._used

    def count(self, tensors: Iterable[Tensor]) -> None:
        """Take in tensors that it does not know yet."""
        for storage in (tensor.untyped_storage() for tensor in tensors):
            used, key, size = self.used, id(storage), storage.nbytes()
            if key in self._sizes:
                continue
            if self.limit is not None and used + size > self.limit:
                raise torch.OutOfMemoryError(f"The budget is spent. Tried to allocate {size} bytes.")
            self._sizes[key] = weakref.ref(storage, lambda _, key=key: self._freed.append(key)), size  # type: ignore[misc]
            self._used += size
            self.peak = max(self.peak, self._used)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "ernie":
            # From the inside, so that its workspace counts, and so that it fails before it has added to a gradient.
            with self:
                return func._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        result = func(*args, **kwargs)
        given = {id(tensor.untyped_storage()) for tensor in _tensors([args, *kwargs.values()])}
        self.count(tensor for tensor in _tensors([result]) if id(tensor.untyped_storage()) not in given)
        return result


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
