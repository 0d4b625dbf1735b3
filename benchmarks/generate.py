"""Generation beside transformers' `generate` on the same model, at a lower top-k, and with speculative decoding."""

import contextlib
import importlib.util
import io
import itertools
import math
import tempfile
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, SupportsInt, cast

import numpy as np
import torch

from benchmarks.measure import OURS, Options, Result, race
from benchmarks.peer_model import build_peer
from benchmarks.train import ABLATION, HEADLINE
from megatron_ernie.checkpoint.stored import StoredModel
from megatron_ernie.config import read_config
from megatron_ernie.inference.model import Model, load
from megatron_ernie.inference.request import Generation, Limits, Request
from megatron_ernie.model.backbone import Backbone
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.parallel.device import choose_precision
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.parallel.sharding import Placement
from megatron_ernie.parallel.world import World
from megatron_ernie.tokenizers.bpe import FIRST_MERGE, BpeTokenizer
from megatron_ernie.tokenizers.bundle import Tokenizers
from megatron_ernie.training.run import train
from megatron_ernie.training.settings import Config

PROMPTS = ("def ", "class ", "The ", "import ", "A function ", "Return the ", "If the ", "    for ")
ABLATION_IN_SMALL = "layers=4 hidden=256 heads=2 kv_heads=1 expert_width=256"
"""The paper's small model at a quarter of its depth and width, still with top-8 of 64 experts."""


def run(options: Options) -> Iterator[Result]:
    device = options.device
    precisions = ["bf16"] if device.type == "cuda" else ["fp32"]
    if not options.quick and choose_precision("auto", device) not in precisions:
        precisions.append("bf16")
    for precision in precisions:
        yield from _beside_transformers(precision, options)
    yield from _quarter_top_k(precisions[0], device)
    if not options.quick:
        yield from _speculation(device)


def _beside_transformers(precision: str, options: Options) -> Iterator[Result]:
    """Greedy, on random weights. Only the tokens that a request asked for count, and reading prompts takes time."""
    model, random = untrained(shape_for(options.device, HEADLINE), precision, options.device), np.random.default_rng(0)

    def request(prompt: SupportsInt, max_tokens: SupportsInt) -> Request:
        ids = random.integers(FIRST_MERGE, model.stored.vocab_size, int(prompt)).tolist()
        return Request(ids, max_tokens=int(max_tokens), temperature=0)

    cases = {
        "64 requests, prompts of 16 to 256, 16 to 128 new tokens": [
            request(random.integers(16, 257), random.integers(16, 129)) for _ in range(64)
        ],
        "1 request, a prompt of 128, 128 new tokens": [request(128, 128)],
    }
    for name, requests in cases.items():
        # A request that meets the end token is as short for the peer.
        lengths = [len(result.token_ids) for result in model.generate_all(requests)]
        requests = [replace(each, max_tokens=length) for each, length in zip(requests, lengths, strict=True)]
        contenders: dict[str, Callable[[], object]] = {OURS: partial(model.generate_all, requests)}
        if importlib.util.find_spec("transformers") is None:
            notes = {"transformers": "not installed"}
        else:
            way, contenders["transformers"] = _fastest_peer(model, requests, options.quick)
            notes = {"transformers": way}
        seconds = race(contenders, options.device, rounds=3 if len(requests) > 1 else 9)
        yield Result(f"{precision}, {name}", seconds, sum(lengths), "tokens/s", notes)


def _quarter_top_k(precision: str, device: torch.device) -> Iterator[Result]:
    """The same weights with top-2 and top-8. The prompts are one token, so that all the time goes to decoding."""
    whole = shape_for(device, ABLATION_IN_SMALL)
    models = {
        f"{OURS}, top-2": untrained(whole.model_copy(update={"experts_per_token": 2}), precision, device),
        "top-8": untrained(whole, precision, device),
    }
    for model in models.values():
        model.tokenizer.end_ids = ()  # Both write as many tokens.
    for count, tokens in ((1, 64), (64, 16)):
        requests = [Request([FIRST_MERGE + seed], max_tokens=tokens, seed=seed) for seed in range(count)]
        seconds = race({name: partial(model.generate_all, requests) for name, model in models.items()}, device, 5)
        case = f"{precision}, a quarter of the top-k, {count} request{'s' * (count > 1)} of {tokens} new tokens"
        yield Result(case, seconds, count * tokens, "tokens/s")


def shape_for(device: torch.device, on_cpu: str) -> ModelSettings:
    """The paper's small model on a GPU, and with the settings `on_cpu` changed on a CPU."""
    changes = [f"model.{setting}" for setting in on_cpu.split() if device.type == "cpu"]
    return read_config(Config, ABLATION, changes).model


