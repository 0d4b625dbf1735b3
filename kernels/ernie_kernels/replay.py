"""The CPU's counterpart of a CUDA graph. On a few rows, checking, allocating and dispatching outweigh the kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ernie_kernels import backend

aten = torch.ops.aten
_ALLOCATING = (aten.empty.memory_format, aten.new_empty.default)
# The ops that a layer repeats. These forms of them are called in half the time, and need no copy of their result.
_WITH_OUT: dict[object, Callable[..., Tensor]] = {aten.add.Tensor: torch.add, aten.where.self: torch.where}
_IN_PLACE: dict[object, Callable[..., Tensor]] = {aten.index_copy_.default: Tensor.index_copy_}


class Recording(TorchDispatchMode):
    """Notes the work that is done in its `with` block, under `torch.inference_mode`, for `replay` to do again.

    A replay reads and writes the very same tensors, so new inputs must be copied into the old ones. The block may
    not read a value on the host, or use a collective. Linear layers take a kernel that suits a few rows.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self._held: list[object] = []
        """The tensors of which the kernels' calls know only the addresses."""

    def replay(self) -> None:
        for call in self.calls:
            call()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "ernie":
            with self, backend.standing_in(partial(_Family, self)):
                return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if op is aten.linear.default and len(args) == 2 and _are_plain_matrices(*args):
            result = args[0].new_empty(len(args[0]), len(args[1]))
            self.run_kernel("fused", "linear", *args, result)
            return result
        result = op(*args, **kwargs)
        if op._schema.is_mutable:
            self.calls.append(partial(_IN_PLACE.get(op, op), *args, **kwargs))
        elif op in _WITH_OUT:
            self.calls.append(partial(_WITH_OUT[op], *args, **kwargs, out=result))
        elif op not in _ALLOCATING and not _is_view(result, args[0]):
            if not isinstance(result, Tensor):
                raise RuntimeError(f"{op} cannot be recorded, because its result is not one tensor")
            self.calls.append(lambda: result.copy_(op(*args, **kwargs)))
        return result

    def run_kernel(self, family: str, name: str, *arguments: object) -> None:
        call = getattr(getattr(backend.native(), family), f"bind_{name}")(*arguments)
        call()
        self.calls.append(call)
        self._held.append(arguments)


class _Family:
    """Stands in for a family's C++ kernels."""

    def __init__(self, recording: Recording, family: str) -> None:
        self.run = partial(recording.run_kernel, family)

    def __getattr__(self, name: str) -> Callable[..., None]:
        return partial(self.run, name)


def _are_plain_matrices(x: Tensor, weight: Tensor) -> bool:
    fitting = x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1] > 0 and x.dtype == weight.dtype
    return fitting and x.is_contiguous() and weight.is_contiguous()


def _is_view(result: object, source: object) -> bool:
    """By their memory, because `to`, `reshape` and their like copy only when they must."""
    first = result[0] if isinstance(result, list | tuple) else result
    if not (isinstance(first, Tensor) and isinstance(source, Tensor)):
        return False
    return first.untyped_storage() is source.untyped_storage()
