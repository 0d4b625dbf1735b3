"""Making `torch.library` ops.

`torch.library.custom_op` would do, but its wrappers cost more than a kernel on one row, and import the compiler.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._library.autograd import Info, make_autograd_impl

_LIBRARY = torch.library.Library("ernie", "FRAGMENT")


def define_op(
    fake: Callable[..., Any],
    *,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    mutates: Sequence[str] = (),
) -> Callable[[Callable[..., Any]], torch._ops.OpOverload]:
    """Turns a function, whose first argument is a tensor, into the op of its name in `torch.ops.ernie`.

    `fake` allocates its outputs. `save` and `backward` are those of `torch.library.register_autograd`.
    `mutates` names the arguments that it changes.
    """

    def decorate(kernel: Callable[..., Any]) -> torch._ops.OpOverload:
        name = kernel.__name__.lstrip("_")
        schema = torch.library.infer_schema(kernel, mutates_args=mutates, op_name=name)
        _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, functools.partial(_run_on_own_device, kernel), "CUDA")
        op = getattr(torch.ops.ernie, name).default
        torch.library.register_fake(op, fake, lib=_LIBRARY)
        gradients = backward or functools.partial(_refuse_gradient, name)
        # What `register_autograd` does, which takes no op that changes an argument, even to refuse its gradient.
        _LIBRARY.impl(name, make_autograd_impl(op, Info(gradients, save)), "Autograd", with_keyset=True)
        return op

    return decorate


def _run_on_own_device(kernel: Callable[..., Any], first: Tensor, *others: object) -> object:
    # Triton launches on the current device, wherever its arguments are.
    with torch.cuda.device_of(first):
        return kernel(first, *others)


def _refuse_gradient(name: str, *_: object) -> NoReturn:
    raise RuntimeError(f"ernie::{name} has no gradient")