def untrained(
    settings: ModelSettings, precision: str, device: torch.device, max_length: int = 512, **media: Any
) -> Model:
    """With random weights. `media` are the vision tokenizer and the codec."""
    vocab_size = 32_768 if device.type == "cuda" else 4096
    settings = settings.model_copy(update={kind: tokenizer.shape for kind, tokenizer in media.items()})
    mesh = Mesh(ParallelSettings(), World(), device, settings.kv_heads)
    place = Placement(mesh, torch.float32 if precision == "fp32" else torch.bfloat16)
    backbone = Backbone(settings, vocab_size, place).requires_grad_(False).eval()
    generator = torch.Generator(device).manual_seed(0)
    for weight in backbone.parameters():
        weight.normal_(*((0, 0.02) if weight.ndim > 1 else (1, 0)), generator=generator)
    pairs = itertools.islice(itertools.product(range(256), range(256)), vocab_size - FIRST_MERGE)
    tokenizers = Tokenizers(BpeTokenizer(list(pairs)), **media)
    stored = StoredModel(Path(), settings, vocab_size, tokenizers, max_length, weights=cast(Any, None))
    return Model(backbone, stored, mesh, Limits(), graphs=True)


def _fastest_peer(model: Model, requests: list[Request], quick: bool) -> tuple[str, Callable[[], object]]:
    """The best of several ways to call transformers.

    A padded batch runs for as long as its longest request, so smaller batches, sorted by length, can be faster.
    """
    from transformers import CompileConfig

    compiled: Any = CompileConfig()
    compiled._compile_all_devices = True  # transformers would not compile on a CPU otherwise.
    caches: dict[str, dict[str, Any]] = {
        "dynamic cache": {},
        "static cache": {"cache_implementation": "static", "disable_compile": True},
        "compiled": {"cache_implementation": "static", "compile_config": compiled},
    }
    single = len(requests) == 1
    sizes = [1] if single else [64] if model.device.type == "cuda" else [32, 64, 16]
    ways = [("grouped_mm", size, "dynamic cache") for size in sizes]
    # batched_mm copies an expert's weights for each of its tokens, which many prompts have no room for.
    ways += [("batched_mm", 1, "dynamic cache")] * single
    if not quick:
        ways += [("eager", sizes[0], "dynamic cache"), ("grouped_mm", sizes[0], "static cache")]
        ways += [(experts, sizes[0], "compiled") for experts in ["grouped_mm"] + ["batched_mm"] * single]

    @cache
    def peer(experts: str) -> Any:
        options = {"attn_implementation": "sdpa", "experts_implementation": experts}
        built = build_peer(model.settings, model.stored.vocab_size, model.backbone.state_dict(), **options)
        return built.to(model.backbone.dtype).eval()

    calls = {}
    seconds: dict[str, float] = {}
    for experts, size, kind in ways:
        name = f"best of {len(ways)}: {experts}, {kind}" + f", batches of {size}" * (not single)
        calls[name] = partial(_peer_generate, peer(experts), requests, size, **caches[kind])
        for _ in range(3 if single or kind == "compiled" else 1 + (not seconds)):
            seconds[name] = min(seconds.get(name, math.inf), timeit.timeit(calls[name], number=1))
    best = min(seconds, key=seconds.__getitem__)
    return best, calls[best]


@torch.inference_mode()
def _peer_generate(peer: Any, requests: list[Request], size: int, **options: Any) -> None:
    ordered = sorted(requests, key=lambda each: each.max_tokens)
    for start in range(0, len(ordered), size):
        batch = ordered[start : start + size]
        prompts = [torch.tensor(each.prompt) for each in batch]
        ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left").to(peer.device)
        peer.generate(
            ids,
            attention_mask=(ids != 0).long(),
            max_new_tokens=batch[-1].max_tokens,
            do_sample=False,
            use_cache=True,
            eos_token_id=None,
            pad_token_id=0,
            **options,
        ).cpu()


def _speculation(device: torch.device) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        overrides = [f"run.dir={folder}", f"run.device={device.type}", "train.steps=400", "logging.tensorboard=false"]
        train(read_config(Config, ABLATION.with_name("tiny-text.yaml"), overrides))
        model = load(folder, device=device.type)
    for temperature in (0, 0.8):
        plain = [Request(prompt, temperature=temperature, seed=seed) for seed, prompt in enumerate(PROMPTS)]
        drafting = [replace(request, speculate=True) for request in plain]
        contenders = {
            f"{OURS}, speculative": partial(_one_by_one, model, drafting),
            "plain decoding": partial(_one_by_one, model, plain),
        }
        drafted, expected = (call() for call in contenders.values())
        rate = sum(each.accepted for each in drafted) / sum(each.drafted for each in drafted)
        same = sum(a.token_ids == b.token_ids for a, b in zip(drafted, expected, strict=True))
        yield Result(
            f"tiny-text after 400 steps, temperature {temperature}, {len(PROMPTS)} requests one by one",
            race(contenders, device, rounds=3),
            sum(len(each.token_ids) for each in expected),
            "tokens/s",
            {f"{OURS}, speculative": f"{rate:.0%} of drafts accepted, {same} of {len(PROMPTS)} texts the same"},
        )


def _one_by_one(model: Model, requests: list[Request]) -> list[Generation]:
    return [model.generate_all([request])[0] for request in requests]
