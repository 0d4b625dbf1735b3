"""The transformer, or this rank's stages of it. On text it computes what transformers' ERNIE 4.5 MoE does."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ernie.model.audio import AudioInput, CodeHead
from megatron_ernie.model.head import foreseen_log_probs
from megatron_ernie.model.layers import Attention, DenseMLP, Norm
from megatron_ernie.model.moe import MixtureOfExperts, RoutedExperts, Router
from megatron_ernie.model.rows import Rows
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.model.terms import text_terms
from megatron_ernie.model.vision import BitHeads, VisionInput
from megatron_ernie.parallel.sharding import Placement, Weight, named_weights
from megatron_ernie.parallel.tensor import embed, score
from megatron_ernie.sequence.batch import to_device


class Block(nn.Module):
    def __init__(self, settings: ModelSettings, place: Placement, mlp: nn.Module) -> None:
        super().__init__()
        self.attention_norm = Norm(settings, place)
        self.attention = Attention(settings, place)
        self.mlp_norm = Norm(settings, place)
        self.mlp = mlp

    def forward(self, hidden: Tensor, rows: Rows) -> Tensor:
        return rows.keeper.block(self, lambda x: self._compute(x, rows), hidden)

    def _compute(self, hidden: Tensor, rows: Rows) -> Tensor:
        normed = rows.keeper.remade(self.attention_norm, hidden)
        normed, hidden = self.mlp_norm.of_sum(self.attention(normed, rows), hidden)
        return hidden + rows.keeper.feed_forward(self.mlp, lambda x: self.mlp(x, rows), normed)


class NextDepth(nn.Module):
    """One depth of multi-token prediction: from the previous depth's state and the next token, the state after it."""

    def __init__(self, settings: ModelSettings, place: Placement) -> None:
        super().__init__()
        self.embedding_norm = Norm(settings, place)
        self.hidden_norm = Norm(settings, place)
        self.projection = place.whole(settings.hidden, 2 * settings.hidden)
        self.block = Block(settings, place, DenseMLP(settings, place))

    def forward(self, hidden: Tensor, embedded: Tensor, rows: Rows) -> Tensor:
        joined = torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], dim=-1)
        return self.block(F.linear(joined, self.projection), rows)


