"""Checks that every public op must pass.

Each takes a function of tensors that returns a tensor or a tuple of them, and its inputs. Gradients are taken with
respect to the inputs that require them.
"""

import torch
from torch.utils.checkpoint import checkpoint


def outputs_and_gradients(function, *inputs, strided_gradients=False):
    """The outputs, then the inputs' gradients under output gradients that depend only on the outputs' shapes."""
    outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    live = [output for output in outputs if output.requires_grad]
    generator = torch.Generator().manual_seed(0)
    # Rounded to bf16, so that a reference in another precision receives the same numbers.
    upstream = [torch.randn(output.shape, generator=generator).bfloat16().to(output) for output in live]
    if strided_gradients:
        upstream = [strided(gradient) for gradient in upstream]
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    return [*(output.detach() for output in outputs), *torch.autograd.grad(live, leaves, upstream)]


def strided(tensor):
    """The same numbers at every second place of a larger tensor, which is otherwise NaN (or -1)."""
    gaps = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else -1)
    return torch.stack([gaps, tensor.detach()], -1)[..., 1].requires_grad_(tensor.requires_grad)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check_repeatable(function, *inputs):
    assert_identical(outputs_and_gradients(function, *inputs), outputs_and_gradients(function, *inputs))


def check_strided(function, *inputs):
    """Strided inputs and output gradients change no bit."""
    views = [strided(x) if isinstance(x, torch.Tensor) else x for x in inputs]
    actual = outputs_and_gradients(function, *views, strided_gradients=True)
    assert_identical(actual, outputs_and_gradients(function, *inputs))


def check_checkpointing(function, *inputs):
    actual = outputs_and_gradients(lambda *args: checkpoint(function, *args, use_reentrant=False), *inputs)
    assert_identical(actual, outputs_and_gradients(function, *inputs))


def check_autocast(function, *inputs, lowered=()):
    """Under bf16 autocast, the op acts as if the fp32 inputs at the positions `lowered` had been cast, and no other."""

    def cast_by_hand(*args):
        return function(*(x.bfloat16() if index in lowered else x for index, x in enumerate(args)))

    automatic = torch.autocast(inputs[0].device.type, torch.bfloat16)(function)
    assert_identical(outputs_and_gradients(automatic, *inputs), outputs_and_gradients(cast_by_hand, *inputs))


def check_compiled(function, inputs, new_inputs, backend="aot_eager"):
    """One whole graph gives the eager results, and serves `new_inputs` (of the same shapes) too."""
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    torch.testing.assert_close(outputs_and_gradients(compiled, *inputs), outputs_and_gradients(function, *inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = outputs_and_gradients(compiled, *new_inputs)
    torch.testing.assert_close(actual, outputs_and_gradients(function, *new_inputs))
