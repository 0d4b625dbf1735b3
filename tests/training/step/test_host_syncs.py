import warnings

import pytest
import torch

from benchmarks.long_step import draw_batch
from benchmarks.train import build_trainer
from tests.support.training import tiny_config


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_step_at_a_new_length_compiles_nothing_and_waits_only_for_its_metrics(monkeypatch, precision):
    import triton

    if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")
    trainer = build_trainer(tiny_config(), 256, torch.device("cuda", 0), precision)
    trainer.step(draw_batch(trainer, 1024), 1)
    batch, compiled = draw_batch(trainer, 3000), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **about: compiled.append(about["repr"]))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.step(batch, 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    syncs = [f"{each.filename}:{each.lineno}" for each in caught if "synchronizing CUDA" in str(each.message)]
    assert len(syncs) == 1, syncs
    assert not compiled
