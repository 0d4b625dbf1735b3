"""`megatron_ernie.load`, and the model that it returns."""

import atexit
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ernie.checkpoint.cut import cut_model
from megatron_ernie.checkpoint.stored import StoredModel, open_model
from megatron_ernie.errors import UserError
from megatron_ernie.inference.engine import Engine
from megatron_ernie.inference.memory import check_fits
from megatron_ernie.inference.prompt import Reader
from megatron_ernie.inference.request import Generation, Limits, Request
from megatron_ernie.inference.runner import own_precision, whole_logits
from megatron_ernie.model.backbone import Backbone
from megatron_ernie.model.layout import layout_problem
from megatron_ernie.model.rows import Rows
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.parallel.device import choose_device, choose_precision
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.parallel.sharding import Box, Placement, named_weights
from megatron_ernie.parallel.world import join_world
from megatron_ernie.sequence.batch import Batch
from megatron_ernie.sequence.layout import batch_from_tokens

DEVICES = ("auto", "cpu", "cuda")
PRECISIONS = ("auto", "fp32", "bf16", "fp8")
SCORED_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 26}
"""The most logits that `score` holds at once."""

_until_exit = ExitStack()
atexit.register(_until_exit.close)


class Scores(NamedTuple):
    log_probs: Tensor
    """fp32 [batch, length]: of each position's target."""
    is_greedy: Tensor
    """bool [batch, length]: whether greedy decoding would choose that target."""


