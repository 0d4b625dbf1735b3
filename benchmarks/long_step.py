"""Our whole training step on one long pack, beside the same step with FlexAttention swapped in.

The masks are those of packed text, images and video. The tokens under them are all synthetic text. Each side builds
its mask in every step. FlexAttention has no backward on a CPU, where SDPA with a dense mask stands in.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from unittest import mock

import torch
from torch import Tensor

from benchmarks import attention, masks
from benchmarks.measure import OURS, SMALL_MODEL, Options, Result, race
from benchmarks.train import ABLATION, build_trainer
from ernie_kernels import ColumnMask
from megatron_ernie.config import read_config
from megatron_ernie.model import rows
from megatron_ernie.parallel.device import choose_precision
from megatron_ernie.sequence.batch import Batch
from megatron_ernie.sequence.layout import batch_from_tokens
from megatron_ernie.training.settings import Config
from megatron_ernie.training.step.trainer import Trainer

ERNIE_4_5 = {"hidden": 2560, "heads": 20, "kv_heads": 4, "experts_per_token": 6, "expert_width": 1536}

# Each model's changes to the ablation's, and its lengths. The first of each is the headline.
MODELS: dict[str, dict[str, tuple[dict[str, int], tuple[int, ...]]]] = {
    "cuda": {
        "ablation-3b at 4 layers": ({"layers": 4}, (131_072, 32_768, 8192)),
        "2 layers of ERNIE 4.5": ({"layers": 2, **ERNIE_4_5}, (3000, 50_000)),
    },
    "cpu": {"a small model": (SMALL_MODEL, (2048, 3000))},
}
VOCABULARY = {"cuda": 32_768, "cpu": 1024}


def run(options: Options) -> Iterator[Result]:
    device, headline = options.device, slice(1 if options.quick else None)
    for name, (changes, lengths) in list(MODELS[device.type].items())[headline]:
        titles = {length: f"{name}, mixed masks, {length:,} tokens" for length in lengths[headline]}
        if not any(map(options.wants, titles.values())):
            continue
        config = read_config(Config, ABLATION, [f"model.{key}={value}" for key, value in changes.items()])
        trainer = build_trainer(config, VOCABULARY[device.type], device, choose_precision("auto", device))
        for length, title in titles.items():
            if options.wants(title):
                yield Result(title, _compare(trainer, draw_batch(trainer, length)), length, "tokens/s")
        del trainer


def draw_batch(trainer: Trainer, length: int) -> Batch:
    tokens = torch.randint(trainer.vocab_size, (1, length + 1), generator=torch.Generator().manual_seed(0))
    (pattern,) = masks.generate("mixed", length, 1)
    batch = batch_from_tokens(tokens, trainer.config.model.mtp_depth)
    return replace(batch, intervals=pattern.intervals[None]).to(trainer.mesh.device)


def peer_attention(dtype: torch.dtype) -> AbstractContextManager[object]:
    """In this block the model's mask and attention are the peer's."""

    def build_mask(intervals: Tensor, queries: int) -> attention.Contender:
        if intervals.is_cuda:
            return attention.flex(intervals, 128)
        return attention.fused_with_dense_mask(ColumnMask(intervals), dtype)

    def attend(q: Tensor, k: Tensor, v: Tensor, peer: attention.Contender) -> Tensor:
        return peer.attend(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    return mock.patch.multiple(rows, ColumnMask=build_mask, flashmask_attention=attend)


def _compare(trainer: Trainer, batch: Batch) -> dict[str, float]:
    def peer_step() -> None:
        with peer_attention(trainer.model.dtype):
            trainer.step(batch, 1)

    peer = "with FlexAttention" if batch.tokens.is_cuda else "with SDPA and a dense mask"
    with torch._dynamo.config.patch(recompile_limit=64):
        return race({OURS: lambda: trainer.step(batch, 1), peer: peer_step}, trainer.mesh.device, rounds=3)
