"""A ratio means something only if both sides do the same work."""

import pytest
import torch

from benchmarks import fused, long_step
from megatron_ernie.model import rows
from tests.support.training import make_trainer, tiny_config


@pytest.mark.parametrize("make", fused.CASES, ids=lambda make: make.__name__)
def test_pytorch_computes_what_the_fused_op_does(make):
    torch.manual_seed(0)
    case = make(fused.Size(16, 256, 64, 100), torch.device("cpu"))
    torch.testing.assert_close(
        *(as_floats(layer(*case.inputs)) for layer in (case.ours, case.eager)), rtol=0.02, atol=0.03
    )


def as_floats(outputs):
    return [output.float() for output in (outputs if isinstance(outputs, tuple) else [outputs])]


def test_a_step_with_the_peers_attention_is_the_same_step(monkeypatch):
    ours, theirs = make_trainer(tiny_config()), make_trainer(tiny_config())
    batch = long_step.draw_batch(ours, 700)
    expected = ours.step(batch, 1)
    monkeypatch.setattr(rows, "flashmask_attention", None)
    with long_step.peer_attention(theirs.model.dtype):
        assert theirs.step(batch, 1) == pytest.approx(expected, rel=1e-3)
