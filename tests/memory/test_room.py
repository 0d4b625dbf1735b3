"""A card's room, with a stand-in for what CUDA's allocator reports."""

from types import SimpleNamespace

import pytest
import torch

from megatron_ernie.memory.offload import Offload
from megatron_ernie.memory.room import GIB, Room

CUDA = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """Of its 80 GiB, others have taken 4."""
    card = SimpleNamespace(used=10 * GIB, fraction=1.0)

    def statistics(_):
        sizes = {"active_bytes": card.used, "inactive_split_bytes": 0}
        return {kind: {"all": {"current": size}} for kind, size in sizes.items()}

    for name, function in {
        "Stream": lambda _: None,
        "get_device_properties": lambda _: SimpleNamespace(total_memory=80 * GIB),
        "mem_get_info": lambda _: (76 * GIB - card.used, 80 * GIB),
        "memory_reserved": lambda _: card.used,
        "memory_stats_as_nested_dict": statistics,
        "get_per_process_memory_fraction": lambda _: card.fraction,
        "set_per_process_memory_fraction": lambda fraction, _: setattr(card, "fraction", fraction),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    return card


def test_only_a_step_that_nears_the_limit_is_made_to_leave_room_for_cuda_itself(card):
    room = Room(CUDA, None)
    offload = Offload(room)
    with room.step(), offload.step(reserve=GIB):
        assert (offload.catching, card.fraction) == (False, 1)
        card.used = 70 * GIB
        offload.expect()
        assert (offload.catching, card.fraction) == (True, 75.5 / 80)
    assert card.fraction == 1


@pytest.mark.parametrize(("budget", "fraction"), [(20 * GIB, 1.0), (None, 0.25)], ids=["ours", "PyTorch's"])
def test_a_cap_is_the_capacity_whoever_has_set_it(card, budget, fraction):
    card.fraction = fraction
    room = Room(CUDA, budget)
    with room.step():
        assert (room.free, card.fraction) == (10 * GIB, 0.25)
        assert room.lacking(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 12.00 GiB. GPU 0")) == 2 * GIB
