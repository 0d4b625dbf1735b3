"""Tiny random models as transformers saves them, and a stored model's tensors and logits."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megatron_ernie.model.backbone import Backbone
from megatron_ernie.model.rows import Rows
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.parallel.sharding import Box, Placement
from megatron_ernie.parallel.world import World
from megatron_ernie.sequence.layout import batch_from_tokens

transformers = pytest.importorskip("transformers")

TOKENS = torch.randint(256, (2, 40), generator=torch.Generator().manual_seed(0))
TEMPLATE = "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}<turn>{% endfor %}"
SIZES = {
    "vocab_size": 264, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 96, "bos_token_id": 256, "eos_token_id": [257, 258],
}  # fmt: skip
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
KINDS = {
    "moe": ("ernie4_5_moe", {"moe_num_experts": 12, "moe_k": 3, "moe_intermediate_size": 16}),
    "dense": ("ernie4_5", {"head_dim": 32, "tie_word_embeddings": False}),
    "llama": ("llama", {"head_dim": 24}),
    "llama3": ("llama", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "llama3", **LLAMA3}}),
}
MTP = {
    "mtp_emb_norm.0": [64], "mtp_hidden_norm.0": [64], "mtp_linear_proj.0": [64, 128],
    "mtp_block.0.input_layernorm": [64], "mtp_block.0.post_attention_layernorm": [64],
    "mtp_block.0.self_attn.q_proj": [64, 64], "mtp_block.0.self_attn.k_proj": [32, 64],
    "mtp_block.0.self_attn.v_proj": [32, 64], "mtp_block.0.self_attn.o_proj": [64, 64],
    "mtp_block.0.mlp.gate_proj": [48, 64], "mtp_block.0.mlp.up_proj": [48, 64], "mtp_block.0.mlp.down_proj": [64, 48],
}  # fmt: skip
"""Baidu's names for the weights that transformers does not save."""


def random_weight(shape):
    return 0.1 * torch.randn(shape) + (len(shape) == 1)


def save_peer(folder, kind, dtype=torch.float32, **options):
    """Returns the model. The MoE gets MTP weights on disk."""
    torch.manual_seed(0)
    model_type, keys = KINDS[kind]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(SIZES | keys)))
    peer = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
    for tensor in peer.state_dict().values():
        tensor.copy_(random_weight(tensor.shape))
    peer.save_pretrained(folder, **options)
    save_tokenizer(folder)
    if kind == "moe" and not options:
        edit_tensors(folder, {f"model.{name}.weight": random_weight(shape).to(dtype) for name, shape in MTP.items()})
        edit_json(folder / "config.json", num_nextn_predict_layers=1)
    return peer.eval()


def save_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: token for token, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<turn>"])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<turn>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def edit_json(file, **changes):
    """A value of `...` removes its key."""
    content = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def edit_tensors(folder, changes):
    tensors = files_tensors(folder) | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not ...}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def files_tensors(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def backbone_of(stored):
    mesh = Mesh(ParallelSettings(), World(), torch.device("cpu"), stored.settings.kv_heads)
    model = Backbone(stored.settings, stored.vocab_size, Placement(mesh)).eval()
    stored.read([Box(name, each.shape, (0,) * each.dim(), each) for name, each in model.state_dict().items()])
    return model, mesh


@torch.no_grad()
def logits_of(stored, tokens=TOKENS):
    model, mesh = backbone_of(stored)
    hidden = model(Rows(batch_from_tokens(F.pad(tokens, (0, 1))), model.settings, mesh))
    return F.linear(model.norm(hidden), model.embedding if model.head is None else model.head).view(*tokens.shape, -1)


def open_in_transformers(folder):
    """In fp32, once it is known to have found every weight."""
    peer, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert type(peer).__name__ == "Ernie4_5_MoeForCausalLM"
    assert not any(loading.values())
    return peer


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
