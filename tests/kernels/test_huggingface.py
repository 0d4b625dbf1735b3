"""transformers' models on our kernels, against the same models on transformers' eager code."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch

from ernie_kernels import ColumnMask, huggingface, register_with_transformers
from ernie_kernels.moe import reference

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "ernie": ("ernie4_5_moe", {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16}),
    "qwen": ("qwen3_moe", QWEN),
    "window": ("qwen3_moe", QWEN | {"use_sliding_window": True, "sliding_window": 7}),
}
LENGTHS = [17, 1, 1, 21]
"""Of the documents that are packed."""
each_model = pytest.mark.parametrize("name", MODELS)


def build(kind, attention="ernie", experts="ernie", **settings):
    register_with_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, experts_implementation=experts
    )
    for name, weight in model.named_parameters():
        if name.endswith("mlp.gate.weight"):
            torch.nn.init.normal_(weight)
    return model


def pair(name, experts="ernie", **settings):
    kind, own = MODELS[name]
    return build(kind, experts=experts, **own | settings), build(kind, "eager", "eager", **own | settings)


def tokens(*shape):
    return torch.randint(1, 64, shape, generator=torch.Generator().manual_seed(1))


def assert_same_training(ours, our_logits, theirs, their_logits):
    torch.testing.assert_close(our_logits, their_logits, atol=1e-4, rtol=1e-4)
    for logits in (our_logits, their_logits):
        logits.logsumexp(-1).mean().backward()
    gradients = [{name: weight.grad for name, weight in model.named_parameters()} for model in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@each_model
@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
def test_padded_inputs_give_the_models_own_logits_and_gradients(name, padding):
    ours, theirs = pair(name)
    ids, right = tokens(3, 40), torch.arange(40) < torch.tensor([[40], [23], [1]])
    real = {"none": ids > 0, "left": right.flip(1), "right": right, "holes": ids % 3 > 0}[padding]
    inputs = {} if padding == "none" else {"attention_mask": real.long(), "position_ids": real.cumsum(1) - 1}
    assert_same_training(ours, ours(ids, **inputs).logits[real], theirs, theirs(ids, **inputs).logits[real])


@each_model
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens"])
def test_packed_documents_give_what_each_gives_alone(name, marks, use_cache):
    ours, theirs = pair(name)
    ids, lengths = tokens(2, sum(LENGTHS)), LENGTHS + LENGTHS[::-1]
    if marks == "position_ids":
        inputs = {"position_ids": torch.cat([torch.arange(length) for length in lengths]).view(2, -1)}
    else:
        offsets = torch.tensor([0, *lengths]).cumsum(0).int()
        inputs = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets.clone()}
    alone = torch.cat([theirs(document[None]).logits[0] for document in ids.flatten().split(lengths)])
    assert_same_training(ours, ours(ids, use_cache=use_cache, **inputs).logits.flatten(0, 1), theirs, alone)


@each_model
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_the_models_own_tokens_and_scores(name, cache):
    mask = (torch.arange(9) >= torch.tensor([[0], [5]])).long()
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (
        model.generate(tokens(2, 9) * mask, attention_mask=mask, cache_implementation=cache, **options)
        for model in pair(name)
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)


@each_model
def test_several_tokens_follow_a_cache(name):
    ours, theirs = pair(name)
    ids, cache = tokens(2, 30), transformers.DynamicCache(config=ours.config)
    pieces = [ours(piece, cache=cache).logits for piece in ids.split([11, 1, 18], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, 1), theirs(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("queries, offset", [(1, 40), (16, 0), (17, 3), (256, 0), (257, 0), (300, 55)])
def test_each_pattern_is_transformers_own_dense_mask(queries, offset):
    from transformers import masking_utils as masks

    keys = queries + offset + 5
    documents = masks.packed_sequence_mask_function((tokens(2, keys) < 3).cumsum(1))
    for pattern in (
        masks.causal_mask_function,
        masks.bidirectional_mask_function,
        masks.sliding_window_causal_mask_function(33),
        masks.sliding_window_bidirectional_mask_function(20),
        masks.chunked_causal_mask_function(48, torch.tensor([0, 9])),
        masks.and_masks(masks.bidirectional_mask_function, documents),
    ):
        skipped = offset // 2
        request = {"batch_size": 2, "q_length": queries, "kv_length": keys - skipped, "device": "cpu"}
        request |= {"q_offset": offset, "kv_offset": skipped, "mask_function": pattern}
        request |= {"attention_mask": tokens(2, keys - 5) > 9}
        mask = huggingface._make_mask(**request).plan(torch.empty(2, queries), {})
        assert torch.equal(mask.to_dense(), masks.sdpa_mask(**request, allow_is_causal_skip=False)[:, 0])


def test_one_mask_serves_all_layers_and_their_recomputation(monkeypatch):
    made = []
    monkeypatch.setattr(huggingface, "ColumnMask", lambda *args: made.append(args) or ColumnMask(*args))
    ours, theirs = pair("ernie")
    ours.activation_checkpointing_enable()
    assert_same_training(ours, ours(tokens(2, 20)).logits, theirs, theirs(tokens(2, 20)).logits)
    assert len(made) == 1


def test_an_encoder_without_a_mask_sees_everything():
    register_with_transformers()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    theirs = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(image_size=16, patch_size=4, **sizes))
    ours, image = copy.deepcopy(theirs), torch.randn(2, 3, 16, 16)
    ours.set_attn_implementation("ernie")
    assert ours.config._attn_implementation == "ernie"
    torch.testing.assert_close(ours(image).last_hidden_state, theirs(image).last_hidden_state)


def test_a_saved_model_loads_onto_the_kernels_and_compiles_whole(tmp_path):
    theirs = pair("ernie")[1]
    theirs.save_pretrained(tmp_path)
    ours = type(theirs).from_pretrained(tmp_path, attn_implementation="ernie", experts_implementation="ernie")
    inputs = {"input_ids": tokens(1, 20), "position_ids": torch.arange(20)[None] % 12, "use_cache": False}
    logits = torch.compile(ours, fullgraph=True, backend="eager")(**inputs).logits
    assert_same_training(ours, logits, theirs, theirs(**inputs).logits)


def test_autocast_stays_close():
    # Every token goes to both experts, so that rounding cannot change a choice.
    ours, theirs = pair("qwen", num_experts=2, initializer_range=0.05)
    with torch.autocast("cpu"):
        logits = ours(tokens(2, 20)).logits
    expected = theirs(tokens(2, 20)).logits
    assert logits.dtype == torch.bfloat16
    assert (logits - expected).norm() < 0.02 * expected.norm()


def test_the_fp8_name_rounds_as_the_fp8_reference_does():
    ours, theirs = pair("qwen", "ernie_fp8")
    for experts in (layer.mlp.experts for layer in theirs.model.layers):
        experts.forward = partial(
            reference.moe_experts, w_gate_up=experts.gate_up_proj, w_down=experts.down_proj, fp8=True
        )
    assert_same_training(ours, ours(tokens(2, 20)).logits, theirs, theirs(tokens(2, 20)).logits)


OFFSETS = torch.tensor([0, 3, 8])
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    "kind, settings, inputs, named",
    [
        ("qwen3_moe", QWEN | {"attention_dropout": 0.1}, {}, "dropout"),
        ("gemma2", {"experts": None}, {}, "soft-capping"),
        ("gpt_oss", GPT_OSS, {}, "sinks"),
        ("bloom", {}, {}, "needs a dense mask"),
        ("qwen3_moe", QWEN, {"attention_mask": torch.zeros(1, 1, 8, 8)}, "4D attention_mask"),
        ("qwen3_moe", QWEN, {"attention_mask": torch.ones(1, 8, 8)}, "3D attention_mask"),
        ("qwen3_moe", QWEN, {"output_attentions": True}, "output_attentions"),
        ("qwen3_moe", QWEN, {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS * 2}, "cu_seq_lens_k"),
        ("qwen3_moe", QWEN | {"hidden_act": "gelu"}, {}, "GELU"),
        ("gpt_oss", GPT_OSS | {"attention": "eager"}, {}, "biases.*transposed.*interleaved.*gating function"),
    ],
)
def test_what_the_kernels_cannot_compute_is_refused_by_name(kind, settings, inputs, named):
    with pytest.raises(ValueError, match=named):
        build(kind, **settings)(tokens(1, 8), **inputs)


def test_importing_the_kernels_leaves_transformers_alone():
    subprocess.run(
        [sys.executable, "-c", "import sys, ernie_kernels; sys.exit('transformers' in sys.modules)"], check=True
    )
