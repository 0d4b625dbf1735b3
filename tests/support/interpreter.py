"""Triton's interpreter, mended to compute what a GPU would.

As shipped, it does bf16 arithmetic on the raw bits, truncates where it should round, and ignores TF32.
"""

import functools
import importlib.util

import numpy as np
import pytest
import torch

NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


def has_triton():
    return importlib.util.find_spec("triton") is not None


def import_triton():
    """Imports Triton for the interpreter. `triton.jit` chooses as it decorates, in Triton's own library too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        importlib.import_module("triton")


def _values(handle):
    """The numbers in a handle. The interpreter keeps the types that numpy lacks as unsigned integers."""
    if (narrow := NARROW.get(handle.dtype.scalar.name)) is None:
        return handle.data
    return torch.from_numpy(handle.data.copy()).view(narrow).float().numpy()


def _handle(values, dtype):
    """Rounds `values` to the nearest of `dtype`. FP8 saturates, as the hardware's conversion does."""
    from triton.runtime.interpreter import TensorHandle, _get_np_dtype

    dtype = dtype.scalar
    if (narrow := NARROW.get(dtype.name)) is None:
        return TensorHandle(values.astype(_get_np_dtype(dtype)), dtype)
    wide = torch.from_numpy(np.array(values, dtype=np.float32))
    if narrow.itemsize == 1:
        wide = wide.clamp(-torch.finfo(narrow).max, torch.finfo(narrow).max)
    return TensorHandle(wide.to(narrow).view(torch.uint8 if narrow.itemsize == 1 else torch.uint16).numpy(), dtype)


def _dot(self, left, right, addend, input_precision, max_num_imprecise_acc):
    factors = [_values(left), _values(right)]
    if left.dtype.scalar.is_fp32() and input_precision.name == "TF32":
        factors = [(factor.view(np.uint32) & 0xFFFFE000).view(np.float32) for factor in factors]
    return _handle(np.matmul(*factors, dtype=addend.data.dtype) + addend.data, addend.dtype)


def _convert(self, source, dtype, rounding=None):
    if rounding is not None and rounding.name != "RTNE":
        raise NotImplementedError("the mended interpreter only rounds to nearest")
    return _handle(_values(source), dtype)


@functools.cache
def mend():
    """Patches the interpreter for the rest of this process, which must have imported Triton for it."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    binary_op, masked_load, patch_tensor = builder.binary_op, builder.create_masked_load, interpreter._patch_lang_tensor

    def binary(self, left, right, op):
        is_narrow = left.dtype.scalar.name in NARROW
        result = op(_values(left), _values(right)) if is_narrow else binary_op(self, left, right, op).data
        # As shipped, a comparison has the type of its operands, which Triton 3.9 then refuses as a mask.
        return _handle(result, tl.int1 if result.dtype == bool else left.dtype)

    def load(self, pointers, mask, other, *args, **kwargs):
        # On a GPU, what a masked load without `other` yields is undefined. Single elements are exempt, because the
        # interpreter drops their `other` when it is 0.
        dtype = pointers.get_element_ty()
        if other is None and dtype.is_floating() and mask.data.size > 1 and not mask.data.all():
            other = _handle(np.full(pointers.data.shape, np.nan, np.float32), dtype)
        return masked_load(self, pointers, mask, other, *args, **kwargs)

    def patch_index(tensor, scope):
        # Triton 3.6 calls int() on an array of one element, which numpy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.cast_impl = builder.create_fp_to_fp = _convert
    builder.create_dot, builder.binary_op, builder.create_masked_load = _dot, binary, load
    builder.create_fma = lambda self, x, y, z: _handle(_values(x) * _values(y) + _values(z), z.dtype)
    builder.get_bf16 = lambda self, value: _handle(np.array([value]), tl.bfloat16)
    interpreter._patch_lang_tensor = patch_index
