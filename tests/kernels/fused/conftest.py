import pytest
import torch

from tests.kernels.fused.cases import CASES


@pytest.fixture(autouse=True)
def seeded_with_nan_memory(nan_memory):
    torch.manual_seed(0)


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]
