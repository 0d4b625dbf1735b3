import pytest
import torch

from tests.kernels.attention.cases import attend, make_qkv, random_mask
from tests.support.compiler import assert_hopper_loops, compile_launches
from tests.support.ops import outputs_and_gradients

pytestmark = pytest.mark.compiles

# (batch, queries, keys, KV heads), with ones, multiples of 16 and neither: Triton would tell those apart.
SIZES = [(1, 1, 1, 1), (2, 256, 256, 2), (3, 77, 301, 1), (16, 16, 1, 16)]


def launch_at_several_sizes(dim, dtype, ranges):
    for batch, queries, keys, kv_heads in SIZES:
        qkv = make_qkv(queries, keys, batch=batch, heads=2 * kv_heads, kv_heads=kv_heads, dim=dim, dtype=dtype)
        outputs_and_gradients(attend(random_mask(queries, keys, ranges, batch)), *qkv)


# Three intervals take most shared memory, but for Hopper's larger steps at one.
@pytest.mark.parametrize(
    ("capability", "dim", "dtype", "ranges"),
    [
        (80, 128, torch.bfloat16, 3),
        (89, 64, torch.float16, 3),
        (89, 128, torch.bfloat16, 3),
        (89, 256, torch.bfloat16, 3),
        (90, 64, torch.bfloat16, 3),
        (90, 128, torch.bfloat16, 1),
        (90, 128, torch.bfloat16, 2),
        (90, 200, torch.float16, 3),
        (90, 16, torch.float32, 2),
    ],
    ids=str,
)
def test_one_compilation_fits_the_card_and_serves_every_size(capability, dim, dtype, ranges):
    kernels = compile_launches(launch_at_several_sizes, capability, dim, dtype, ranges)
    assert [kernel.name for kernel in kernels] == ["attend", "differentiate_queries", "differentiate_keys"]
    for kernel in kernels:
        assert kernel.spills <= (128 if dim > 128 else 0 if capability == 90 else 64), kernel
        assert kernel.uses_tensor_cores == (dtype != torch.float32)
        if capability == 90 and dtype != torch.float32:
            assert len(kernel.loops) == 2, "one for full tiles and one for partial ones"
            assert_hopper_loops(kernel)
            # The one load that is not made ahead is that of the next tile's number.
            assert kernel.loops[0].blocking_loads == 1 and kernel.widest("STG") == 16
