"""A Hugging Face model computes the same here, or is refused by name."""

import json
import shutil

import huggingface_hub.constants
import pytest
import torch
import torch.nn.functional as F

from megatron_ernie.checkpoint.export import export_ernie, export_huggingface
from megatron_ernie.checkpoint.huggingface import fetch_model
from megatron_ernie.checkpoint.stored import open_model
from megatron_ernie.errors import UserError
from megatron_ernie.model.rows import Rows
from megatron_ernie.sequence.layout import batch_from_tokens
from tests.checkpoint.support import (
    KINDS,
    LLAMA3,
    MTP,
    TOKENS,
    assert_same_bits,
    backbone_of,
    edit_json,
    edit_tensors,
    files_tensors,
    logits_of,
    open_in_transformers,
    save_peer,
    transformers,
)

EXPERT = "model.layers.2.mlp.experts.11.up_proj.weight"
BIAS = "model.layers.1.mlp.moe_statics.e_score_correction_bias"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    save_peer(folder, "moe")
    return folder


@pytest.fixture
def moe(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moe")


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_an_import_and_its_export_give_the_sources_logits(tmp_path, kind):
    expected = save_peer(tmp_path / "source", kind)(TOKENS).logits
    export_ernie(open_model(tmp_path / "source"), tmp_path / "import")
    shutil.rmtree(tmp_path / "source")
    imported = open_model(tmp_path / "import")
    assert (imported.vocab_size, imported.tokenizer.vocab_size, imported.max_length) == (264, 259, 96)
    assert_same_logits(logits_of(imported), expected)
    assert export_huggingface(imported, tmp_path / "export") == []
    assert_same_logits(open_in_transformers(tmp_path / "export")(TOKENS).logits, expected)
    assert open_model(tmp_path / "export").settings == imported.settings


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_round_trip_keeps_baidus_names_and_every_dtype_and_bit(tmp_path, dtype):
    save_peer(tmp_path / "source", "moe", dtype)
    edit_tensors(tmp_path / "source", {BIAS: torch.randn(1, 12)})
    expected = files_tensors(tmp_path / "source")
    export_ernie(open_model(tmp_path / "source"), tmp_path / "import")
    export_huggingface(open_model(tmp_path / "import"), tmp_path / "export")
    for folder in ("import", "export"):
        assert_same_bits(files_tensors(tmp_path / folder), expected)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "export")
    assert (config.dtype, config.num_nextn_predict_layers) == (dtype, 1)


@torch.no_grad()
def test_mtp_weights_compute_what_they_do_in_baidus_training(original):
    """There the projection takes the embedding first, and then the last layer's output before the final norm."""
    tensors, peer = files_tensors(original), open_in_transformers(original)
    weights = {name: tensors[f"model.{name}.weight"] for name in MTP}
    states, dense = [], peer.model.layers[0]
    peer.model.norm.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    peer(TOKENS[:, :-1])
    dense.load_state_dict({f"{name[12:]}.weight": weights[name] for name in MTP if name.startswith("mtp_block.0.")})
    inputs = {"mtp_emb_norm.0": peer.model.embed_tokens(TOKENS[:, 1:]), "mtp_hidden_norm.0": states[0]}
    joined = torch.cat([F.rms_norm(value, [64], weights[name], 1e-5) for name, value in inputs.items()], -1)
    peer.config.num_hidden_layers = 1
    logits = peer(inputs_embeds=F.linear(joined, weights["mtp_linear_proj.0"]), use_cache=False).logits
    expected = F.cross_entropy(logits[:, :-1].mT, TOKENS[:, 2:], reduction="none")

    model, mesh = backbone_of(open_model(original))
    rows = Rows(batch_from_tokens(TOKENS, mtp_depth=1), model.settings, mesh)
    assert_same_logits(model.losses(model(rows), rows)[:, 1].view(2, -1)[:, :-1], expected)


