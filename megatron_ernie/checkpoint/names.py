"""The backbone's tensors under the names that Baidu's ERNIE 4.5 releases give them. Every export uses these."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ernie.checkpoint.overlap import region
from megatron_ernie.model.backbone import Backbone
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.parallel.sharding import Index, Placement
from megatron_ernie.parallel.world import World

# A number is written "#". Where we fuse several tensors, they are listed in order.
_OUTSIDE_BLOCKS = {
    "embedding": "model.embed_tokens.weight",
    "head": "lm_head.weight",
    "norm.gain": "model.norm.weight",
    "mtp.#.embedding_norm.gain": "model.mtp_emb_norm.#.weight",
    "mtp.#.hidden_norm.gain": "model.mtp_hidden_norm.#.weight",
    "mtp.#.projection": "model.mtp_linear_proj.#.weight",
}
_MEDIA = ("inputs.", "bit_heads.", "code_heads.")
"""They have none of these, so ours keep their names."""
_BLOCKS = {"layers.#.": "model.layers.#.", "mtp.#.block.": "model.mtp_block.#."}
_INSIDE_BLOCKS = {
    "attention_norm.gain": "input_layernorm.weight",
    "attention.query": "self_attn.q_proj.weight",
    "attention.key_value": "self_attn.k_proj.weight self_attn.v_proj.weight",
    "attention.output": "self_attn.o_proj.weight",
    "mlp_norm.gain": "post_attention_layernorm.weight",
    "mlp.gate_up": "mlp.gate_proj.weight mlp.up_proj.weight",
    "mlp.down": "mlp.down_proj.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router.bias": "mlp.moe_statics.e_score_correction_bias",
    "mlp.experts.gate_up": "mlp.experts.{expert}.gate_proj.weight mlp.experts.{expert}.up_proj.weight",
    "mlp.experts.down": "mlp.experts.{expert}.down_proj.weight",
    "mlp.shared.gate_up": "mlp.shared_experts.gate_proj.weight mlp.shared_experts.up_proj.weight",
    "mlp.shared.down": "mlp.shared_experts.down_proj.weight",
}
_IN_MEMORY = {
    "mlp.router.bias": "mlp.gate.moe_statics.e_score_correction_bias",
    "mlp.experts.gate_up": "mlp.experts.gate_up_proj",
    "mlp.experts.down": "mlp.experts.down_proj",
}


def _table(inside_blocks: dict[str, str]) -> dict[str, list[str]]:
    return {ours: [theirs] for ours, theirs in _OUTSIDE_BLOCKS.items()} | {
        our_block + ours: [their_block + name for name in theirs.split()]
        for our_block, their_block in _BLOCKS.items()
        for ours, theirs in inside_blocks.items()
    }


ON_DISK = _table(_INSIDE_BLOCKS)
IN_MEMORY = _table(_INSIDE_BLOCKS | _IN_MEMORY)
"""The names in the `state_dict()` of transformers' model, which fuses the experts as it loads them."""


@dataclass(frozen=True)
class Part:
    """One of their tensors, `name` of `shape`, as the box of one of ours that has `sizes` and begins at `offsets`."""

    name: str
    shape: Index
    offsets: Index
    sizes: Index

    def of(self, whole: Tensor) -> Tensor:
        return whole[region(self.offsets, self.sizes)].reshape(self.shape)


def parts_of(name: str, shape: Index, table: dict[str, list[str]] = ON_DISK) -> list[Part]:
    """Their tensors that make up our tensor `name`."""
    if name.startswith(_MEDIA):
        return [Part(f"model.{name}", shape, (0,) * len(shape), shape)]
    number = "".join(re.findall(r"\d+", name))
    names = [theirs.replace("#", number) for theirs in table[re.sub(r"\d+", "#", name)]]
    if "{expert}" in names[0]:
        rows, columns = shape[1] // len(names), shape[2]
        return [
            Part(theirs.format(expert=expert), (rows, columns), (expert, index * rows, 0), (1, rows, columns))
            for expert in range(shape[0])
            for index, theirs in enumerate(names)
        ]
    if len(names) > 1:
        return [Part(theirs, shape[1:], (index, 0, 0), (1, *shape[1:])) for index, theirs in enumerate(names)]
    return [Part(names[0], (1, *shape) if name.endswith("router.bias") else shape, (0,) * len(shape), shape)]


def tensor_shapes(settings: ModelSettings, vocab_size: int) -> dict[str, Index]:
    """The whole shape of each tensor in `Backbone.state_dict()`."""
    mesh = Mesh(ParallelSettings(), World(), torch.device("meta"), settings.kv_heads)
    tensors = Backbone(settings, vocab_size, Placement(mesh)).state_dict()
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