class Backbone(nn.Module):
    """Weights bear the same names on every layout. They are made unfilled: see `initialize`."""

    def __init__(self, settings: ModelSettings, vocab_size: int, place: Placement) -> None:
        super().__init__()
        mesh = place.mesh
        self.settings, self.dtype, self.fp8, self.tp = settings, place.dtype, place.fp8, mesh.tp
        self.stage_layers = mesh.layout.layers_by_stage(settings.layers)
        first, last = mesh.pp.index == 0, mesh.pp.index == mesh.pp.size - 1

        at_both_ends = settings.tie_embeddings or settings.mtp_depth > 0
        if first or (last and at_both_ends):
            copies = mesh.end_copies if at_both_ends else None
            self.embedding = place.split(vocab_size, settings.hidden, dim=0, copies=copies)
        vision, audio = settings.vision, settings.audio
        self.inputs, self.layers, self.code_heads = nn.ModuleDict(), nn.ModuleDict(), nn.ModuleDict()
        if first and vision:
            self.inputs["vision"] = VisionInput(settings, vision, place)
        if first and audio:
            self.inputs["audio"] = AudioInput(settings, audio, place)
        for layers in self.stage_layers[mesh.pp.index :: mesh.pp.size]:
            for layer in layers:
                number = layer - settings.dense_layers
                mlp = DenseMLP(settings, place) if number < 0 else MixtureOfExperts(settings, place, number)
                self.layers[str(layer)] = Block(settings, place, mlp)
                if audio and (level := settings.audio_level(layer)) is not None:
                    self.code_heads[str(level)] = CodeHead(settings, audio, place, level)
        if last:
            self.norm = Norm(settings, place)
            self.head = None if settings.tie_embeddings else place.split(vocab_size, settings.hidden, dim=0)
            self.mtp = nn.ModuleList(NextDepth(settings, place) for _ in range(settings.mtp_depth))
            self.bit_heads = BitHeads(settings, vision, place) if vision else None

    def forward(
        self, rows: Rows, stage: int = 0, hidden: Tensor | None = None, on_grads: Callable[[str], None] | None = None
    ) -> Tensor:
        """Run a stage on the previous stage's `hidden` [own rows, hidden], or the first stage on the inputs.

        In backward, `on_grads` is told each layer of `units` as soon as all its gradients are in.
        """
        if hidden is None:
            hidden = self.embed(rows)
        layers = self.stage_layers[stage]
        kept = layers if rows.subnet.layers is None else self.settings.kept_layers(rows.subnet.layers)
        for layer in (layer for layer in layers if layer in kept):
            # Autograd runs later nodes first, so a layer is done before the node that made its input.
            if on_grads and not hidden.is_leaf:
                hidden.register_hook(lambda _, unit=f"layers.{layer}": on_grads(unit))
            hidden = self.layers[str(layer)](hidden, rows)
            if (level := self.settings.audio_level(layer)) is not None:
                hidden = self.code_heads[str(level)](hidden, rows)
        return hidden

    def embed(self, rows: Rows) -> Tensor:
        """The input of the first layer, [own rows, hidden]."""
        hidden = embed(rows.batch.tokens[0], self.tp, self.embedding)
        for module in self.inputs.values():
            for numbers, vectors in module(rows):
                hidden = hidden.index_copy(0, numbers, vectors)
        if self.inputs and torch.is_grad_enabled():
            # With the embedding frozen, a rank without media would leave out the collectives of its peers' backward.
            hidden.requires_grad_()
        return hidden

    def look_ahead(self, depth: int, hidden: Tensor, following: Tensor, rows: Rows) -> Tensor:
        """The state of MTP module `depth`, from the one before it and the token [all rows] that follows each row."""
        return self.mtp[depth](hidden, embed(following, self.tp, self.embedding), rows)

    def add_losses(self, hidden: Tensor, rows: Rows) -> None:
        """From the last stage's output, add the terms of text and vision to `rows.losses`."""
        weights, scored = rows.own.weights[0], rows.text_rows()
        if scored is not None:
            scored = to_device(scored, hidden.device)
            weights = weights[scored[self.tp.index]]
        terms, grads = text_terms(rows.settings), None
        if rows.scales:
            grads = torch.stack([weights[:, depth] * rows.scales.get(term, 0) for depth, term in enumerate(terms)], 1)
        sums = (self.losses(hidden, rows, scored, grads) * weights).sum(0)
        for term, value in zip(terms, sums.unbind(), strict=True):
            rows.add_loss(term, value)
        if self.bit_heads:
            self.bit_heads(hidden, rows)

    def losses(self, hidden: Tensor, rows: Rows, scored: Tensor | None = None, grads: Tensor | None = None) -> Tensor:
        """The cross-entropy [own rows, 1 + MTP depth] of each target, or of those in the `scored` text rows.

        With `grads`, the very gradients that backward will bring for the result, the head takes one product less.
        """
        targets, states = rows.batch.targets[0], [hidden]
        for depth in range(rows.settings.mtp_depth):
            states.append(self.look_ahead(depth, states[-1], targets[:, depth], rows))
        if scored is not None:
            states = [state.index_select(0, scored[self.tp.index]) for state in states]
            targets = targets.unflatten(0, (self.tp.size, -1)).take_along_dim(scored[..., None], 1).flatten(0, 1)
        split, log_probs = (self.tp, self.output_head, rows.keeper.settings.loss_rows), []
        for depth, state in enumerate(map(self.norm, states)):
            if grads is None:
                log_probs.append(score(state, targets[:, depth], *split).log_probs)
            else:
                log_probs.append(foreseen_log_probs(state, targets[:, depth], -grads[:, depth], *split))
        return -torch.stack(log_probs, dim=1)

    @property
    def output_head(self) -> Weight:
        """[own vocabulary, hidden]"""
        return self.embedding if self.head is None else self.head

    def units(self) -> dict[str, dict[str, Weight]]:
        """The weights by layer ("layers.7") or, outside the layers, by top-level name."""
        units: dict[str, dict[str, Weight]] = {}
        for name, weight in named_weights(self).items():
            parts = name.split(".")
            units.setdefault(".".join(parts[:2]) if parts[0] == "layers" else parts[0], {})[name] = weight
        return units

    def routers(self) -> dict[str, Router]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Router)}

    def weights_changed(self) -> None:
        for module in self.modules():
            if isinstance(module, RoutedExperts):
                module.quantized = None
