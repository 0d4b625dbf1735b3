"""Real ranks against one."""

import pytest
import torch

from benchmarks.ranks import run_ranks
from tests.support.inference import assert_same, use_model
from tests.support.media_model import generate_media


@pytest.mark.parametrize(("ranks", "tp", "ep"), [(2, 1, 2), (4, 4, 1), (4, 2, 4)], ids=["ep2", "tp4", "tp2-ep4"])
def test_every_rank_gets_what_one_rank_gets(run_folder, ranks, tp, ep):
    logits, scores, generations = use_model(None, run_folder, {})
    for theirs in run_ranks(ranks, use_model, run_folder, {"tp": tp, "ep": ep}):
        torch.testing.assert_close(theirs[:2], (logits, scores), rtol=0, atol=2e-5)
        assert_same(theirs[2], generations)


@pytest.mark.parametrize("layout", [{"tp": 2}, {"ep": 2}], ids=["tp2", "ep2"])
def test_every_rank_gets_the_media_that_one_rank_gets(media_folder, files, layout):
    expected = generate_media(None, media_folder, files, {})
    for theirs in run_ranks(2, generate_media, media_folder, files, layout):
        assert_same(theirs, expected)
