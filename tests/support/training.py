"""Small configs, synthetic batches, and training on them on any layout."""

import json
import warnings
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from benchmarks.ranks import PRELOAD, run_ranks
from megatron_ernie.errors import UserError
from megatron_ernie.model.layout import check_layout
from megatron_ernie.parallel.device import choose_device
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.sharding import named_weights
from megatron_ernie.parallel.world import World
from megatron_ernie.sequence.batch import Batch, Media
from megatron_ernie.sequence.layout import Piece, lay_out
from megatron_ernie.training import run
from megatron_ernie.training.loop.feed import deal_samples
from megatron_ernie.training.settings import Config
from megatron_ernie.training.step.trainer import Trainer

PRELOAD.extend(["pytest", __name__])

CPU = torch.device("cpu")
VOCABULARY = 101
TIMINGS = ("tokens_per_s", "mfu", "data_wait", "offloaded_gib")
TINY = {
    "run": {"dir": "unused", "seed": 1},
    "data": {"train": "unused"},
    "model": {
        "layers": 4, "hidden": 32, "heads": 4, "kv_heads": 2, "head_dim": 16, "experts": 8, "experts_per_token": 3,
        "expert_width": 16, "shared_experts": 1, "dense_layers": 1, "dense_width": 48, "mtp_depth": 1, "init_std": 0.1,
    },
    "train": {"steps": 3, "seq_len": 24, "global_batch": 6, "precision": "fp32", "bias_speed": 0.01},
    "schedule": {"warmup_steps": 1},
}  # fmt: skip


def tiny_config(**sections):
    """`TINY`, with the keys of the given sections replaced."""
    stages = sections.pop("stages", ())
    return Config(**{name: TINY.get(name, {}) | sections.get(name, {}) for name in TINY | sections}, stages=stages)


def make_trainer(config, world=None, device=CPU, vocabulary=VOCABULARY):
    world = world or World()
    check_layout(config.parallel, config.model, world.size)
    mesh = Mesh(config.parallel, world, device, config.model.kv_heads)
    trainer = Trainer(config, vocabulary, mesh, config.train.precision)
    trainer.initialize()
    return trainer


def random_batch(config, seed):
    """A global batch of documents of uneven lengths. Sequences end in padding, and the third is nothing else."""
    random, length, sequences = np.random.default_rng(seed), config.train.seq_len, []
    for number in range(config.train.global_batch):
        filled = 0 if number == 2 else int(random.integers(length * 2 // 3, length + 1))
        cuts = np.unique([0, filled, *random.integers(0, filled + 1, size=2)])
        sequences.append([Piece(random.integers(VOCABULARY, size=size + 1), int(size)) for size in np.diff(cuts)])
    return lay_out(sequences, length, config.model.mtp_depth)


def share_of(batch, mesh):
    """This data-parallel rank's sequences of a global batch."""
    samples = torch.tensor(deal_samples(range(len(batch.tokens)), mesh.dp.size, mesh.dp.index))
    fields = replace(batch, media={}).tensors()
    padded = {name: torch.cat([value, torch.zeros_like(value[:1])])[samples] for name, value in fields.items()}
    media, length = {}, batch.tokens.shape[1]
    for kind, each in batch.media.items():
        kept, place = (each.rows[:, None] // length == samples).nonzero().T
        if len(kept):
            values = {name: value[kept] for name, value in each.values.items()}
            media[kind] = Media(place * length + each.rows[kept] % length, values)
    return Batch(**padded, media=media).to(mesh.device)


def assemble(boxes):
    """Whole tensors from boxes, which must hold every element exactly once."""
    whole, covers = {}, {}
    for box in boxes:
        where = tuple(slice(start, start + size) for start, size in zip(box.offsets, box.values.shape, strict=True))
        whole.setdefault(box.name, torch.zeros(box.shape))[where] = box.values
        covers.setdefault(box.name, torch.zeros(box.shape))[where] += 1
    assert all((cover == 1).all() for cover in covers.values())
    return whole


def snapshot(boxes):
    return [replace(box, values=box.values.to("cpu", copy=True)) for box in boxes]


def record_routing(trainer):
    """A dict that fills with each MoE layer's expert ids, one tensor a pass."""
    chosen = {name: [] for name in trainer.model.routers()}
    for name, router in trainer.model.routers().items():
        router.register_forward_hook(lambda _, __, result, name=name: chosen[name].append(result[0]))
    return chosen


@dataclass
class Outcome:
    """A short run, as one rank or all of them saw it."""

    metrics: list
    grads: list
    """Boxes of the first step's gradients, before clipping."""
    state: list
    """Boxes of the weights, moments and biases at the end."""
    copies: list
    """The name, offsets and values of each weight that the model computes with at the end."""
    routing: dict


def train_briefly(world, config, batches, device="cpu"):
    trainer = make_trainer(config, world, choose_device(device))
    routing, metrics, grads = record_routing(trainer), [], []
    update = trainer.optimizer.update

    def keep_grads_and_update(step, *args, **settings):
        if step == 1:
            grads.extend(snapshot(trainer.optimizer.boxes("grad")))
        update(step, *args, **settings)

    trainer.optimizer.update = keep_grads_and_update
    for step, batch in enumerate(batches, 1):
        metrics.append(trainer.step(share_of(batch, trainer.mesh), step))
        for passes in (passes for passes in routing.values() if len(passes) < step):  # An elastic step left it out.
            passes.append(torch.full((batch.tokens.numel(), config.model.experts_per_token), -1, dtype=torch.int32))
    weights = named_weights(trainer.model).items()
    copies = [(name, weight.sharding.offsets, weight.detach().to("cpu", copy=True)) for name, weight in weights]
    copies += [(name, (0,), router.bias.cpu()) for name, router in trainer.model.routers().items()]
    routing = {name: [ids.cpu() for ids in passes] for name, passes in routing.items()}
    return Outcome(metrics, grads, snapshot(trainer.state(with_copies=False)), copies, routing)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def read_metrics(folder, timings=False):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in line.items() if timings or key not in TIMINGS} for line in lines]


def read_checkpoint(folder):
    """The tensors of a run's newest checkpoint, as PyTorch's own loader reads them."""
    checkpoint = sorted((folder / "checkpoints").iterdir())[-1]
    stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    tensors = {name: torch.empty(entry.size) for name, entry in stored.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(tensors, checkpoint_id=checkpoint, no_dist=True)
    return tensors


def assert_same_run(actual, expected):
    assert read_metrics(actual) == read_metrics(expected)
    torch.testing.assert_close(read_checkpoint(actual), read_checkpoint(expected), rtol=0, atol=0)


def train_on_ranks(job, ranks, *overrides):
    config = job.config(*overrides)
    assert run_ranks(ranks, train_on_rank, config) == [None] * ranks
    return config.run.dir


def assert_close_runs(actual, expected):
    for line, reference in zip(read_metrics(actual), read_metrics(expected), strict=True):
        assert line == pytest.approx(reference, rel=1e-5)
    ours, theirs = read_checkpoint(actual), read_checkpoint(expected)
    assert ours.keys() == theirs.keys()
    assert not {name: error for name in ours if not (error := relative_error(ours[name], theirs[name])) < 1e-5}


def train_on_rank(world, config):
    """The message of the `UserError` that stopped this rank, if any."""
    try:
        run.train(config[world.rank] if isinstance(config, list) else config)
    except UserError as error:
        return str(error)
    return None
