import torch

from megatron_ernie.checkpoint.stored import open_model
from megatron_ernie.parallel.sharding import Box
from tests.support.training import read_checkpoint


def test_a_run_opens_at_its_newest_checkpoint(job):
    run = job.train("train.steps=2", "checkpoint.every=1")
    model, expected = open_model(run), read_checkpoint(run)
    boxes = [Box(name, shape, (0,) * len(shape), torch.empty(shape)) for name, shape in model.shapes.items()]
    model.read(boxes)
    assert all(torch.equal(box.values, expected[f"model.{box.name}"]) for box in boxes)
    assert (model.settings, model.max_length, model.end_ids) == (job.config().model, 24, (257,))
