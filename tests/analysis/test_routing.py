import math
from collections import Counter

import numpy as np
import pytest
import torch
from torch.distributions import Categorical

import megatron_ernie
from benchmarks.ranks import run_ranks
from megatron_ernie.analysis.routing import GROUPS, Routing, measure_routing
from megatron_ernie.sequence.document import Drawn, Heard, Piece, Seen, Spoken
from megatron_ernie.sequence.layout import lay_out
from tests.support.media_model import export_media_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export_media_model(tmp_path_factory.mktemp("routing") / "model")


def documents(settings):
    """Each is a list of parts with their groups."""
    random, vision, audio = np.random.default_rng(0), settings.vision, settings.audio

    def text(length):
        return Piece(random.integers(200, size=length + 1), length), "text"

    def seen(frames):
        return Seen(random.normal(size=(frames, 4, 6, vision.features)).astype(np.float16), frames > 1)

    def drawn(frames):
        grids = vision.grids((4, 4))
        inputs = random.normal(size=(Drawn.count(frames, grids, False), vision.bits[1])).astype(np.float32)
        return Drawn(inputs, inputs > 0, grids, frames, frames > 1, 1, False, 1)

    def codes(frames):
        return random.integers(audio.codebook_size, size=(frames, audio.levels))

    return [
        [text(17)],
        [(seen(1), "image understanding"), text(3)],
        [(seen(5), "video understanding"), text(4)],
        [text(2), (drawn(1), "image generation")],
        [text(5), (drawn(2), "video generation")],
        [(Heard(codes(7)), "audio"), text(2)],
        [text(3), (Spoken(codes(9), codes(4)), "audio")],
    ]


def packed(settings):
    parts = [[part for part, _ in document] for document in documents(settings)]
    return [lay_out([parts[:3], parts[3:5]], 101), lay_out([parts[5:]], 101)]


def measure(_, folder, layout):
    model = megatron_ernie.load(folder, device="cpu", **layout)
    return measure_routing(model, packed(model.settings))


def test_counts_are_those_of_each_row_taken_one_by_one(folder):
    model, inputs, expected = megatron_ernie.load(folder, device="cpu"), [], Counter()
    for router in model.backbone.routers().values():
        router.register_forward_pre_hook(lambda router, arguments: inputs.append((router, arguments[0])))
    for document in documents(model.settings):
        groups = [group for part, group in document for _ in range(part.length)]
        inputs.clear()
        model.score(lay_out([[[part for part, _ in document]]], len(groups)))
        for layer, (router, states) in enumerate(inputs):
            chosen = torch.topk((states @ router.weight.T).softmax(1) + router.bias, 3).indices.tolist()
            expected.update((group, layer, n) for group, row in zip(groups, chosen, strict=True) for n in row)

    routing = measure(None, folder, {})
    assert routing.groups == GROUPS
    assert routing.counts.tolist() == [
        [[expected[group, layer, expert] for expert in range(8)] for layer in range(3)] for group in GROUPS
    ]


def test_every_rank_gets_the_counts_of_one(folder):
    expected = measure(None, folder, {}).counts.tolist()
    assert [each.counts.tolist() for each in run_ranks(4, measure, folder, {"tp": 2, "ep": 4})] == [expected] * 4


def test_groups_that_the_data_lacks_are_left_out(folder):
    model = megatron_ernie.load(folder, device="cpu")
    assert measure_routing(model, packed(model.settings)[1:]).groups == ("text", "audio")


def test_entropy_and_overlap_follow_their_definitions():
    counts = np.random.default_rng(0).permuted(np.tile(np.arange(16), (3, 2, 1)), axis=2)
    routing = Routing(GROUPS[:3], counts)
    np.testing.assert_allclose(routing.use, counts / 120)
    np.testing.assert_allclose(routing.entropy, Categorical(torch.tensor(counts / 120)).entropy() / math.log(16))
    for one, other, layer in np.ndindex(3, 3, 2):
        ours, theirs = ({n for n in range(16) if counts[group, layer, n] >= 12} for group in (one, other))
        assert routing.overlap[one, other, layer] == len(ours & theirs) / len(ours | theirs)


def test_experts_that_two_groups_leave_unused_are_no_overlap():
    routing = Routing(GROUPS[:2], 5 * np.eye(8, dtype=np.int64)[6:, None])
    assert (routing.overlap[0, 1, 0], routing.entropy.tolist()) == (0, [[0], [0]])