@pytest.mark.parametrize("options", [{"max_shard_size": "40KB"}, {"save_original_format": False}], ids=str)
def test_shards_and_fused_experts_are_read_too(tmp_path, options):
    expected = save_peer(tmp_path, "moe", **options)(TOKENS).logits
    assert_same_logits(logits_of(open_model(tmp_path)), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_absent_and_older_keys_mean_what_they_do_to_transformers(tmp_path, kind):
    save_peer(tmp_path, kind)
    older = {"rope_theta": 300, "rope_scaling": {"type": "llama3", **LLAMA3}} if kind == "llama3" else {}
    absent = dict.fromkeys(["rope_parameters", "rms_norm_eps", "moe_k", "moe_layer_start_index", "hidden_act"], ...)
    edit_json(tmp_path / "config.json", **absent, **older, moe_capacity=[64, 64, 64], moe_layer_end_index=-1)
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert_same_logits(logits_of(open_model(tmp_path)), peer(TOKENS).logits)


def test_the_chat_template_and_the_end_ids_survive_a_round_trip(moe, tmp_path):
    edit_json(moe / "generation_config.json", do_sample=True, temperature=0.6)
    export_ernie(open_model(moe), tmp_path / "import")
    assert open_model(tmp_path / "import").end_ids == (257, 258)
    export_huggingface(open_model(tmp_path / "import"), tmp_path / "export")
    before, after = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (moe, tmp_path / "export"))
    chat = [{"role": "user", "content": "你好"}]
    assert after.apply_chat_template(chat) == before.apply_chat_template(chat)
    assert (after.bos_token_id, after.eos_token_id, after.pad_token_id) == (256, 257, 258)
    generation = transformers.GenerationConfig.from_pretrained(tmp_path / "export")
    assert (generation.eos_token_id, generation.temperature) == ([257, 258], 0.6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}, r'"qwen3_moe" \(Qwen3MoeForCausalLM'),
        ({"architectures": ["Ernie4_5_MoeModel"]}, "architectures=.*Ernie4_5_MoeModel"),
        ({"use_bias": True}, "use_bias=true"),
        ({"model_type": "llama", "attention_bias": True}, "attention_bias=true"),
        ({"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 'rope_scaling.rope_type="linear"'),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, 'rope_parameters.rope_type="yarn"'),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2}}, "rope_scaling"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"moe_layer_interval": 2}, "moe_layer_interval=2"),
        ({"moe_layer_end_index": 1}, "moe_layer_end_index=1"),
        ({"moe_gate_act": "sigmoid"}, 'moe_gate_act="sigmoid"'),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"head_dim": 8}, "head_dim=8 must be an even number from 16"),
        ({"moe_k": 13}, "moe_k=13 is more than moe_num_experts=12"),
        ({"moe_num_experts": [12, 12]}, "moe_num_experts: "),
        ({"hidden_size": ...}, "does not give hidden_size"),
        ({"vocab_size": ...}, "vocab_size: "),
        ({"num_hidden_layers": 10**9, "moe_layer_end_index": -1}, "its config describes"),
        ({"intermediate_size": 50}, r"layers.0.mlp.gate_proj.weight .* shape \[48, 64\], not \[50, 64\]"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(moe, changes, message):
    edit_json(moe / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        open_model(moe)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (EXPERT, ..., "lacks the tensor"),
        (BIAS, ..., "lacks the tensor"),
        ("model.mtp_linear_proj.0.weight", ..., "lacks the tensor"),
        ("model.layers.0.self_attn.q_proj.bias", torch.zeros(64), "no place"),
        (EXPERT, torch.zeros(64, 16), "has the shape"),
        (EXPERT, torch.zeros(16, 64, dtype=torch.float8_e4m3fn), "is F8_E4M3"),
        ("lm_head.weight", torch.zeros(264, 64), "differs from"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(moe, name, tensor, message):
    edit_tensors(moe, {name: tensor})
    with pytest.raises(UserError, match=message) as refusal:
        open_model(moe)
    assert name in str(refusal.value)


def test_what_is_left_out_is_named(moe, caplog):
    tensors = files_tensors(moe)
    repeats = {
        "lm_head.weight": tensors["model.embed_tokens.weight"],
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
    }
    edit_tensors(moe, repeats | {name: ... for name in tensors if ".mtp_" in name})
    edit_json(moe / "config.json", attention_dropout=0.1)
    assert open_model(moe).settings.mtp_depth == 0
    for named in ("lm_head.weight", "inv_freq", "no MTP weights", "attention_dropout"):
        assert named in caplog.text


def test_mtp_weights_that_the_config_omits_are_kept(moe):
    edit_json(moe / "config.json", num_nextn_predict_layers=...)
    assert open_model(moe).settings.mtp_depth == 1


def test_the_folders_code_is_neither_run_nor_passed_on(moe, tmp_path):
    (moe / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(moe / "config.json", auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    edit_json(moe / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Tokenizer", None]})
    export_huggingface(open_model(moe), tmp_path / "export")
    assert not (tmp_path / "ran").exists()
    assert not any(b"custom" in file.name.encode() + file.read_bytes() for file in (tmp_path / "export").iterdir())


def test_pickled_weights_are_refused(moe):
    torch.save(files_tensors(moe), moe / "pytorch_model-00001-of-00001.bin")
    (moe / "model.safetensors").unlink()
    with pytest.raises(UserError, match="Pickled weights such as pytorch_model-00001-of-00001"):
        open_model(moe)


@pytest.mark.parametrize("shard", ["../outside.safetensors", "{outside}", "pytorch_model.bin", None])
def test_an_index_names_only_safetensors_in_its_folder(moe, tmp_path, shard):
    outside = (moe / "model.safetensors").rename(tmp_path / "outside.safetensors")
    index = {"weight_map": {EXPERT: shard and shard.format(outside=outside)}}
    (moe / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="in the index's own folder"):
        open_model(moe)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json", "generation_config.json"])
def test_a_truncated_file_is_named(moe, file):
    (moe / file).write_bytes((moe / file).read_bytes()[:-9])
    with pytest.raises(UserError, match=file):
        open_model(moe)


def test_a_model_without_a_tokenizer_is_refused(moe):
    (moe / "tokenizer.json").rename(moe / "tokenizer.model")
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        open_model(moe)


def test_a_tokenizer_with_more_ids_than_the_embedding_is_refused(moe):
    edit_tensors(moe, {"model.embed_tokens.weight": torch.zeros(258, 64)})
    edit_json(moe / "config.json", vocab_size=258)
    with pytest.raises(UserError, match="has 259 ids, and its model only vocab_size=258"):
        open_model(moe)


def test_a_model_that_is_not_there_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for name, message in [(tmp_path, "with a config.json"), (tmp_path / "x", "not exist"), ("a/b", "not be fetched")]:
        with pytest.raises(UserError, match=message):
            fetch_model(str(name))


@torch.no_grad()
def test_smollm2_gives_transformers_logits_and_prompts(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip("the Hugging Face hub is out of reach")
    chat = [{"role": "user", "content": "What is the capital of France? 12 + 30 = 42, 你好!"}]
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = peer(tokens).logits
    del peer
    export_ernie(open_model(fetch_model(name)), tmp_path / "import")
    imported = open_model(tmp_path / "import")
    torch.testing.assert_close(logits_of(imported, tokens), expected, rtol=0, atol=1e-3)
    export_huggingface(imported, tmp_path / "export")
    torch.testing.assert_close(open_in_transformers(tmp_path / "export")(tokens).logits, expected, rtol=0, atol=1e-3)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert exported.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == tokens[0].tolist()
    shutil.rmtree(tmp_path)
