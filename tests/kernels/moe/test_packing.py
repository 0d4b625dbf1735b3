import pytest
import torch

from ernie_kernels import Packing


@pytest.mark.parametrize(("rows", "share"), [(150, 0.4), (5, 0.0), (0, 0.5)])
def test_rows_are_packed_by_destination_and_their_copies_summed(device, nan_memory, rows, share):
    generator = torch.Generator().manual_seed(0)
    wanted = (torch.rand(rows, 3, generator=generator) < share).to(device)
    x = torch.randn(rows, 37, generator=generator).to(device)
    packing, sources = Packing(wanted), wanted.T.nonzero()[:, 1]
    assert torch.equal(packing.pack(x, len(sources)), x[sources])

    copies = torch.randn(len(sources), 37, generator=generator).to(device)
    torch.testing.assert_close(packing.sum(copies), torch.zeros_like(x).index_add(0, sources, copies))


def test_fp8_rows_keep_their_bytes(device):
    x = torch.randn(4, 8, device=device).to(torch.float8_e4m3fn)
    packed = Packing(torch.tensor([[0, 1], [0, 0], [1, 1], [0, 0]], device=device).bool()).pack(x, 3)
    assert torch.equal(packed.float(), x.float()[[2, 0, 2]])


def test_the_ops_pass_opcheck_and_compile_to_one_graph():
    def round_trip(wanted, x):
        packing = Packing(wanted)
        return packing.sum(packing.pack(x, 3))

    wanted, x = torch.tensor([[0, 1], [0, 0], [1, 1]]).bool(), torch.randn(3, 8)
    torch.library.opcheck(torch.ops.ernie.sort_by_destination, (wanted,))
    torch.library.opcheck(torch.ops.ernie.sum_copies, (x, Packing(wanted).layout))
    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(wanted, x), x * wanted.sum(1, keepdim=True))
