import torch

from benchmarks.ranks import run_ranks
from megatron_ernie.model.rows import Rows
from tests.support.training import make_trainer, random_batch, share_of, tiny_config


def saved_expert_rows(world, config):
    """How many rows of the experts' up projection this rank keeps for backward."""
    trainer, shapes = make_trainer(config, world), []
    rows = Rows(share_of(random_batch(config, 0), trainer.mesh), config.model, trainer.mesh)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape), lambda _: None):
        trainer.model(rows)
    return sum(shape[0] for shape in shapes if shape[1:] == (2, config.model.expert_width))


def test_the_ranks_together_save_one_row_for_each_choice():
    config = tiny_config(parallel={"ep": 4, "ranks_per_node": 2})
    choices = random_batch(config, 0).real.sum() * config.model.experts_per_token
    assert sum(run_ranks(4, saved_expert_rows, config)) == 3 * choices
