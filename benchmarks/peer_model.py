"""transformers' ERNIE 4.5 MoE with our model's shape and weights: the baseline for speed and the oracle for results."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from megatron_ernie.model.settings import ModelSettings

_RENAMED = {
    "embedding": "model.embed_tokens.weight",
    "head": "lm_head.weight",
    "norm.gain": "model.norm.weight",
    "attention_norm.gain": "input_layernorm.weight",
    "mlp_norm.gain": "post_attention_layernorm.weight",
    "attention.query": "self_attn.q_proj.weight",
    "attention.key_value": "self_attn.k_proj.weight self_attn.v_proj.weight",
    "attention.output": "self_attn.o_proj.weight",
    "mlp.gate_up": "mlp.gate_proj.weight mlp.up_proj.weight",
    "mlp.down": "mlp.down_proj.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router.bias": "mlp.gate.moe_statics.e_score_correction_bias",
    "mlp.experts.gate_up": "mlp.experts.gate_up_proj",
    "mlp.experts.down": "mlp.experts.down_proj",
    "mlp.shared.gate_up": "mlp.shared_experts.gate_proj.weight mlp.shared_experts.up_proj.weight",
    "mlp.shared.down": "mlp.shared_experts.down_proj.weight",
}


def rename(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Our tensors under transformers' names, with fused ones taken apart."""
    renamed = {}
    for name, tensor in tensors.items():
        prefix = ""
        if name.startswith("layers."):
            _, layer, name = name.split(".", 2)
            prefix = f"model.layers.{layer}."
        theirs = _RENAMED[name].split()
        parts = tensor if len(theirs) > 1 else tensor[None]
        for their_name, part in zip(theirs, parts, strict=True):
            renamed[prefix + their_name] = part[None] if name.endswith("bias") else part
    return renamed


def build_peer(settings: ModelSettings, vocab_size: int, weights: Mapping[str, Tensor], **options: str) -> Any:
    """In fp32 on the device of `weights`. `options` choose its attention and experts."""
    from transformers import AutoModelForCausalLM, Ernie4_5_MoeConfig

    shape: dict[str, Any] = {
        "vocab_size": vocab_size,
        "pad_token_id": None,
        "hidden_size": settings.hidden,
        "intermediate_size": settings.dense_width,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.kv_heads,
        "head_dim": settings.head_dim,
        "rms_norm_eps": settings.norm_eps,
        "tie_word_embeddings": settings.tie_embeddings,
        "rope_parameters": {"rope_type": "default", "rope_theta": settings.rope_base},
        "moe_intermediate_size": settings.expert_width,
        "moe_k": settings.experts_per_token,
        "moe_num_experts": settings.experts,
        "moe_num_shared_experts": settings.shared_experts,
        "moe_layer_start_index": settings.dense_layers,
        "use_cache": False,
    }
    with weights["embedding"].device:
        peer = AutoModelForCausalLM.from_config(Ernie4_5_MoeConfig(**shape), **options)
    peer.load_state_dict(rename({"head": weights["embedding"], **weights}))
    return peer.train()
