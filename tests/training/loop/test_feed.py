"""What the ranks of a replica hold of its batch."""

from benchmarks.ranks import run_ranks
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.training.loop.feed import feed
from tests.support.documents import media_batch, media_config
from tests.support.memory import assert_same_step, take_step
from tests.support.training import CPU


def test_micro_batches_share_the_batchs_media():
    batch = media_batch(media_config(), 0)
    for part in batch.split(1):
        for kind, media in part.media.items():
            for name, value in media.values.items():
                assert value.untyped_storage() is batch.media[kind].values[name].untyped_storage()


def step_on_fed(world, config, batch):
    mesh = Mesh(config.parallel, world, CPU, config.model.kv_heads)
    (fed,) = feed([(lambda _: batch, range(len(batch.tokens)))], mesh)
    return set(fed.tensors()), take_step(world, config, fed), take_step(world, config, batch)


def test_only_the_first_pipeline_rank_keeps_the_vision_inputs():
    config = media_config(parallel={"pp": 2})
    batch = media_batch(config, 0)
    (first, *_), (second, fed, whole) = run_ranks(2, step_on_fed, config, batch)
    assert_same_step(fed, whole)
    assert first == set(batch.tensors())
    assert {name.partition(":")[2] for name in first - second} == {"patches", "inputs"}