class Model:
    """A model on its device. Under torchrun, all ranks make the same calls and get the same results."""

    def __init__(self, backbone: Backbone, stored: StoredModel, mesh: Mesh, limits: Limits, graphs: bool) -> None:
        self.backbone, self.stored, self.mesh, self.device = backbone, stored, mesh, mesh.device
        self.tokenizer, self.settings, self.max_length = stored.tokenizer, stored.settings, stored.max_length
        self.tokenizers, self.limits, self.graphs = stored.tokenizers, limits, graphs
        self._ended: dict[int, Generation] = {}

    @cached_property
    def engine(self) -> Engine:
        """Made on first use, because its cache takes memory."""
        return Engine(self.backbone, self.stored, self.mesh, self.limits, self.graphs)

    @torch.no_grad()
    def logits(self, token_ids: Tensor | Sequence[Sequence[int]]) -> Tensor:
        """From [batch, length] to fp32 [batch, length, vocabulary], in one pass. Each row is one document."""
        try:
            ids = torch.as_tensor(token_ids)
        except (ValueError, TypeError) as error:
            raise UserError(f"token_ids must be integers [batch, length], in rows of one length ({error}).") from error
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
            raise UserError(f"token_ids must be integers [batch, length], not {ids.dtype} {list(ids.shape)}.")
        return self._logits(self._hidden(batch_from_tokens(F.pad(ids, (0, 1))))).unflatten(0, ids.shape)

    @torch.no_grad()
    def score(self, batch: Batch) -> Scores:
        """How well the model predicts `batch.targets[..., 0]`. Positions of weight 0 get values that mean nothing."""
        hidden = self._hidden(batch)
        targets = batch.targets[..., 0].flatten().to(self.device)
        parts = []
        rows = max(1, SCORED_LOGITS[self.device.type] // self.stored.vocab_size)
        for states, wanted in zip(hidden.split(rows), targets.split(rows), strict=True):
            logits = self._logits(states)
            greedy = logits[:, : self.tokenizer.vocab_size].max(1).indices
            parts.append((logits.log_softmax(1).gather(1, wanted[:, None]), greedy == wanted))
        return Scores(*(torch.cat(part).view(batch.tokens.shape) for part in zip(*parts, strict=True)))

    def generate(self, prompt: str | Sequence[int] = "", **options: Any) -> Generation:
        """Answer one request. The `options` are the fields of `Request`, such as `inputs` and `to`."""
        return self.generate_all([Request(prompt, **options)])[0]

    def generate_all(self, requests: Iterable[Request]) -> list[Generation]:
        """Answer many requests, of any kinds, together. The results are in the order of the requests."""
        return list(self.generate_each(requests))

    def generate_each(self, requests: Iterable[Request]) -> Iterator[Generation]:
        """As `generate_all`, but yields a result as soon as those before it are out. All requests are checked first."""
        requests, numbers = list(requests), list[int]()
        try:
            self._add(requests, numbers)
            for number in numbers:
                while number not in self._ended:
                    self._ended |= self.engine.step()
                yield self._ended.pop(number)
        except torch.OutOfMemoryError as error:
            raise UserError(
                "the GPU ran out of memory. Lower max_batch, or spread the model with tp and ep."
            ) from error
        finally:
            self._forget(numbers)

    def _add(self, requests: Sequence[Request], numbers: list[int]) -> None:
        """Fill `numbers` on the way, so that the requests before a refused one can be cancelled."""
        if wrong := [type(each).__name__ for each in requests if not isinstance(each, Request)]:
            raise UserError(f"a {wrong[0]} is no request. Give megatron_ernie.Request(prompt).")
        engine, reader = self.engine, Reader(self.stored)
        with self.mesh.world.together():  # A file may be missing on only one machine.
            for place, request in enumerate(requests, 1):
                try:
                    numbers.append(engine.add(request, reader))
                except UserError as error:
                    raise UserError(f"in request {place}, {error}" if len(requests) > 1 else str(error)) from None

    def _forget(self, numbers: list[int]) -> None:
        if numbers:
            self.engine.cancel(numbers)
        for number in numbers:
            self._ended.pop(number, None)

    def _hidden(self, batch: Batch) -> Tensor:
        """The last layer's output [batch x length, hidden]."""
        ids = torch.stack([batch.tokens, batch.targets[..., 0]])
        if ids.min() < 0 or ids.max() >= self.stored.vocab_size:
            raise UserError(f"a token id is outside 0 to {self.stored.vocab_size - 1}. Use model.tokenizer.")
        with own_precision(self.device):
            own = self.backbone(Rows(batch.to(self.device), self.settings, self.mesh))
        return self.mesh.tp.all_gather(own)()[: batch.tokens.numel()]

    def _logits(self, hidden: Tensor) -> Tensor:
        with own_precision(self.device):
            return whole_logits(self.backbone, hidden)


def load(
    path: str | Path,
    *,
    device: str = "auto",
    precision: str = "auto",
    tp: int = 1,
    ep: int = 1,
    layers: int | None = None,
    experts: int | None = None,
    experts_per_token: int | None = None,
    graphs: bool = True,
    **limits: int,
) -> Model:
    """Load a run folder, a checkpoint, an export or an import. `limits` are the fields of `Limits`.

    The precision `auto` is fp32 on a CPU and bf16 on a GPU. With `tp` or `ep`, call this on every rank of torchrun.
    `layers`, `experts` and `experts_per_token` cut out a sub-model, and only its weights are read.
    """
    world = _until_exit.enter_context(join_world())
    with world.together():
        for name, value, known in (("device", device, DEVICES), ("precision", precision, PRECISIONS)):
            if value not in known:
                raise UserError(f"the {name} {value} is unknown. Use one of {', '.join(known)}.")
        bounds, stored = Limits(**limits), cut_model(open_model(path), layers, experts, experts_per_token)
        layout = _layout(stored.settings, tp, ep, world.size)
        chosen = choose_device(device, "--device")
        precision = "fp32" if (precision, chosen.type) == ("auto", "cpu") else choose_precision(precision, chosen)
        check_fits(stored, layout, chosen, precision)
    mesh = Mesh(layout, world, chosen, stored.settings.kv_heads)
    with world.together():
        backbone = _read_backbone(stored, mesh, precision)
    for tokenizer in stored.tokenizers.media().values():
        tokenizer.to(chosen)
    return Model(backbone, stored, mesh, bounds, graphs)


def _layout(settings: ModelSettings, tp: int, ep: int, ranks: int) -> ParallelSettings:
    if min(tp, ep) < 1:
        raise UserError(f"tp is {tp} and ep is {ep}. Each must be at least 1.")
    layout, needed = ParallelSettings(tp=tp, ep=ep), math.lcm(tp, ep)
    if problem := layout_problem(layout, settings, needed):
        raise UserError(f"{problem.replace('parallel.', '')}. Use another.")
    if ranks % needed:
        raise UserError(
            f"tp={tp} with ep={ep} takes {needed} ranks or a multiple, not {ranks}. "
            f"Start them with: torchrun --nproc-per-node {needed}"
        )
    return layout


def _read_backbone(stored: StoredModel, mesh: Mesh, precision: str) -> Backbone:
    place = Placement(mesh, torch.float32 if precision == "fp32" else torch.bfloat16, fp8=precision == "fp8")
    try:
        backbone = Backbone(stored.settings, stored.vocab_size, place).requires_grad_(False).eval()
    except torch.OutOfMemoryError as error:
        raise UserError(f"the model {stored.folder} does not fit on the GPU. Spread it with tp and ep.") from error
    weights, routers = named_weights(backbone), backbone.routers()
    boxes = [Box(name, each.sharding.shape, each.sharding.offsets, each.detach()) for name, each in weights.items()]
    boxes += [Box(f"{name}.bias", tuple(each.bias.shape), (0,), each.bias) for name, each in routers.items()]
    stored.read(boxes)
    return backbone
