import pytest
import torch
import torch.nn.functional as F

from ernie_kernels import linear_cross_entropy
from megatron_ernie.memory.meter import Meter
from megatron_ernie.model.head import foreseen_log_probs
from tests.support.training import VOCABULARY, make_trainer, tiny_config


@pytest.mark.parametrize("kept_rows", [4, 100])
def test_gradients_taken_in_forward_are_those_of_plain_cross_entropy(monkeypatch, kept_rows):
    monkeypatch.setattr("megatron_ernie.model.head.KEPT_LOGITS", kept_rows * VOCABULARY)
    model, generator = make_trainer(tiny_config()).model, torch.Generator().manual_seed(0)
    head, hidden = model.output_head, torch.randn(21, 32, generator=generator, requires_grad=True)
    targets, grads = torch.randint(VOCABULARY, (21,), generator=generator), torch.randn(21, generator=generator)
    expected = -F.cross_entropy(hidden @ head.T, targets, reduction="none")
    expected_grads = torch.autograd.grad(expected, [hidden, head], grads)
    actual = foreseen_log_probs(hidden, targets, grads, model.tp, head, most_rows=1000)
    actual.backward(grads)
    torch.testing.assert_close((actual, hidden.grad, head.grad), (expected, *expected_grads))


def test_a_memory_budget_counts_the_kept_logits():
    hidden, weight = torch.ones(1024, 2, requires_grad=True), torch.ones(8192, 2)
    with Meter() as meter:
        linear_cross_entropy(hidden, weight, torch.zeros(1024, dtype=torch.int64), keep_logits=True)
    assert meter.peak >= 4 * len(hidden) * len(weight)
