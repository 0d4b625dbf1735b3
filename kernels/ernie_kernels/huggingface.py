"""The attention and the experts as implementations that transformers' own models can choose by name."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ernie_kernels.attention import ColumnMask, flashmask_attention
from ernie_kernels.moe.experts import moe_experts

ATTENTION = "ernie"
"""transformers would take any name with "flash" in it for a build of FlashAttention, and try to import that."""

_PROBES = 16
"""How many rows each round of `_reach` tries for a key. More would take more memory, and fewer more launches."""

_UNSUPPORTED = {
    "softcap": "soft-capping",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a bias on the scores",
    "head_mask": "a mask for each head",
    "indices": "keys selected for each query",
    "block_indices": "keys selected for each query",
}


@cache
def register_with_transformers() -> None:
    """Make `attn_implementation="ernie"` and `experts_implementation="ernie"` or `"ernie_fp8"` available."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ExpertsInterface

    AttentionInterface.register(ATTENTION, _attention)
    AttentionMaskInterface.register(ATTENTION, _make_mask)
    ExpertsInterface.register("ernie", partial(_experts, fp8=False))
    ExpertsInterface.register("ernie_fp8", partial(_experts, fp8=True))


class _PassMask:
    """The mask of one forward pass: the rows [start, end) that see each key, as [batch, keys] each.

    transformers tells only the layers about `cu_seq_lens`, and about positions that restart while there is a cache. So
    the first layer on each device completes the mask and plans its tiles, and the others reuse that.
    """

    ndim = 4
    """What transformers reads to tell a finished mask from a padding mask."""

    def __init__(self, start: Tensor, end: Tensor, padded: bool) -> None:
        self.start, self.end, self.padded = start, end, padded
        self._planned: dict[torch.device, ColumnMask] = {}

    @classmethod
    def __torch_function__(cls, *_: object) -> None:
        """Reached when a model computes attention by itself, and adds what it takes for a tensor to its scores."""
        raise _refusal("the attention of a model that needs a dense mask")

    def __getitem__(self, _: object) -> None:
        self.__torch_function__()

    def plan(self, q: Tensor, options: dict[str, Any]) -> ColumnMask:
        if q.device not in self._planned:
            start, end = self.start.to(q.device), self.end.to(q.device)
            if (documents := self._documents(q, options)) is not None:
                start = torch.maximum(start, torch.searchsorted(documents, documents))
                end = torch.minimum(end, torch.searchsorted(documents, documents, right=True))
            self._planned[q.device] = ColumnMask(torch.stack([start, end], -1)[:, :, None].int(), q.shape[1])
        return self._planned[q.device]

    def _documents(self, q: Tensor, options: dict[str, Any]) -> Tensor | None:
        """[batch, length]: the rising number of each row's document, if the input may be packed."""
        batch, length = q.shape[:2]
        all_keys_are_new = self.start.shape[1] == length
        if (offsets := options.get("cu_seq_lens_q")) is not None:
            key_offsets = options.get("cu_seq_lens_k")
            same = key_offsets is None or key_offsets is offsets or torch.equal(offsets, key_offsets)
            if not (same and all_keys_are_new):
                raise _refusal("cu_seq_lens_k that differ from cu_seq_lens_q, or that follow cached keys")
            rows = torch.arange(batch * length, device=q.device).view(batch, length)
            return torch.searchsorted(offsets.to(rows), rows, right=True)
        if options.get("cu_seq_lens_k") is not None:
            raise _refusal("cu_seq_lens_k without cu_seq_lens_q")
        positions = options.get("position_ids")
        # Beside a padding mask, positions say nothing about documents: those of the padding are arbitrary.
        if positions is None or positions.ndim != 2 or self.padded or not all_keys_are_new:
            return None
        positions = positions.to(q.device).expand(batch, length)
        return (positions.diff(prepend=positions[:, :1]) <= 0).cumsum(1)


