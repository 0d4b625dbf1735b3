"""Storing what a block saves for backward in FP8, with a scale for each 128 values of a row."""

from collections.abc import Callable, Hashable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ernie_kernels import dequantize_rows, quantize_rows

Restore = Callable[[], Tensor]


class Compressor:
    """For one pass through one block. Its parts go to `keep`. A tensor that is saved twice is stored once."""

    def __init__(self, keep: Callable[[Tensor], Restore]) -> None:
        self.keep = keep
        self.stored = WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, Restore]]()
        self.sparing = False
        """While it is set, what is saved stays in bf16."""

    def spare(self, tensor: Tensor, source: Tensor | None = None) -> None:
        """If `tensor` is saved, store it as it is, or as the `source` of which it is an exact cast."""
        self._views(tensor)[_place(tensor)] = self.keep(tensor if source is None else source)

    def remake(self, tensor: Tensor, compute: Callable[[Tensor], Tensor], source: Tensor) -> None:
        """If `tensor` is saved, store nothing: it is `compute(source)`, and `source` is stored anyway."""
        restore = self.pack(source)
        self._views(tensor)[_place(tensor)] = lambda: compute(restore())

    def pack(self, tensor: Tensor) -> Restore:
        views, place, shape, dtype = self._views(tensor), _place(tensor), tensor.shape, tensor.dtype
        if place not in views:
            is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
            if is_weight or dtype != torch.bfloat16 or not tensor.numel():
                return self.keep(tensor)
            views[place] = self.keep(tensor.contiguous()) if self.sparing else self._quantize(tensor)
        restore = views[place]
        return lambda: restore().view(shape).to(dtype)

    def _quantize(self, tensor: Tensor) -> Restore:
        # Never across rows: the experts leave some of theirs unwritten, and a NaN there would spoil its whole block.
        values, scales = map(self.keep, quantize_rows(tensor.flatten(-2) if tensor.ndim > 2 else tensor))
        return lambda: dequantize_rows(values(), scales(), torch.bfloat16)

    def _views(self, tensor: Tensor) -> dict[Hashable, Restore]:
        return self.stored.setdefault(tensor.untyped_storage(), {})


def _place(tensor: Tensor) -> Hashable:
    """The same for all views of the same elements in the same order."""
    extent = tensor.numel() if tensor.is_contiguous() else (tensor.shape, tensor.stride())
    return tensor.storage_offset(), extent, tensor._version
