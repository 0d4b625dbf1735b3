import pytest
import torch
import torch.nn.functional as F

from ernie_kernels import Recording, rms_norm, swiglu
from tests.kernels.fused.cases import DTYPES, assert_near
from tests.support.ops import assert_identical


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


def test_a_replay_does_the_work_again_on_what_the_inputs_hold_now(cpu_build):
    def work(x, total):
        turned = x.T.reshape(4, 6)  # A copy, where the other changes of shape are views.
        gated = swiglu(rms_norm(turned, gain, 1e-5)).bfloat16().float().unbind()[1]
        total.add_(gated)
        return torch.where(gated > 0, gated + total, -1)

    x, gain, total = torch.randn(4, 6), torch.randn(6), torch.zeros(3)
    with Recording() as recording:
        result = work(x, total)
    for _ in range(2):
        expected = work(x.normal_(), expected_total := total.clone())
        recording.replay()
        assert_identical((result, total), (expected, expected_total))


def test_reading_a_value_on_the_host_is_refused():
    x = torch.ones(1)
    with pytest.raises(RuntimeError, match="cannot be recorded"), Recording():
        x.item()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 1, 1), (3, 7, 33), (7, 1301, 96), (16, 64, 250)])
def test_a_linear_layer_is_right_and_the_same_for_a_row_alone(cpu_build, dtype, rows, columns, depth):
    x, weight = torch.randn(rows, depth).to(dtype), torch.randn(columns, depth).to(dtype)
    with Recording():
        together, alone = F.linear(x, weight), F.linear(x[-1:], weight)
    assert_near(together, F.linear(x.double(), weight.double()))
    assert_identical(alone, together[-1:])
