"""Between transformers' config.json and `ModelSettings`."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, PositiveInt, ValidationError

from megatron_ernie.errors import UserError
from megatron_ernie.files import read_json
from megatron_ernie.model.settings import ModelSettings

FILE_NAME = "config.json"

_DENSE_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "dense_width": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
    "rope_base": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "init_std": "initializer_range",
}
_KEYS = _DENSE_KEYS | {
    "experts": "moe_num_experts",
    "experts_per_token": "moe_k",
    "expert_width": "moe_intermediate_size",
    "shared_experts": "moe_num_shared_experts",
    "dense_layers": "moe_layer_start_index",
    "mtp_depth": "num_nextn_predict_layers",
}
_SCALING_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")

# What transformers takes a key to be when it is absent. Sizes that have no entry must be given.
_ANY = {"initializer_range": 0.02, "head_dim": None, "num_key_value_heads": None}
_ERNIE = {"tie_word_embeddings": True, "rope_theta": 5e5, "rms_norm_eps": 1e-5, "max_position_embeddings": 131_072}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ernie4_5_moe": _ANY | _ERNIE | {
        "num_key_value_heads": 4, "moe_k": 6, "moe_num_shared_experts": 2, "moe_layer_start_index": 1,
        "num_nextn_predict_layers": None,
    },
    "ernie4_5": _ANY | _ERNIE | {"num_key_value_heads": 2, "head_dim": 128},
    "llama": _ANY | {
        "tie_word_embeddings": False, "rope_theta": 1e4, "rms_norm_eps": 1e-6, "max_position_embeddings": 2048,
    },
}  # fmt: skip

# Keys that would make it another function than the backbone's, with the values at which they do not.
_SUPPORTED: dict[str, list[Any]] = {
    "quantization_config": [None],
    "hidden_act": ["silu", "swish"],
    "use_bias": [False],
    "attention_bias": [False],
    "mlp_bias": [False],
    "use_rmsnorm": [True],
    "is_causal": [True],
    "sliding_window": [None],
    "rope_interleaved": [False],
    "partial_rotary_factor": [1],
    "moe_layer_interval": [1],
    "moe_gate_act": ["softmax"],
    "moe_norm_min": [1e-12],
}


class _Lengths(BaseModel):
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt


class Architecture(NamedTuple):
    settings: ModelSettings
    vocab_size: int
    max_length: int
    pairs_halves: bool
    """Whether its RoPE pairs the two halves of a head, where ours pairs neighbours."""
    unused: list[str]
    """What the config asks for that changes no logit, and that we do not do."""


def read_architecture(file: Path) -> Architecture:
    """The model that `file` describes, if the backbone computes the same function."""
    config = read_json(file)
    kind = _model_type(config, file)
    config = _DEFAULTS[kind] | config | _rope(config, file)
    for key, supported in _SUPPORTED.items():
        if config.get(key) not in (None, *supported):
            raise _unsupported(file, key, config[key], " or ".join(map(json.dumps, supported)))
    try:
        settings, lengths = _settings(config, file), _Lengths.model_validate(config)
    except ValidationError as error:
        raise UserError(f"{file} describes a model that cannot run here: {_in_their_keys(error)}") from error
    last = config.get("moe_layer_end_index", -1)
    if settings.dense_layers < settings.layers and isinstance(last, int) and 0 <= last < settings.layers - 1:
        raise _unsupported(file, "moe_layer_end_index", last, f"the last layer, {settings.layers - 1},")
    reasons = {"auto_map": "a model's own code is never run", "attention_dropout": "training has no dropout"}
    unused = [f"{key} in {file} is ignored: {reason}." for key, reason in reasons.items() if config.get(key)]
    return Architecture(settings, lengths.vocab_size, lengths.max_position_embeddings, kind == "llama", unused)


def ernie_config(settings: ModelSettings, vocab_size: int) -> dict[str, Any]:
    """The keys that make `Ernie4_5_MoeForCausalLM` compute what the backbone does, spelled as Baidu spells them."""
    config = {theirs: getattr(settings, ours) for ours, theirs in _KEYS.items()}
    if settings.rope_scaling:
        config["rope_scaling"] = {"rope_type": "llama3", **dict(zip(_SCALING_KEYS, settings.rope_scaling, strict=True))}
    return config | {
        "architectures": ["Ernie4_5_MoeForCausalLM"],
        "model_type": "ernie4_5_moe",
        "vocab_size": vocab_size,
        "hidden_act": "silu",
        "use_bias": False,
        "moe_layer_end_index": settings.layers - 1,
        "moe_layer_interval": 1,
        "moe_use_aux_free": True,
        "pad_token_id": None,  # By default it is 0, whose embedding would then get no gradient.
    }


def _model_type(config: dict[str, Any], file: Path) -> str:
    kind, classes = config.get("model_type"), config.get("architectures")
    if kind not in list(_DEFAULTS):
        named = f" ({classes[0]})" if isinstance(classes, list) and classes else ""
        raise UserError(
            f"{file} has model_type={json.dumps(kind)}{named}, which is not supported: only {', '.join(_DEFAULTS)} are."
        )
    if classes and "ForCausalLM" not in str(classes):
        raise _unsupported(file, "architectures", classes, "a ForCausalLM class")
    return str(kind)


def _rope(config: dict[str, Any], file: Path) -> dict[str, Any]:
    """The keys of RoPE, which transformers 5 keeps in one group, and earlier versions partly at the top."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise _unsupported(file, key, rope, "one set of parameters for all layers")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise _unsupported(file, f"{key}.rope_type", kind, '"default" or "llama3"')
    return rope | {"rope_scaling": [rope.get(name) for name in _SCALING_KEYS] if kind == "llama3" else None}


def _settings(config: dict[str, Any], file: Path) -> ModelSettings:
    sparse = config["model_type"] == "ernie4_5_moe"
    keys = _KEYS if sparse else _DENSE_KEYS
    for key in keys.values():
        if config.get(key) is None and _DEFAULTS[config["model_type"]].get(key, "") is not None:
            raise UserError(f"{file} does not give {key}. Add it, or fetch the model again.")
    values = {ours: config[theirs] for ours, theirs in keys.items() if config[theirs] is not None}
    if not sparse:
        values |= {"dense_layers": values["layers"], "experts": 1, "experts_per_token": 1}
    return ModelSettings(**values, rope_scaling=config["rope_scaling"])


def _unsupported(file: Path, key: str, value: Any, supported: str) -> UserError:
    return UserError(f"{file} has {key}={json.dumps(value)}, which is not supported: only {supported} is.")


def _in_their_keys(error: ValidationError) -> str:
    first = error.errors()[0]
    message = f"model.{first['loc'][0]}: {first['msg']}." if first["loc"] else str(first["ctx"]["error"])
    return re.sub(r"model\.(\w+)", lambda match: _KEYS.get(match[1], match[1]), message)
