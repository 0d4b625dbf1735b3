"""transformers' ERNIE 4.5 MoE with our model's shape and weights: the baseline for speed and the oracle for results."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from megatron_ernie.checkpoint.names import IN_MEMORY, parts_of
from megatron_ernie.checkpoint.transformers_config import ernie_config
from megatron_ernie.model.settings import ModelSettings


def rename(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Our tensors under transformers' names, with fused ones taken apart."""
    return {
        part.name: part.of(tensor)
        for name, tensor in tensors.items()
        for part in parts_of(name, tuple(tensor.shape), IN_MEMORY)
    }


def build_peer(settings: ModelSettings, vocab_size: int, weights: Mapping[str, Tensor], **options: str) -> Any:
    """In fp32 on the device of `weights`. `options` choose its attention and experts."""
    from transformers import AutoModelForCausalLM, Ernie4_5_MoeConfig

    config = Ernie4_5_MoeConfig.from_dict(ernie_config(settings, vocab_size) | {"use_cache": False})
    with weights["embedding"].device:
        peer = AutoModelForCausalLM.from_config(config, **options)
    peer.load_state_dict(rename({"head": weights["embedding"], **weights}))
    return peer.train()
