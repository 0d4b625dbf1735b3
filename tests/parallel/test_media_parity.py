"""Packs of all four modalities, and elastic steps, give one rank's results. Some ranks get no media."""

import pytest

from megatron_ernie.sequence.shapes import AudioShape
from tests.support.documents import media_batch, media_config
from tests.support.parity import assert_matches_one_rank

ALL_FIVE = {"tp": 2, "pp": 2, "vp": 2, "cp": 2, "ep": 4, "ranks_per_node": 2}
LAYOUTS = {
    "dp3": (3, {}),
    "tp2": (2, {"tp": 2}),
    "pp4": (4, {"pp": 4}),
    "cp3": (3, {"cp": 3}),
    "ep4": (4, {"ep": 4}),
    "tp2-pp2-vp2-cp2-ep4-dp2": (16, ALL_FIVE),
}
OFTEN = {"enabled": True, "depth_chance": 0.6, "width_chance": 0.6, "sparsity_chance": 0.6}


def check(ranks, **sections):
    config = media_config(**sections, optimizer={"eps": 1e-5})
    assert_matches_one_rank(config, ranks, [media_batch(config, step) for step in range(config.train.steps)])


@pytest.mark.parametrize("name", LAYOUTS)
def test_media_match_one_rank(name):
    """The three audio heads lie on three pipeline stages."""
    ranks, layout = LAYOUTS[name]
    check(ranks, parallel=layout, model={"audio": AudioShape(levels=3, codebook_size=7)})


@pytest.mark.parametrize("name", ["pp4", "tp2-pp2-vp2-cp2-ep4-dp2"])
def test_elastic_steps_match_one_rank(name):
    ranks, layout = LAYOUTS[name]
    check(ranks, parallel=layout, elastic=OFTEN, train={"steps": 5})


@pytest.mark.parametrize("frozen", [["embedding", "layers"], ["embedding", "layers", "inputs", "mtp", "norm"]])
def test_a_rank_without_media_keeps_up_when_only_media_weights_train(frozen):
    check(6, parallel={"tp": 2, "ep": 2}, train={"freeze": frozen})