def _make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | _PassMask | None,
    device: torch.device,
    use_vmap: bool = False,
    **_: Any,
) -> _PassMask:
    """Finds the rows that see each key by asking `mask_function` about a few of them.

    In each of transformers' own patterns (causal, bidirectional, windows, chunks, documents) those rows are one run,
    which holds the row nearest to the key unless it is empty. `use_vmap` marks a pattern from anywhere else.
    """
    if isinstance(attention_mask, _PassMask):
        return attention_mask  # `generate` makes the masks of a static cache ahead of the model.
    if use_vmap:
        raise _refusal("a custom mask function")
    sequences = torch.arange(batch_size, device=device)[:, None, None]
    keys = torch.arange(kv_length, device=device)[None, :, None] + kv_offset

    def sees(rows: Tensor) -> Tensor:
        inside = rows.clamp(0, q_length - 1)
        return mask_function(sequences, sequences.new_zeros(()), inside + q_offset, keys) & (rows == inside)

    nearest = (keys - q_offset).clamp(0, q_length - 1).expand(batch_size, -1, -1)
    seen = sees(nearest)[..., 0]
    if attention_mask is not None:
        if attention_mask.ndim != 2:
            raise _refusal(f"a {attention_mask.ndim}D attention_mask")
        # A static cache has more keys than the mask has columns.
        seen = seen & nn.functional.pad(attention_mask, (-kv_offset, kv_offset + kv_length - attention_mask.shape[1]))
    start, last = (_reach(sees, nearest, direction, q_length)[..., 0] for direction in (-1, 1))
    return _PassMask(start, torch.where(seen, last + 1, start), padded=attention_mask is not None)


def _reach(sees: Callable[[Tensor], Tensor], rows: Tensor, direction: int, length: int) -> Tensor:
    """The furthest row in `direction` that sees each key, from `rows` [batch, keys, 1] that do."""
    strides = [1] if length > 1 else []
    while strides and strides[-1] * _PROBES < length:
        strides.append(strides[-1] * _PROBES)
    steps = torch.arange(1, _PROBES, device=rows.device) * direction
    for stride in reversed(strides):
        rows = rows + sees(rows + steps * stride).sum(-1, keepdim=True) * (stride * direction)
    return rows


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | _PassMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From [batch, heads, length, dim] to [batch, length, heads, dim], and no attention weights."""
    if dropout:
        raise _refusal(f"attention dropout (it is {dropout})")
    if options.get("output_attentions"):
        raise _refusal("output_attentions")
    for name, feature in _UNSUPPORTED.items():
        if options.get(name) is not None:
            raise _refusal(f"{feature} ({name})")
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if attention_mask is None:
        attention_mask = _implied_mask(module, q, k, options)
    if not isinstance(attention_mask, _PassMask):
        raise _refusal(f"a ready-made {len(attention_mask.shape)}D attention_mask")
    return flashmask_attention(q, k, v, attention_mask.plan(q, options), scale=scaling), None


def _implied_mask(module: nn.Module, q: Tensor, k: Tensor, options: dict[str, Any]) -> _PassMask:
    """For a layer that is given no mask, as in a vision encoder."""
    if options.get("sliding_window") is not None:
        raise _refusal("a sliding_window that the model makes no mask for")
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    queries, keys = q.shape[1], k.shape[1]
    diagonal = torch.arange(queries - keys, queries, device=q.device)[None]
    start = diagonal if causal else torch.zeros_like(diagonal)
    return _PassMask(start, torch.full_like(start, queries), padded=False)


def _refusal(feature: str) -> ValueError:
    return ValueError(
        f'attn_implementation="{ATTENTION}" cannot compute {feature}. Do without it, or use another implementation.'
    )


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, fp8: bool) -> Tensor:
    from transformers.activations import SiLUActivation
    from transformers.integrations.moe import _default_apply_gate

    activation = getattr(module, "act_fn", None)
    is_silu = isinstance(activation, nn.SiLU | SiLUActivation) or activation is nn.functional.silu
    unsupported = {
        "biases (has_bias)": module.has_bias,
        "no gate (has_gate)": not module.has_gate,
        "transposed weights (is_transposed)": module.is_transposed,
        "interleaved gate and up rows (is_concatenated)": not module.is_concatenated,
        "a norm after each expert (has_post_expert_norm)": module.has_post_expert_norm,
        "a gating function of its own (_apply_gate)": type(module)._apply_gate is not _default_apply_gate,
        f"the activation {type(activation).__name__} (act_fn)": activation is not None and not is_silu,
    }
    if found := [feature for feature, present in unsupported.items() if present]:
        raise ValueError(
            f"The ernie experts compute plain SwiGLU, but {type(module).__name__} has {', '.join(found)}. "
            "Use another experts_implementation."
        )
    result = moe_experts(hidden_states, top_k_index, top_k_weights, module.gate_up_proj, module.down_proj, fp8)
    return result.to(hidden_states.dtype)
